//! Talks to the API server through one `kubectl proxy`. Tests poll often and go through many pods, and starting kubectl
//! for each request would take much of a small machine.

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use anyhow::{Context, bail};
use serde_json::Value;

use super::Cluster;
use crate::{pod::PODS, process::PATIENCE, until};

/// The kinds that tests poll, and the path of their objects. Those of the default namespace are meant.
const COLLECTIONS: [(&str, &str); 7] = [
    ("pod", PODS),
    ("node", "/api/v1/nodes"),
    ("gpufraction", "/apis/aliquot.dev/v1alpha1/namespaces/default/gpufractions"),
    ("job", "/apis/batch/v1/namespaces/default/jobs"),
    ("gpufractionpolicy", "/apis/aliquot.dev/v1alpha1/namespaces/default/gpufractionpolicies"),
    ("gpunode", "/apis/aliquot.dev/v1alpha1/gpunodes"),
    ("gpufractioningconfig", "/apis/gpu-fractioning.kai.scheduler/v1alpha1/gpufractioningconfigs"),
];

impl Cluster {
    pub(super) fn start_api_proxy(&self) -> anyhow::Result<()> {
        self.daemon("api-proxy", None, &["kubectl", "proxy", "--unix-socket=api.sock"])?;
        until("the API server is ready", || self.read_text("/readyz")).map(drop)
    }

    /// What `kubectl get` gives for these arguments, which hold no spaces.
    pub fn get(&self, arguments: &str) -> anyhow::Result<Value> {
        let (kind, name) = arguments.split_once('/').unwrap_or_default();
        match COLLECTIONS.iter().find(|(known, _)| *known == kind && !name.contains(' ')) {
            Some((_, path)) => self.read(&format!("{path}/{name}")),
            None => Ok(self.kubectl(&format!("get --output=json {arguments}"))?.parse()?),
        }
    }

    /// The object or list at a path of the API. As with kubectl, an object has no managed fields.
    pub fn read(&self, path: &str) -> anyhow::Result<Value> {
        let mut object: Value = self.read_text(path)?.parse()?;
        object["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
        Ok(object)
    }

    pub(crate) fn read_text(&self, path: &str) -> anyhow::Result<String> {
        self.request("GET", path, "")
    }

    /// Returns the body of the answer. If the API server refuses, the error has its message.
    pub(crate) fn request(&self, method: &str, path: &str, json: &str) -> anyhow::Result<String> {
        let answer = io::read_to_string(self.send(method, path, json)?)?;
        let (head, body) = answer.split_once("\r\n\r\n").context("the proxy gave no answer")?;
        if !head.split(' ').nth(1).is_some_and(|code| code.starts_with('2')) {
            let status: Value = body.parse().unwrap_or_default();
            let (reason, message) = (&status["reason"], status["message"].as_str().unwrap_or(body));
            bail!("{method} {path} failed ({reason}): {message}");
        }
        Ok(body.trim().into())
    }

    /// Sends a request as the administrator. A `PATCH` is a server-side apply. The whole HTTP answer can be read from
    /// the result, up to its end.
    pub fn send(&self, method: &str, path: &str, json: &str) -> anyhow::Result<UnixStream> {
        // The socket's own path may be too long for an address.
        let folder = File::open(&self.folder)?;
        let mut stream = UnixStream::connect(format!("/proc/self/fd/{}/api.sock", folder.as_raw_fd()))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let kind = if method == "PATCH" { "apply-patch+yaml" } else { "json" };
        let headers =
            format!("Host: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}", json.len());
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{json}").as_bytes())?;
        Ok(stream)
    }
}
