//! Does a step to the node.

use aliquot_crds::{Fraction, Mebibytes};
use aliquot_model::{GrantId, Observation};

use super::step::{Annotations, Step};
use crate::{
    agent::Agent,
    node::{Health, Node, Pod, Traits, Work},
};

pub(crate) fn apply(step: Step, node: &mut Node, agent: &mut Agent) {
    match step {
        Step::Bind { pod, gpus, annotations, traits } => bind(node, pod, gpus, annotations, traits),
        Step::Edit { pod, annotations } => {
            node.pods[pod].annotations = annotations.map(|new| fraction(node, &node.pods[pod].gpus, new));
            node.publish_pod(pod);
        }
        Step::Delete { pod, grace, by_force } => {
            node.pods[pod].killed_at = Some(node.now + grace);
            node.pods[pod].is_in_api = !by_force;
            node.publish_pod(pod);
        }
        Step::RestartContainer { pod, in_new_sandbox } => {
            node.stop_container(pod);
            let pod = &mut node.pods[pod];
            pod.needs_new_sandbox |= in_new_sandbox;
        }

        Step::Allocate { pod, gpu, amounts } => {
            for amount in amounts {
                node.allocate(pod, gpu, amount, true);
            }
        }
        Step::ClaimRequests { pods } => pods.into_iter().for_each(|pod| claim_request(node, pod)),
        Step::GoRoundGuard { pod, gpu, amount, again_and_again } => {
            node.allocate(pod, gpu, amount, false);
            node.pods[pod].container.as_mut().unwrap().reoffends_on = again_and_again.then_some(gpu);
        }
        Step::Forge { pod, gpu, bytes, duration } => {
            node.pods[pod].container.as_mut().unwrap().forgery = Some((gpu, bytes, node.now + duration));
        }
        Step::ToggleWork { pod } => node.pods[pod].container.as_mut().unwrap().is_busy ^= true,
        Step::ExitProcesses { pod, count } => {
            let processes = &mut node.pods[pod].container.as_mut().unwrap().processes;
            processes.truncate(processes.len().saturating_sub(count));
        }

        Step::Configure(settings) => {
            node.settings = settings;
            node.publish_settings();
        }
        Step::SetDisk(disk) => node.disk = disk,
        Step::SetHealth { gpu, health } => {
            let gpu = &mut node.gpus[gpu];
            // A GPU that has come back is found at the next reading of the driver.
            let recovery = if gpu.health == Health::Lost { Health::Lost.time_to_notice() } else { 1500 };
            let delay = if health == Health::Works { recovery } else { health.time_to_notice() };
            (gpu.health, gpu.health_shows_at) = (health, gpu.health_shows_at.max(node.now + delay));
        }
        Step::LoseMps => node.lose_mps(),
        Step::LoseRuntime { duration } => {
            node.link.has_runtime = false;
            agent.observe(node, Observation::RuntimeLost("the socket closed".into()));
            node.after(duration, Work::Synchronize);
        }
        Step::RestartAgent { startup, without_grant_json } => {
            *agent = Agent::start(node, startup);
            for pod in without_grant_json {
                node.lose_grant_json(pod);
            }
        }
    }
}

fn fraction(
    node: &Node,
    gpus: &[usize],
    Annotations { sizes, mode, share, options }: Annotations,
) -> Fraction {
    let gpus = gpus.iter().map(|&gpu| node.gpus[gpu].uuid.to_string().parse().unwrap()).collect();
    Fraction { request: Mebibytes(sizes.request), limit: Mebibytes(sizes.limit), mode, gpus, share, options }
}

fn bind(node: &mut Node, index: usize, gpus: Vec<usize>, annotations: Option<Annotations>, traits: Traits) {
    let bound = annotations.map(|annotations| fraction(node, &gpus, annotations));
    let name = index.to_string();
    node.pods.push(Pod {
        id: GrantId { namespace: "team".into(), pod: name.clone(), pod_uid: name, container: "main".into() },
        traits,
        gpus,
        annotations: bound.clone(),
        sandbox: bound.clone(),
        bound,
        is_in_api: true,
        starts_at: Some(node.now + node.rng.u64(..300)),
        ..Pod::default()
    });
    node.publish_pod(index);
}

fn claim_request(node: &mut Node, index: usize) {
    for gpu in node.pods[index].gpus.clone() {
        let Some((container, folder)) = node.pods[index].held() else { return };
        let is_waiting =
            container.processes.iter().any(|process| process.gpu == gpu && process.wait.is_some());
        let rest = folder.sizes.request.saturating_sub(container.used(|process| process.gpu == gpu));
        if !is_waiting {
            node.allocate(index, gpu, rest, true);
        }
    }
}
