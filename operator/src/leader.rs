//! Leader election on a Lease. It never compares clocks: a lease is free once it has been seen unchanged for its duration.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const NAME: &str = "aliquot-operator";
const DURATION_SECONDS: u16 = 15;
/// A leader that has not renewed for this long stops, well before another may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Candidate {
    leases: Api<Lease>,
    identity: String,
    /// The lease as last seen, and since when it has been like that.
    seen: Option<(Option<String>, Instant)>,
}

impl Candidate {
    pub(crate) fn new(client: Client, namespace: &str, identity: String) -> Self {
        Self { leases: Api::namespaced(client, namespace), identity, seen: None }
    }

    /// Waits for the lease, then runs `work` until it ends or the lease cannot be renewed.
    pub(crate) async fn lead<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut renewed = self.acquire().await;
        tracing::info!("leading");
        let keep = async {
            while let Ok(again) = timeout_at(renewed + RENEW_DEADLINE, async {
                sleep(INTERVAL).await;
                self.acquire().await
            })
            .await
            {
                renewed = again;
            }
        };
        tokio::select! {
            // A process that was frozen must see that its time is up before it does anything else.
            biased;
            () = keep => tracing::warn!("cannot renew the lease; no longer leading"),
            result = work => return Some(result),
        }
        None
    }

    /// Lets another replica take over at once.
    pub(crate) async fn resign(&self) {
        let release = async {
            let mut lease = self.leases.get(NAME).await?;
            if lease.spec.as_mut().and_then(|spec| spec.holder_identity.take()).as_ref()
                == Some(&self.identity)
            {
                self.leases.replace(NAME, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if !matches!(timeout(INTERVAL, release).await, Ok(Ok(()))) {
            tracing::warn!("cannot give up the lease; it will run out");
        }
    }

    /// Tries until it holds the lease, and returns the time at which the successful attempt began.
    async fn acquire(&mut self) -> Instant {
        loop {
            let began = Instant::now();
            match timeout(2 * INTERVAL, self.attempt()).await {
                Ok(Ok(true)) => return began,
                Ok(Ok(false)) => {}
                Ok(Err(error)) => tracing::warn!(%error, "cannot take or renew the lease"),
                Err(_) => tracing::warn!("the API server does not answer about the lease"),
            }
            sleep(INTERVAL).await;
        }
    }

    async fn attempt(&mut self) -> kube::Result<bool> {
        let stored = self.leases.get_opt(NAME).await?;
        let version = stored.as_ref().and_then(|lease| lease.metadata.resource_version.clone());
        let since =
            self.seen.take().filter(|seen| seen.0 == version).map_or_else(Instant::now, |seen| seen.1);
        self.seen = Some((version, since));

        let spec = stored.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let Some(spec) = claim(spec, &self.identity, since.elapsed(), Timestamp::now()) else {
            return Ok(false);
        };
        // The stored version is sent back, so of two that try at once, one is refused.
        let parameters = PostParams::default();
        let written = if let Some(lease) = stored {
            self.leases.replace(NAME, &parameters, &Lease { spec: Some(spec), ..lease }).await
        } else {
            let metadata = ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() };
            self.leases.create(&parameters, &Lease { metadata, spec: Some(spec) }).await
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            written => written.map(|_| true),
        }
    }
}

/// What to write, or `None` while the lease is another's.
fn claim(mut spec: LeaseSpec, identity: &str, unchanged_for: Duration, now: Timestamp) -> Option<LeaseSpec> {
    let holder = spec.holder_identity.as_deref().unwrap_or_default();
    if holder != identity {
        if !holder.is_empty() && unchanged_for < Duration::from_secs(DURATION_SECONDS.into()) {
            return None;
        }
        spec.acquire_time = Some(MicroTime(now));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
    }
    Some(LeaseSpec {
        holder_identity: Some(identity.into()),
        lease_duration_seconds: Some(DURATION_SECONDS.into()),
        renew_time: Some(MicroTime(now)),
        ..spec
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anothers_lease_is_taken_only_once_it_has_stood_still_whatever_its_clock_says() {
        let held = claim(LeaseSpec::default(), "a", Duration::ZERO, Timestamp::UNIX_EPOCH).unwrap();
        let attempt = |who, seconds| claim(held.clone(), who, Duration::from_secs(seconds), Timestamp::now());
        assert_eq!(attempt("b", 14), None);
        assert_eq!(attempt("b", 15).unwrap().lease_transitions, Some(1));
        assert_eq!(attempt("a", 0).unwrap().lease_transitions, Some(0));
    }
}
