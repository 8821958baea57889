//! Runs MPS while a container needs it, and starts it afresh when a client can no longer attach.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    time::Duration,
};

use aliquot_host::{
    cuda::{self, Program, attach::Attachment},
    files,
    mps::{Control, PROGRAM, Protocol, Status, WORKING},
    processes::time_since_boot,
};
use aliquot_model::MpsState;
use anyhow::Context;
use futures::FutureExt;
use nvml_wrapper::Nvml;
use tokio::{
    io::AsyncWriteExt,
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout},
};

use super::{daemon::Daemon, options::Options};

const FIRST_DRIVER_WITH_PROTOCOL_3: u32 = 615;
const DEMAND_POLL: Duration = Duration::from_millis(500);
/// Settings below this would only make a busy loop, or fail every check.
const SHORTEST_PROBE_SETTING: Duration = Duration::from_secs(1);

struct Supervisor<'a> {
    options: &'a Options,
    listener: UnixListener,
    /// The connections of hooks and of the agent, which get the outcome of the next check.
    waiters: Vec<UnixStream>,
    status: Status,
    daemon: Option<Daemon<'a>>,
    /// Whether protocol 3 is on offer and no protocol has served yet. Until one has, each failure tries the other.
    choosing_protocol: bool,
}

enum Finding {
    Working,
    /// No client can attach, and restarting MPS would not help.
    Obstacle(String),
    Broken(anyhow::Error),
}

pub(super) async fn run(options: &Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut supervisor = Supervisor::start(options)?;
    tokio::select! {
        result = supervisor.supervise() => return result,
        _ = terminate.recv() => {}
    }
    // With the socket closed, the agent refuses new sm-sharing containers.
    let daemon = supervisor.daemon.take();
    drop(supervisor);
    if let Some(daemon) = daemon {
        daemon.stop(options.graceful_stop_delay).await;
    }
    Ok(())
}

impl<'a> Supervisor<'a> {
    fn start(options: &'a Options) -> anyhow::Result<Self> {
        let advice =
            "which the NVIDIA runtime provides; check spec.runtimeClassName in the GpuFractioningConfig";
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let mut programs = std::env::split_paths(&search_path).map(|folder| folder.join(PROGRAM));
        programs
            .find(|program| program.exists())
            .with_context(|| format!("cannot find {PROGRAM}, {advice}"))?;
        let driver = Nvml::init().and_then(|nvml| nvml.sys_driver_version());
        let driver = driver.with_context(|| format!("cannot load NVML, {advice}"))?;
        let branch = driver.split('.').next().and_then(|branch| branch.parse().ok());
        let choosing_protocol = branch >= Some(FIRST_DRIVER_WITH_PROTOCOL_3);

        let (folder, socket) = (&options.mps_folder, options.mps_folder.supervisor_socket());
        let protocol = if choosing_protocol { Protocol::Three } else { Protocol::Two };
        let status =
            Status { state: MpsState::Idle, protocol, lost_at: time_since_boot(), ..Status::default() };
        let listen = || {
            files::make_folder(&folder.for_clients())?;
            folder.publish(&status)?;
            files::ignore_missing(fs::remove_file(&socket))?;
            let listener = UnixListener::bind(&socket)?;
            fs::set_permissions(&socket, Permissions::from_mode(0o600)).map(|()| listener)
        };
        let listener = listen().with_context(|| format!("cannot write to {}", folder.path().display()))?;
        Ok(Self { options, listener, waiters: vec![], status, daemon: None, choosing_protocol })
    }

    async fn supervise(&mut self) -> anyhow::Result<()> {
        let mut backoff = self.options.backoff.clone();
        loop {
            // After a failure, MPS is tried again even if no container wants it. The agent refuses sm-sharing
            // containers while MPS is failing, so none would ever ask.
            while self.status.state == MpsState::Idle
                && self.waiters.is_empty()
                && !self.options.mps_folder.is_wanted()
            {
                self.waiters.extend(next_waiter(&self.listener).await);
            }
            let started = Instant::now();
            let Err(fault) = self.serve().await else {
                self.set_state(MpsState::Idle);
                continue;
            };
            let fault = match self.daemon.take() {
                Some(daemon) => daemon.end_after(fault).await,
                None => fault,
            };
            (self.status.restarts, self.status.lost_at) = (self.status.restarts + 1, time_since_boot());
            if self.choosing_protocol {
                let other =
                    if self.status.protocol == Protocol::Two { Protocol::Three } else { Protocol::Two };
                self.status.protocol = other;
            }
            self.report(Some(format!("{fault:#}"))).await;
            let wait = backoff.after_failure(started.elapsed());
            let wait = wait.with_context(|| format!("mpsDaemon.maxRetries is used up: {fault:#}"))?;
            tracing::warn!(?wait, "{fault:#}; starting MPS again");
            sleep(wait).await;
        }
    }

    /// One run of MPS, until nothing needs it or it fails.
    async fn serve(&mut self) -> anyhow::Result<()> {
        let control = Control { folder: &self.options.mps_folder, protocol: self.status.protocol };
        self.daemon.insert(Daemon::start(control, self.options.audit_log)?).open_to_clients().await?;
        loop {
            self.check().await?;
            let next_check = Instant::now() + self.options.probe_interval.max(SHORTEST_PROBE_SETTING);
            while self.waiters.is_empty() && Instant::now() < next_check {
                let daemon = self.daemon.as_mut().context("MPS is not running")?;
                tokio::select! {
                    death = daemon.death() => return Err(death),
                    waiter = next_waiter(&self.listener) => self.waiters.extend(waiter),
                }
                if self.waiters.is_empty()
                    && !control.folder.is_wanted()
                    && control.clients().await?.is_empty()
                    && let Some(daemon) = self.daemon.take()
                {
                    daemon.stop(Duration::ZERO).await;
                    return Ok(());
                }
            }
        }
    }

    async fn check(&mut self) -> anyhow::Result<()> {
        while let Some(Ok((waiter, _))) = self.listener.accept().now_or_never() {
            self.waiters.push(waiter);
        }
        let (options, daemon) = (self.options, self.daemon.as_mut().context("MPS is not running")?);
        let probe_with_retry = async {
            match probe(options).await {
                Finding::Broken(first) => {
                    tracing::warn!("{first:#}; checking again");
                    probe(options).await
                }
                finding => finding,
            }
        };
        let finding = tokio::select! {
            finding = probe_with_retry => finding,
            death = daemon.death() => Finding::Broken(death),
        };
        let obstacle = match finding {
            Finding::Broken(fault) => return Err(fault),
            Finding::Obstacle(obstacle) => Some(obstacle),
            Finding::Working => {
                daemon.find_server();
                self.choosing_protocol = false;
                None
            }
        };
        self.report(obstacle).await;
        Ok(())
    }

    async fn report(&mut self, fault: Option<String>) {
        let answer = fault.clone().unwrap_or_else(|| WORKING.into());
        let state = if fault.is_some() { MpsState::Failing } else { MpsState::Serving };
        self.status.fault = fault.unwrap_or_else(|| self.status.fault.clone());
        self.set_state(state);
        for mut waiter in self.waiters.drain(..) {
            // The agent asks without waiting for the answer.
            _ = waiter.write_all(answer.as_bytes()).await;
        }
    }

    fn set_state(&mut self, state: MpsState) {
        self.status.state = state;
        self.status.server = self.daemon.as_ref().and_then(Daemon::server_pid);
        if let Err(error) = self.options.mps_folder.publish(&self.status) {
            tracing::warn!(%error, "cannot tell the agent how MPS is");
        }
    }
}

async fn next_waiter(listener: &UnixListener) -> Option<UnixStream> {
    Some(timeout(DEMAND_POLL, listener.accept()).await.ok()?.ok()?.0)
}

/// Attaches as a container would. MPS is blamed only if CUDA does start without it.
async fn probe(options: &Options) -> Finding {
    let attach = async |folder: &std::path::Path| {
        let mut command = Program::Attach.command();
        command.env("CUDA_MPS_PIPE_DIRECTORY", folder);
        cuda::finding(command, options.probe_timeout.max(SHORTEST_PROBE_SETTING)).await
    };
    let fault = match attach(&options.mps_folder.for_clients()).await {
        Ok(Attachment::Attached) => return Finding::Working,
        Ok(Attachment::Full) => return Finding::Obstacle("MPS is full".into()),
        Ok(Attachment::Outside) => anyhow::anyhow!("CUDA starts without it"),
        Err(error) => error,
    };
    match attach("/nonexistent".as_ref()).await {
        Ok(_) => Finding::Broken(fault.context("a client cannot attach to MPS")),
        Err(error) => {
            Finding::Obstacle(format!("CUDA does not start on this node, with or without MPS: {error:#}"))
        }
    }
}
