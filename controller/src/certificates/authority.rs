//! Berth's own CA.

use berth_shared::tls::{AGENT_NAME, CONTROLLER_NAME, Credentials};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

pub(super) const CA_LIFE: Duration = Duration::days(3650);
pub(super) const LEAF_LIFE: Duration = Duration::days(365);
/// A node whose clock is behind by less still accepts a new certificate.
const CLOCK_SKEW: Duration = Duration::days(1);

/// What a certificate is good for. Neither is good for the other's side of a connection.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Agent,
    Controller,
}

/// A CA's certificate and key, as PEM.
pub struct Authority {
    pub certificate: String,
    pub key: String,
}

fn params(name: &str, now: OffsetDateTime, life: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (now - CLOCK_SKEW, now + life);
    params
}

fn ca_params(now: OffsetDateTime) -> CertificateParams {
    let mut params = params("Berth CA", now, CA_LIFE);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    pub fn generate(now: OffsetDateTime) -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        Ok(Self { certificate: ca_params(now).self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    pub fn issue(&self, role: Role, now: OffsetDateTime) -> Result<Credentials, rcgen::Error> {
        let (name, purpose) = match role {
            Role::Agent => (AGENT_NAME, ExtendedKeyUsagePurpose::ServerAuth),
            Role::Controller => (CONTROLLER_NAME, ExtendedKeyUsagePurpose::ClientAuth),
        };
        let mut params = params(name, now, LEAF_LIFE);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(name.try_into()?)];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![purpose];
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &Issuer::new(ca_params(now), KeyPair::from_pem(&self.key)?))?;
        Ok(Credentials { ca: self.certificate.clone(), certificate: certificate.pem(), key: key.serialize_pem() })
    }
}
