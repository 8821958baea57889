//! Before a program starts, the hook checks that its container really has the guard and the GPU.

use testbed::{Cluster, Gpus, PodPlan, figure};

use crate::shared::{Outcome, cluster};

fn fill_once<'a>(cluster: &'a Cluster, name: &str) -> PodPlan<'a> {
    cluster.pod(name).limit("1Gi").running("probe fill").never_restarted()
}

#[test(each_scheduler)]
fn a_volume_that_hides_the_guard_keeps_the_container_from_starting_and_one_beneath_it_does_not() -> Outcome {
    let cluster = cluster();
    let hiding = fill_once(&cluster, "hiding").empty_dir("sockets", "/var/run").create()?;
    let beneath =
        fill_once(&cluster, "beneath").empty_dir("run", "/run").empty_dir("etc", "/etc").create()?;

    let error = hiding.start_error()?;
    let (_, cause) = error.split_once("aliquot: ").unwrap_or_else(|| panic!("{error}"));
    assert!(cause.contains("/var/run"), "{error}");
    assert!(hiding.fraction("CreationRefused")?["status"].to_string().contains("/var/run"));
    assert_eq!(hiding.log_with("")?, "", "its program never ran");
    assert_eq!(figure::<u64>(&beneath.log_with("held_mib")?, "held_mib")?, 448);
    Ok(())
}

#[test]
fn a_container_that_the_runtime_did_not_give_its_gpu_does_not_start() -> Outcome {
    let cluster = cluster();
    // Only KAI's pods get NVIDIA's runtime class, and the default runtime adds no device.
    let plan = fill_once(&cluster, "no-device").spec("schedulerName", "default-scheduler".into());
    let error = plan.bound_to(&Gpus::SIMULATED.uuids(1)[0]).create_as_binder()?.start_error()?;
    let (_, cause) = error.split_once("aliquot: ").unwrap_or_else(|| panic!("{error}"));
    assert!(cause.contains("/dev/nvidia"), "{error}");
    Ok(())
}
