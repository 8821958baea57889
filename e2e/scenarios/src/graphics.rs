//! Programs that draw and use no CUDA, played by the simulated driver's `draw`.

use testbed::{Pod, Session, figure};

use crate::{
    mps_faults::signal,
    shared::{Admin, Outcome, cluster, under_mps},
    time_shares::{slices, wait_for_slices},
};

/// The simulated driver's programs are one binary, which picks a program by the name that it is run under.
fn draw(pod: &Pod<'_>, api: &str) -> anyhow::Result<Session> {
    pod.shell("ln -sf /usr/bin/nvidia-smi /tmp/draw")?;
    let mut program = pod.session("/tmp/draw")?;
    program.take(&[api, "alloc 64"])?;
    Ok(program)
}

#[test(each_scheduler)]
fn a_graphics_program_sees_its_fraction_is_held_to_it_and_gets_its_time_share() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("draws").limit("1Gi").share("10%").start()?;
    let mut program = draw(&pod, "vulkan")?;
    assert_eq!(figure::<u64>(&program.ask("info")?, "total_mib")?, 1024);
    program.take(&["alloc 960"])?;
    assert_eq!(program.ask("alloc 2")?, "refused");

    assert_eq!(slices(&cluster)?, [480; 2], "its two channel groups count as one context");
    pod.edit_share(Some("90%"))?;
    wait_for_slices(&cluster, &[3616; 2])?;
    pod.edit_share(None)?;
    wait_for_slices(&cluster, &[1024; 2])
}

#[test]
fn a_graphics_program_outlives_the_loss_of_mps_also_across_a_restart_of_the_agent() -> Outcome {
    let cluster = cluster();
    let pod = under_mps(&cluster, "draws-beside-mps").start()?;
    let mut programs = [draw(&pod, "egl")?, draw(&pod, "vulkan")?];
    let client = under_mps(&cluster, "loses-its-context").running("probe hold 64").start()?;
    client.log_with("held_mib")?;
    signal(&cluster, "server", "KILL")?;
    client.wait_for_restarts(1)?;
    cluster.replace_daemon("aliquot-agent")?;

    // This process starts after the two that draw. Once the new agent has reported it, it has examined those too.
    let mut outsider = client.session("env CUDA_MPS_PIPE_DIRECTORY=/elsewhere probe shell")?;
    outsider.take(&["context"])?;
    client.granted("OutsideMps")?;
    pod.granted("OutsideMps")?;
    programs.iter_mut().try_for_each(|program| program.take(&["alloc 2"]))?;
    assert_eq!((pod.restarts()?, pod.events("MpsLost")?.len()), (0, 0));
    Ok(())
}
