//! From annotations to a capped container.

use anyhow::ensure;
use serde_json::json;
use testbed::{PROBE_IMAGE, Scheduler, figure, until, workspace};

use crate::shared::{Admin, Outcome, cluster, scheduler};

/// A CUDA context takes 518 MiB, and the probe allocates in steps of 64.
const fn fill_of(limit: u64) -> u64 {
    (limit - 518) / 64 * 64
}

#[test(each_scheduler)]
fn two_pods_share_one_gpu_each_held_to_its_own_limit() -> Outcome {
    let cluster = cluster();
    for (mode, context, mps) in [("time-slicing", 518, 0), ("sm-sharing", 516, 1)] {
        let small = cluster.pod("small").limit("4Gi").mode(mode).start()?;
        let large = cluster.pod("large").limit("8Gi").mode(mode).running("probe hold 7000").start()?;
        large.log_with("held_mib=7000")?;
        assert_eq!(small.gpus()?, large.gpus()?);

        assert_eq!(
            small.shell("probe info")?,
            format!("total_mib=4096 free_mib={} mps={mps}", 4096 - context)
        );
        assert_eq!(figure::<u64>(&small.shell("probe fill")?, "held_mib")?, fill_of(4096));
        let smi = large
            .shell("nvidia-smi --query-gpu=uuid,memory.used,memory.total --format=csv,noheader,nounits")?;
        let uuid = large.gpus()?.replace("k8s.device-plugin.nvidia.com/gpu=", "");
        assert_eq!(smi, format!("{uuid}, {}, 8192", 7000 + context), "it sees its own GPU alone");

        let fraction = large.fraction("Enforced")?;
        let granted =
            json!([{ "name": "main", "request": "8Gi", "limit": "8Gi", "mode": mode, "gpus": [uuid] }]);
        let mut asked = granted.clone();
        if scheduler() == Scheduler::Kube {
            asked[0]["gpus"] = json!([]);
        }
        assert_eq!((&fraction["spec"]["containers"], &fraction["status"]["containers"]), (&asked, &granted));
        small.fraction("Enforced")?;
        assert_eq!(cluster.get("gpunode/node1")?["status"]["booked"], "12Gi");
    }
    until("nothing is left of the pods", || {
        ensure!(cluster.get("gpunode/node1")?["status"]["booked"] == "0", "something is booked");
        ensure!(cluster.kubectl("get gpufractions --output=name")?.is_empty(), "a GpuFraction is left");
        ensure!(cluster.on_node("ls /var/lib/aliquot/grants")?.is_empty(), "a grant's files are left");
        Ok(())
    })
}

#[test]
fn a_container_without_a_fraction_is_untouched() -> Outcome {
    let cluster = cluster();
    let container = |name| json!({ "name": name, "image": PROBE_IMAGE, "command": ["sleep", "infinity"] });
    let with_sidecar =
        cluster.pod("with-sidecar").annotate("nvidia.com/container.gpu.gpu-memory.limit", "1Gi");
    let with_sidecar =
        with_sidecar.spec("containers", json!([container("main"), container("gpu")])).start()?;
    let reservation = cluster.pod("reservation").mode("sm-sharing").start()?;
    for pod in [&with_sidecar, &reservation] {
        assert_eq!(
            pod.shell(
                "ls /run/aliquot /etc/ld.so.preload /tmp/nvidia-mps 2>/dev/null; env | grep -E 'NVIDIA|CUDA'"
            )?,
            "NVIDIA_VISIBLE_DEVICES=all"
        );
        assert_eq!(pod.total_mebibytes()?, 81920 - 480);
    }
    with_sidecar.fraction("Enforced")?;
    assert!(cluster.get("gpufraction/reservation").is_err());
    Ok(())
}

#[test]
fn an_init_container_is_capped_too_and_a_request_that_waits_for_its_room_says_so() -> Outcome {
    let cluster = cluster();
    let init = json!([{ "name": "warm", "image": PROBE_IMAGE, "command": ["probe", "fill"] }]);
    let pod = cluster
        .pod("with-init")
        .annotate("nvidia.com/container.warm.gpu-memory.request", "1Gi")
        .spec("initContainers", init)
        .start()?;
    assert_eq!(
        figure::<u64>(&cluster.kubectl("logs with-init --container=warm")?, "held_mib")?,
        fill_of(1024)
    );
    let gpu = pod.fraction("Enforced")?["status"]["containers"][0]["gpus"][0].clone();
    // The init container runs again in each new sandbox, so it keeps its booking.
    let whole = cluster.pod("whole-gpu").limit("80Gi").bound_to(gpu.as_str().unwrap()).create_as_binder()?;
    // The runtime tells the agent of the init container's exit in the background, so the first refusal may not know.
    until("the refusal names the init container", || {
        let refusal = whole.refusal()?;
        ensure!(refusal.contains("init container"), "{refusal}");
        Ok(())
    })
}

#[test]
fn kais_own_annotations_become_limits() -> Outcome {
    let cluster = cluster();
    for (key, value, total) in [("gpu-fraction", "0.05", 4096), ("gpu-memory", "3000", 3000)] {
        let pod = cluster.pod(key).annotate(key, value).start()?;
        assert_eq!(pod.total_mebibytes()?, total);
        pod.fraction("Enforced")?;
    }
    Ok(())
}

#[test]
fn a_bad_annotation_fails_creation_with_its_key_its_value_and_the_fix() -> Outcome {
    let cluster = cluster();
    cluster.set_admission("enabled", false)?;
    let pod = cluster.pod("bad-unit").limit("8GB").bound().create()?;
    cluster.set_admission("enabled", true)?;
    let expected = "annotation nvidia.com/container.main.gpu-memory.limit: \"8GB\": \"GB\" is not a \
                    Kubernetes unit; write 8G or 8Gi";
    let refusal = pod.refusal()?;
    assert!(refusal.ends_with(expected), "{refusal}");
    assert_eq!(pod.fraction("InvalidAnnotation")?["status"]["conditions"][0]["message"], expected);
    Ok(())
}

#[test]
fn a_pod_that_fits_no_gpu_says_why_it_waits() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("too-large").limit("100Gi").create()?;
    until("the fraction repeats KAI's reason", || {
        let message = pod.fraction("Unscheduled")?["status"]["conditions"][0]["message"].to_string();
        ensure!(message.contains("no GPU has 102400 MiB unbooked"), "{message}");
        Ok(())
    })
}

#[test]
fn the_example_pods_run_with_their_image_swapped() -> Outcome {
    let cluster = cluster();
    for entry in std::fs::read_dir(workspace().join("deploy/examples"))? {
        let path = entry?.path();
        let source = format!("--{}={}", if path.is_dir() { "kustomize" } else { "filename" }, path.display());
        cluster.kubectl(&format!("create --dry-run=server {source}"))?;
        let objects = cluster.kubectl(&format!("create --dry-run=client --output=json {source}"))?;
        let objects = serde_json::Deserializer::from_str(&objects).into_iter::<serde_json::Value>();
        let mut pods = vec![];
        for example in objects.map(Result::unwrap).filter(|object| object["kind"] == "Pod") {
            let (name, spec) = (example["metadata"]["name"].as_str().unwrap(), &example["spec"]);
            let mut plan = cluster.pod(name).container("name", spec["containers"][0]["name"].clone());
            for (key, value) in example["metadata"]["annotations"].as_object().into_iter().flatten() {
                plan = plan.annotate(key, value.as_str().unwrap());
            }
            if let Some(limit) = spec["containers"][0]["resources"]["limits"]["memory"].as_str() {
                plan = plan.container(
                    "resources",
                    json!({ "requests": { "memory": "1Mi" }, "limits": { "memory": limit } }),
                );
            }
            pods.push(plan.spec("schedulerName", spec["schedulerName"].clone()).start()?);
        }
        assert!(!pods.is_empty(), "{}", path.display());
        for pod in &pods {
            let limit = pod.fraction("Enforced")?["spec"]["containers"][0]["limit"].clone();
            assert_eq!(limit, format!("{}Gi", pod.total_mebibytes()? / 1024), "{}", path.display());
            pod.granted(match (path.ends_with("prefill-decode-latency"), pod.name.as_str()) {
                // The class needs compute guarantees, which are off here.
                (true, "decode") => "NotAsAsked",
                // 75% of the SMs is no whole number of groups.
                (false, "prefill") => "ShareRounded",
                _ => "AsAsked",
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_pods_own_variables_lose_to_ours_or_keep_it_from_starting() -> Outcome {
    let cluster = cluster();
    let with_env = |name, variables: &[(&str, &str)]| {
        let env = variables.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect();
        cluster.pod(name).request("1Gi").limit("1Gi").container("env", env)
    };
    let pod =
        with_env("own-limit", &[("NVIDIA_GPU_MEMORY_LIMIT", "99999"), ("CUDA_MPS_PIPE_DIRECTORY", "/mine")])
            .start()?;
    assert_eq!(pod.shell("echo $NVIDIA_GPU_MEMORY_LIMIT$CUDA_MPS_PIPE_DIRECTORY")?, "");
    cluster.set_admission("enabled", false)?;
    let refusal = with_env("own-devices", &[("NVIDIA_VISIBLE_DEVICES", "all")]).create()?.refusal()?;
    cluster.set_admission("enabled", true)?;
    assert!(
        refusal.contains("NVIDIA_VISIBLE_DEVICES") && refusal.ends_with("remove it from the container's env"),
        "{refusal}"
    );
    Ok(())
}
