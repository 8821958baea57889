//! `kubectl aliquot`: `status`, `top`, `resize` and `report`.

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use testbed::{Cluster, Run, Scheduler, annotation_key, until};

use crate::{
    admission::give_role,
    shared::{Admin, Outcome, cluster, scheduler, under_mps},
};

/// What the plugin prints, with its exit status on the last line. All of it fits a terminal of 80 columns.
pub(crate) fn screen(cluster: &Cluster, arguments: &str) -> anyhow::Result<String> {
    let text = cluster
        .command("sh")
        .args(["-c", &format!("kubectl aliquot {arguments} 2>&1; echo exit $?")])
        .read()?;
    assert!(
        text.lines().all(|line| line.chars().count() <= 80 && !line.contains(char::is_control)),
        "{text}"
    );
    Ok(text)
}

/// Waits until the screen has this text, however it is wrapped.
pub(crate) fn wait_for_text(cluster: &Cluster, arguments: &str, expected: &str) -> anyhow::Result<String> {
    until(&format!("`{arguments}` says {expected:?}"), || {
        let text = screen(cluster, arguments)?.split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(text.contains(expected), "it says {text}");
        Ok(text)
    })
}

#[test(each_scheduler)]
fn status_and_top_show_who_has_what() -> Outcome {
    let cluster = cluster();
    let _large =
        cluster.pod("large").request("20Gi").limit("40Gi").share("50%").running("probe hold 9722").start()?;
    let _small = cluster.pod("small").limit("4Gi").start()?;
    // The stock scheduler books against what programs can allocate.
    let [on_first, on_second] =
        if scheduler() == Scheduler::Kube { ["55.5Gi", "79.5Gi"] } else { ["56Gi", "80Gi"] };
    let status = [
        "node1: Ready, driver 580.0.0, Guard back end",
        "  GPU  SIZE  MODE          BOOKED       USED         COMPUTE      FITS",
        &format!("  0    80Gi  time-slicing  ██░░░░  30%  █░░░░░  13%  ███░░░  50%  {on_first}"),
        &format!("  1    80Gi  -             ░░░░░░   0%  ░░░░░░   0%  ░░░░░░   0%  {on_second}"),
        "exit 0",
    ];
    let top = [
        "POD    USED  OF LIMIT     REQUEST  LIMIT  BUSY  SHARE",
        "large  10Gi  ██░░░░  25%  20Gi     40Gi   0%    50%",
        "small  0     ░░░░░░   0%  4Gi      4Gi    0%    -",
        "exit 0",
    ];
    for (arguments, expected) in [("status", &status[..]), ("top", &top)] {
        until(&format!("{arguments} is right"), || {
            let text = screen(&cluster, arguments)?;
            ensure!(text == expected.join("\n"), "it shows\n{text}");
            Ok(())
        })?;
    }
    let data: Value = serde_json::from_str(
        &cluster.kubectl("aliquot status -o json --context=testbed --kubeconfig=admin.kubeconfig")?,
    )?;
    assert_eq!(data["nodes"][0]["gpus"][0]["pods"].as_array().unwrap().len(), 2);
    assert!(cluster.kubectl("aliquot top -A -o yaml")?.contains("used: 10Gi"));
    assert!(cluster.kubectl("aliquot top -A -o wide")?.contains("node1"));
    wait_for_text(&cluster, "top -n aliquot", "No fractional container is running in namespace aliquot")?;
    assert_eq!(
        cluster.command("sh").args(["-c", "kubectl aliquot top --watch | grep -m2 -c ^POD"]).read()?,
        "2"
    );
    Ok(())
}

#[test]
fn a_node_that_does_not_answer_is_marked_and_a_missing_permission_is_named() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("unheard").limit("1Gi").start()?;
    pod.fraction("Enforced")?;
    let expected =
        "unheard ? ? 1Gi 1Gi - - No live figures from node1: its agent did not answer in time exit 0";
    cluster
        .while_frozen(&cluster.daemon_pod("aliquot-agent")?, || wait_for_text(&cluster, "top", expected))?;

    give_role(&cluster, "tess", "view")?;
    wait_for_text(&cluster, "status --as=tess", "is forbidden")?;
    cluster.wait_until_ready()
}

#[test]
fn resize_edits_any_kind_of_fraction_so_that_kai_accepts_it() -> Outcome {
    let cluster = cluster();
    for (key, value) in
        [("gpu-fraction", "0.05"), ("gpu-memory", "4096"), (&annotation_key("gpu-memory.limit"), "4Gi")]
    {
        let pod = cluster.pod("resized").annotate(key, value).start()?;
        pod.fraction("Enforced")?;
        assert_eq!(
            pod.edit(&[("gpu-memory.limit", "8Gi")]).is_err(),
            !key.contains('/'),
            "KAI's stand-in judges edits"
        );
        assert!(
            screen(&cluster, "resize resized --limit 6Gi")?
                .starts_with("Granted: container main has a request of 4Gi and a limit of 6Gi")
        );
        assert!(screen(&cluster, "resize resized --request 5Gi --limit 7Gi")?.ends_with("exit 0"));
        assert_eq!(pod.total_mebibytes()?, 7168);
    }
    let pod = cluster.pod("resized").limit("4Gi").start()?;
    pod.fraction("Enforced")?;
    wait_for_text(
        &cluster,
        "resize resized --request 8Gi",
        "above the limit of 4Gi; give --limit too exit 1",
    )?;
    wait_for_text(&cluster, "resize resized --limit 8GB", "write 8G or 8Gi")?;
    let waiting = wait_for_text(
        &cluster,
        "resize resized --request 90Gi --limit 90Gi --timeout 1s",
        "the request needs 86Gi more",
    )?;
    assert!(waiting.starts_with("Not granted yet") && waiting.ends_with("exit 1"), "{waiting}");
    Ok(())
}

#[test]
fn a_report_has_the_logs_and_objects_and_none_of_a_pods_secrets() -> Outcome {
    let cluster = cluster();
    let command = ["sh", "-c", "echo hunter2 >/dev/termination-log; exit 1"];
    let plan =
        cluster.pod("private").limit("1Gi").annotate("note", "hunter2").container("command", command.into());
    let pod = plan
        .container("env", json!([{ "name": "PASSWORD", "value": "hunter2" }]))
        .never_restarted()
        .create()?;
    pod.fraction("Finished")?;
    assert!(screen(&cluster, "report report.tar.gz")?.ends_with("exit 0"));
    let content = cluster.command("tar").args(["--extract", "--to-stdout", "--file=report.tar.gz"]).read()?;
    for wanted in ["PASSWORD", "connected to NRI", "driverVersion: 580.0.0", "in NvFractions mode"] {
        assert!(content.contains(wanted), "{wanted}");
    }
    assert!(
        !content.contains("hunter2")
            && !content.contains("PRIVATE KEY")
            && !content.contains("not collected")
    );
    wait_for_text(&cluster, "report report.tar.gz", "name a new file").map(drop)
}

#[test]
fn kubectl_and_the_shell_complete_its_words() -> Outcome {
    let cluster = cluster();
    assert_eq!(cluster.kubectl("__complete aliquot re")?, "resize\nreport\n:4");
    assert_eq!(cluster.kubectl("__complete aliquot top --w")?, "--watch\n:4");
    assert!(cluster.kubectl("aliquot completion bash")?.contains("--request"));
    for command in
        ["", "status", "top", "why", "resize", "cordon", "drain", "usage", "advise", "doctor", "report"]
    {
        assert!(screen(&cluster, &format!("{command} --help"))?.ends_with("exit 0"));
    }
    Ok(())
}

#[test]
fn top_finds_the_idle_tenant_and_remembers_it_through_an_agent_restart() -> Outcome {
    let cluster = cluster();
    let (idle, busy) = (cluster.pod("idle").limit("4Gi").start()?, cluster.pod("busy").limit("4Gi").start()?);
    let (_empty, unknown) =
        (cluster.pod("empty").limit("1Gi").start()?, under_mps(&cluster, "unknown").start()?);
    let _running = (busy.probe(&["context", "launch spin"])?, unknown.probe(&["context"])?);
    let (_holder, passing) = (idle.probe(&["context"])?, idle.probe(&["context", "alloc 1012"])?);
    let row = || -> anyhow::Result<Value> {
        Ok(cluster.kubectl("aliquot top idle -o json")?.parse::<Value>()?["containers"][0].clone())
    };
    wait_for_text(&cluster, "top", "idle 2Gi")?;
    drop(passing);
    let list = wait_for_text(
        &cluster,
        "top --idle 10s",
        "518Mi 2Gi 4Gi 4Gi The driver does not tell whether 1 more",
    )?;
    assert!(
        list.starts_with("POD IDLE USED PEAK REQUEST LIMIT idle ")
            && !list.contains("busy")
            && !list.contains("empty"),
        "{list}"
    );

    let before = row()?["idleSeconds"].as_u64();
    cluster.replace_daemon("aliquot-agent")?;
    let after = until("the new agent answers", || {
        Some(row()?).filter(|row| row["idleSeconds"].is_u64()).context("it has not")
    })?;
    assert!(after["idleSeconds"].as_u64() >= before && after["peak"] == "2Gi", "{after}");
    Ok(())
}
