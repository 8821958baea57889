//! The webhook's self-signed certificates. Each is trusted for a while before it is served, and until it expires, so
//! that a rotation fails no call.

use std::time::{Duration, SystemTime};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, KeyPair};
use serde::{Deserialize, Serialize};

use super::NAME;

const SECRET_KEY: &str = "certificates.json";
/// For an API server whose clock is behind.
const BACKDATING: Duration = Duration::from_hours(1);

/// Oldest first.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Certificates(Vec<Certificate>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Certificate {
    pub(super) pem: String,
    pub(super) key_pem: String,
    made_at: SystemTime,
    lifetime: Duration,
}

impl Certificates {
    /// If the Secret cannot be parsed, this returns no certificates, so a new one is made.
    pub(super) fn in_secret(secret: &Secret) -> Self {
        let text = secret.data.as_ref().and_then(|data| data.get(SECRET_KEY));
        text.and_then(|text| serde_json::from_slice(&text.0).ok()).unwrap_or_default()
    }

    pub(super) fn as_secret(&self) -> serde_json::Value {
        serde_json::json!({ "data": { SECRET_KEY: ByteString(serde_json::json!(self).to_string().into()) } })
    }

    pub(super) fn bundle(&self) -> ByteString {
        ByteString(self.0.iter().flat_map(|certificate| certificate.pem.bytes()).collect())
    }

    pub(super) fn to_serve(&self, now: SystemTime) -> Option<&Certificate> {
        // Switch halfway between the creation of the next certificate and the expiry of this one. That gives the API
        // server time to trust the next one, even if it was created late.
        let is_superseded = |[this, next]: &[Certificate; 2]| {
            2 * next.age(now) >= this.lifetime.saturating_sub(this.age(next.made_at)).min(next.lifetime / 2)
        };
        self.0.get(self.0.array_windows().take_while(|pair| is_superseded(pair)).count())
    }

    /// How often to check for a renewal. The newest certificate may have a shorter lifetime than is now configured.
    pub(super) fn check_interval(&self, lifetime: Duration) -> Duration {
        self.0.last().map_or(lifetime, |newest| newest.lifetime.min(lifetime)) / 20
    }

    /// Drops the certificates that have expired, and adds a new one if it is due.
    pub(super) fn renewed(
        &self,
        namespace: &str,
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<Self, rcgen::Error> {
        let mut valid: Vec<_> = self.0.iter().filter(|old| old.age(now) < old.lifetime).cloned().collect();
        if valid.last().is_none_or(|newest| newest.age(now) >= newest.lifetime.min(lifetime) / 2) {
            valid.push(Certificate::new(namespace, lifetime, now)?);
        }
        Ok(Self(valid))
    }
}

impl Certificate {
    fn new(namespace: &str, lifetime: Duration, now: SystemTime) -> Result<Self, rcgen::Error> {
        let (key, mut parameters) =
            (KeyPair::generate()?, CertificateParams::new([format!("{NAME}.{namespace}.svc")])?);
        (parameters.not_before, parameters.not_after) = ((now - BACKDATING).into(), (now + lifetime).into());
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        Ok(Self {
            pem: parameters.self_signed(&key)?.pem(),
            key_pem: key.serialize_pem(),
            made_at: now,
            lifetime,
        })
    }

    fn age(&self, now: SystemTime) -> Duration {
        now.duration_since(self.made_at).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Renews on each of these days, and checks what is served on each.
    fn served(days: impl Iterator<Item = u64>) -> Vec<u64> {
        let day = |number: u64| SystemTime::UNIX_EPOCH + Duration::from_hours(24 * (20_000 + number));
        let (mut certificates, mut made_on) = (Certificates::default(), vec![]);
        for number in days {
            let (now, trusted_before) = (day(number), certificates.clone());
            certificates = certificates.renewed("aliquot", Duration::from_hours(24 * 80), now).unwrap();
            let serving = certificates.to_serve(now).unwrap();
            assert!(serving.age(now) < serving.lifetime && certificates.0.len() <= 2);
            assert!(trusted_before.0.contains(serving) || certificates.0.len() == 1, "on day {number}");
            made_on.push(serving.made_at.duration_since(day(0)).unwrap().as_secs() / 86_400);
        }
        made_on.dedup();
        made_on
    }

    #[test]
    fn a_certificate_is_trusted_before_it_is_served_and_none_is_served_expired() {
        assert_eq!(served(0..150), [0, 40, 80, 120]);
        assert_eq!(served([0].into_iter().chain(75..100)), [0, 75], "after a long absence");
        assert_eq!(served([0, 500].into_iter()), [0, 500]);
    }
}
