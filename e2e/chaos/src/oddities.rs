//! The ways in which a pod may differ from the simplest one. All are ordinary Kubernetes, and none excuses a pod from
//! its limit.

use fastrand::Rng;
use serde_json::json;
use testbed::PodPlan;

/// A volume at one of these paths lies beside or beneath Aliquot's mounts, so the container must start.
const HARMLESS_FOLDERS: [&str; 5] = ["/run", "/etc", "/tmp", "/var", "/dev/shm"];
/// A volume at one of these may cover a mount of Aliquot's. The image's /var/run is a link to /run.
const COVERING_FOLDERS: [&str; 4] = ["/var/run", "/var/run/aliquot", "/run/aliquot", "/tmp/nvidia-mps"];
const COVERING_FILES: [&str; 3] =
    ["/etc/ld.so.preload", "/var/run/aliquot/limits", "/var/run/aliquot/ledger"];

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Oddities {
    volume: Option<Volume>,
    user: Option<User>,
    lifecycle: Option<Lifecycle>,
    role: Option<Role>,
}

#[derive(Clone, Copy, Debug)]
enum Volume {
    Folder(&'static str),
    EmptyFile(&'static str),
    ServiceAccountToken,
}

#[derive(Clone, Copy, Debug)]
enum User {
    Unprivileged,
    /// What the "restricted" Pod Security Standard demands, with a read-only root.
    Restricted,
    RootWithoutCapabilities,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lifecycle {
    /// Succeeds after this many seconds, and is never restarted.
    Job(u8),
    /// Fails after this many seconds, again and again.
    Crashes(u8),
    /// Uses its whole grace period, during which the runtime lets no new agent synchronize.
    StopsSlowly,
    SharesItsProcessNamespace,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    /// Its pod stays in the phase Pending until it has succeeded.
    InitContainer,
    Sidecar,
}

impl Oddities {
    pub(crate) fn random(rng: &mut Rng) -> Self {
        let volumes =
            [HARMLESS_FOLDERS.map(Volume::Folder).as_slice(), &COVERING_FOLDERS.map(Volume::Folder)]
                .concat()
                .into_iter()
                .chain(COVERING_FILES.map(Volume::EmptyFile))
                .chain([Volume::ServiceAccountToken]);
        let seconds = rng.u8(10..30);
        let lifecycles = [
            Lifecycle::Job(seconds),
            Lifecycle::Crashes(seconds),
            Lifecycle::StopsSlowly,
            Lifecycle::SharesItsProcessNamespace,
        ];
        Self {
            volume: sometimes(rng, &volumes.collect::<Vec<_>>()),
            user: sometimes(rng, &[User::Unprivileged, User::Restricted, User::RootWithoutCapabilities]),
            lifecycle: sometimes(rng, &lifecycles),
            role: sometimes(rng, &[Role::InitContainer, Role::Sidecar]),
        }
    }

    pub(crate) fn ends_by_itself(self) -> bool {
        matches!(self.lifecycle, Some(Lifecycle::Job(_) | Lifecycle::Crashes(_)))
    }

    pub(crate) fn keeps_crashing(self) -> bool {
        matches!(self.lifecycle, Some(Lifecycle::Crashes(_)))
    }

    /// The path of a volume for which Aliquot may refuse to start the container.
    pub(crate) fn covering_volume(self) -> Option<&'static str> {
        match self.volume? {
            Volume::Folder(path) if COVERING_FOLDERS.contains(&path) => Some(path),
            Volume::EmptyFile(path) => Some(path),
            Volume::Folder(_) | Volume::ServiceAccountToken => None,
        }
    }

    /// Makes the pod's container `main` run a shell command in the background. Call this last, since it may make
    /// that container an init container.
    pub(crate) fn apply<'a>(self, plan: PodPlan<'a>, command: &str) -> PodPlan<'a> {
        let plan = with_user(with_volume(plan, self.volume), self.user);
        let plan = with_lifecycle(plan, self.lifecycle, command);
        match self.role {
            None => plan,
            Some(Role::InitContainer) => plan.into_init_container(),
            Some(Role::Sidecar) => plan.container("restartPolicy", "Always".into()).into_init_container(),
        }
    }
}

fn sometimes<T: Copy>(rng: &mut Rng, choices: &[T]) -> Option<T> {
    rng.choice(choices).copied().filter(|_| rng.bool())
}

fn with_volume(plan: PodPlan<'_>, volume: Option<Volume>) -> PodPlan<'_> {
    match volume {
        None => plan,
        Some(Volume::Folder(path)) => plan.empty_dir("own", path),
        Some(Volume::EmptyFile(path)) => {
            let file = json!({ "path": "empty", "fieldRef": { "fieldPath": "metadata.labels['absent']" } });
            let volume = json!({ "name": "own", "downwardAPI": { "items": [file] } });
            plan.volume(volume, json!({ "mountPath": path, "subPath": "empty" }))
        }
        Some(Volume::ServiceAccountToken) => plan.spec("automountServiceAccountToken", true.into()),
    }
}

fn with_user(plan: PodPlan<'_>, user: Option<User>) -> PodPlan<'_> {
    let context = match user {
        None => return plan,
        Some(User::Unprivileged) => json!({ "runAsUser": 1000, "runAsGroup": 3000 }),
        Some(User::Restricted) => json!({
            "runAsUser": 65534,
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        }),
        Some(User::RootWithoutCapabilities) => json!({ "capabilities": { "drop": ["ALL"] } }),
    };
    plan.container("securityContext", context)
}

fn with_lifecycle<'a>(plan: PodPlan<'a>, lifecycle: Option<Lifecycle>, command: &str) -> PodPlan<'a> {
    let (on_term, ending) = match lifecycle {
        Some(Lifecycle::Job(seconds)) => ("exit", format!("sleep {seconds} & wait $!")),
        Some(Lifecycle::Crashes(seconds)) => ("exit", format!("sleep {seconds} & wait $!; exit 1")),
        Some(Lifecycle::StopsSlowly) => ("''", "wait".into()),
        Some(Lifecycle::SharesItsProcessNamespace) | None => ("exit", "wait".into()),
    };
    let script = format!("trap {on_term} TERM; {command} >/dev/null 2>&1 & {ending}");
    let plan = plan.container("command", json!(["sh", "-c", script]));
    match lifecycle {
        Some(Lifecycle::Job(_)) => plan.never_restarted(),
        Some(Lifecycle::StopsSlowly) => plan.spec("terminationGracePeriodSeconds", 8.into()),
        Some(Lifecycle::SharesItsProcessNamespace) => plan.spec("shareProcessNamespace", true.into()),
        Some(Lifecycle::Crashes(_)) | None => plan,
    }
}
