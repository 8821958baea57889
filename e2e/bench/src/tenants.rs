//! What a tenant of the large cluster waits for: admission, and `top`.

use std::{
    io::{BufRead, BufReader, Write},
    net::{IpAddr, TcpListener, TcpStream},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{bail, ensure};
use kube::Config;
use serde_json::{Value, json};
use testbed::Run;

use crate::{
    api::Api,
    population::{self, FIRST_AGENT, FRACTIONAL_IN_A_TEAM},
    quantile,
};

/// Admits a pod in each of these teams, calling the webhook as the API server does: over one TLS connection.
pub(crate) async fn time_reviews(
    uses_dra: bool,
    teams: impl Iterator<Item = usize>,
) -> anyhow::Result<Vec<Duration>> {
    let mut config = Config::new("https://127.0.0.1:443".parse()?);
    config.accept_invalid_certs = true;
    let (webhook, mut pod) = (Api(config.try_into()?), population::fractional_pod(0, false));
    if uses_dra {
        pod["spec"]["nodeName"].take();
        pod["spec"]["containers"][0]["resources"] = json!({});
    }
    pod["metadata"]["annotations"]["nvidia.com/container.main.gpus.devices"] = "".into();
    let mut times = vec![];
    for (number, team) in teams.enumerate() {
        pod["metadata"]["uid"] = number.to_string().into();
        let review = json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
            "uid": "1", "namespace": format!("team{team}"), "name": "tenant0", "operation": "CREATE",
            "userInfo": { "username": "ann" }, "object": pod, "dryRun": false,
            "kind": { "group": "", "version": "v1", "kind": "Pod" }, "resource": { "group": "", "version": "v1", "resource": "pods" },
        } });
        for path in ["/mutate", "/validate"] {
            let started = Instant::now();
            let answer = webhook.post(path, &review).await?;
            times.push(started.elapsed());
            ensure!(answer["response"]["allowed"] == true, "{answer}");
        }
    }
    Ok(times)
}

/// The median of five runs, in seconds. One thread answers for all the agents, with figures that it makes up.
pub(crate) fn time_top(uids: Vec<Value>) -> anyhow::Result<f64> {
    let listener = TcpListener::bind("0.0.0.0:8093")?;
    thread::spawn(move || listener.incoming().try_for_each(|stream| answer_as_agent(&stream?, &uids)));
    let mut times = vec![];
    for _ in 0..5 {
        let started = Instant::now();
        let screen = Command::new("kubectl").args(["aliquot", "top", "--namespace=team1"]).read()?;
        times.push(started.elapsed());
        ensure!(
            screen.matches(" 3Gi ").count() == FRACTIONAL_IN_A_TEAM,
            "not every figure is shown: {screen}"
        );
    }
    Ok(quantile(times, 50) / 1e3)
}

fn answer_as_agent(mut stream: &TcpStream, uids: &[Value]) -> anyhow::Result<()> {
    let IpAddr::V4(address) = stream.local_addr()?.ip() else { bail!("the agents have IPv4 addresses") };
    BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
    let body = population::usage((address.to_bits() - FIRST_AGENT.to_bits()).try_into()?, uids).to_string();
    Ok(write!(
        stream,
        "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )?)
}
