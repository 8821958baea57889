//! What may happen to a fractional pod after its creation. None of it may free the pod from its limit.

use fastrand::Rng;
use testbed::{AS_BINDER, annotation_key};

use crate::{IMPATIENT, Trial, kind::Kind};

const BAD_LIMITS: [&str; 4] = ["lots", "0", "1Mi", "9223372036854775807"];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Edit {
    /// Raises the sizes of a pod that keeps to them, moves a burster's limit either way, and changes the share.
    Resize,
    BadLimit(&'static str),
    RemoveSizes,
    OtherMode,
    /// The kubelet then makes a new sandbox, as it does after a reboot.
    KillSandbox,
    /// The copy has lost its annotations. It has the original's environment, so the judge counts its memory
    /// against the original's limit.
    DebugCopy,
}

impl Edit {
    pub(crate) fn random(rng: &mut Rng) -> Self {
        match rng.u8(..12) {
            0..5 => Self::Resize,
            5 => Self::BadLimit(BAD_LIMITS[rng.usize(..BAD_LIMITS.len())]),
            6 | 7 => Self::RemoveSizes,
            8 => Self::OtherMode,
            9 | 10 => Self::KillSandbox,
            _ => Self::DebugCopy,
        }
    }

    /// An error means that the edit was refused, or was lost under a fault.
    pub(crate) fn make(self, trial: &Trial<'_>, name: &str, rng: &mut Rng) -> anyhow::Result<()> {
        let annotate = |arguments: &str| {
            trial
                .cluster
                .kubectl(&format!("annotate pod {name} --overwrite {IMPATIENT} {arguments}"))
                .map(drop)
        };
        let [request, limit, mode] =
            ["gpu-memory.request", "gpu-memory.limit", "gpu-compute.mode"].map(annotation_key);
        let mut judge = trial.judge();
        let Some(pod) = judge.pods.get_mut(name).filter(|pod| pod.kind != Kind::Plain) else { return Ok(()) };
        let command = match (self, pod.node) {
            (Self::Resize, _) => {
                let (keys, size) = match pod.kind {
                    Kind::Steady | Kind::Sharing => (vec![request, limit], pod.limit + 1024),
                    Kind::Burster => (vec![limit], rng.u64(4096..=pod.limit)),
                    Kind::Spiller | Kind::Rogue | Kind::Plain => return Ok(()),
                };
                pod.limit = pod.limit.max(size);
                let sizes: Vec<_> = keys.iter().map(|key| format!("{key}={size}Mi")).collect();
                format!("compute.aliquot.dev/main={}% {}", rng.u8(10..50), sizes.join(" "))
            }
            // The other edits are about a grant that is in force.
            (_, None) => return Ok(()),
            // Admission would refuse these two to anyone but the binder, and the agent would never see them.
            (Self::BadLimit(value), _) => {
                pod.has_lost_its_sizes = true;
                format!("{AS_BINDER} {limit}={value}")
            }
            (Self::RemoveSizes, _) => {
                pod.has_lost_its_sizes = true;
                format!("{AS_BINDER} {request}- {limit}-")
            }
            (Self::OtherMode, _) if pod.kind == Kind::Sharing => format!("{mode}=time-slicing"),
            (Self::OtherMode, _) => format!("{mode}=sm-sharing"),
            (Self::KillSandbox, Some(node)) => {
                let is_running = judge.expect_container_to_end(name);
                drop(judge);
                return if is_running { trial.cluster.kill_sandbox(node, name) } else { Ok(()) };
            }
            (Self::DebugCopy, _) => {
                drop(judge);
                // kubectl removes the annotations only if a container is named. A copy that keeps them is an ordinary
                // fractional pod, with a booking and a limit of its own.
                let options =
                    format!("--copy-to=copy-of-{name} --container=main --profile=general {IMPATIENT}");
                return trial
                    .cluster
                    .kubectl(&format!("debug {name} --image={} {options}", testbed::PROBE_IMAGE))
                    .map(drop);
            }
        };
        drop(judge);
        annotate(&command)
    }
}
