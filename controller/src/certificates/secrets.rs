//! Keeping the CA and the agents' certificate in Secrets. The controller's own key never leaves its memory.
//!
//! A CA that is replaced stays beside the new one for as long as a certificate from it can be valid. The controller
//! speaks to each agent under whichever one that agent has, so a rotation needs no order among the nodes.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use berth_shared::{
    crash,
    retry::Backoff,
    tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE},
};
use futures::StreamExt;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    ResourceExt,
    api::{ObjectMeta, PostParams},
    runtime::{WatchStreamExt, watcher::watch_object},
};
use rustls::ClientConfig;
use time::OffsetDateTime;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::authority::{Authority, CA_LIFE, LEAF_LIFE, Role};
use crate::{api::names, kubernetes::Kubernetes};

const CA_SECRET: &str = "berth-ca";
/// The stem of the names of the present CA's files.
const CA: &str = "ca";
const AGENT_SECRET: &str = "berth-agent-tls";
/// Before the time that a CA was replaced, in the names of its files.
const RETIRED: &str = "retired-";
const MAX_RETIRED: usize = 8;
/// On both Secrets: when it was issued, in seconds since 1970.
const ISSUED_AT: &str = "storage.berth.dev/issued-at";
const CHECK_EVERY: Duration = Duration::from_secs(300);

/// The controller's side of a connection under each CA, the newest first.
pub type Identities = Arc<[Arc<ClientConfig>]>;

pub struct Secrets<'a> {
    pub kubernetes: &'a Kubernetes,
    pub namespace: &'a str,
}

fn secret(name: &str, now: OffsetDateTime, files: impl IntoIterator<Item = (impl Into<String>, String)>) -> Secret {
    let metadata = ObjectMeta {
        name: Some(name.into()),
        labels: Some([(names::PART_OF.0.into(), names::PART_OF.1.into())].into()),
        annotations: Some([(ISSUED_AT.into(), now.unix_timestamp().to_string())].into()),
        ..Default::default()
    };
    let data = files.into_iter().map(|(file, pem)| (file.into(), ByteString(pem.into())));
    Secret { metadata, data: Some(data.collect()), ..Default::default() }
}

fn file(secret: &Secret, name: &str) -> Option<String> {
    String::from_utf8(secret.data.as_ref()?.get(name)?.0.clone()).ok()
}

fn time(seconds: &str) -> Option<OffsetDateTime> {
    OffsetDateTime::from_unix_timestamp(seconds.parse().ok()?).ok()
}

fn is_young(secret: &Secret, life: time::Duration, now: OffsetDateTime) -> bool {
    secret.annotations().get(ISSUED_AT).and_then(|at| time(at)).is_some_and(|issued| now - issued < life / 2)
}

fn authority(secret: &Secret, stem: &str) -> Option<Authority> {
    Some(Authority { certificate: file(secret, &format!("{stem}.crt"))?, key: file(secret, &format!("{stem}.key"))? })
}

/// The CAs that were replaced and that an agent may still have, with their files' stems, the newest first.
fn retired(secret: &Secret, now: OffsetDateTime) -> impl Iterator<Item = (String, Authority)> {
    let stems = secret.data.iter().flat_map(|data| data.keys().rev()).filter_map(|name| name.strip_suffix(".key"));
    let is_recent = move |stem: &&str| stem.strip_prefix(RETIRED).and_then(time).is_some_and(|at| now - at < LEAF_LIFE);
    stems.filter(is_recent).filter_map(|stem| Some((stem.into(), authority(secret, stem)?))).take(MAX_RETIRED)
}

/// The Secret of a new CA, if there is none, it is due, or an admin asks for one.
fn next_ca(old: Option<&Secret>, now: OffsetDateTime) -> anyhow::Result<Option<Secret>> {
    if old.is_some_and(|old| is_young(old, CA_LIFE, now) && !old.annotations().contains_key(names::ROTATE)) {
        return Ok(None);
    }
    let last = old.and_then(|old| Some((format!("{RETIRED}{}", now.unix_timestamp()), authority(old, CA)?)));
    let kept = last.into_iter().chain(old.into_iter().flat_map(|old| retired(old, now)));
    let files = kept
        .chain([(CA.into(), Authority::generate(now)?)])
        .flat_map(|(stem, ca)| [(format!("{stem}.crt"), ca.certificate), (format!("{stem}.key"), ca.key)]);
    Ok(Some(secret(CA_SECRET, now, files)))
}

/// Whether the agents' Secret is whole, from this CA, and in the first half of its life.
fn is_current(secret: &Secret, authority: &Authority, now: OffsetDateTime) -> bool {
    file(secret, CA_FILE).as_ref() == Some(&authority.certificate)
        && file(secret, CERTIFICATE_FILE).and(file(secret, KEY_FILE)).is_some()
        && is_young(secret, LEAF_LIFE, now)
}

impl Secrets<'_> {
    /// Makes what is missing or due, trying until it can.
    pub async fn settle(&self) -> Identities {
        let mut backoff = Backoff::up_to(Duration::from_secs(30));
        loop {
            match self.try_settle(OffsetDateTime::now_utc()).await {
                Ok(identities) => return identities,
                Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot set up the certificates"),
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// Renews until dropped.
    pub async fn renew(&self, identities: watch::Sender<Identities>) {
        let changes = watch_object(self.kubernetes.within::<Secret>(self.namespace), CA_SECRET).default_backoff();
        let mut changes = pin!(changes.filter_map(async |change| change.ok()));
        loop {
            timeout(CHECK_EVERY, changes.next()).await.ok();
            identities.send_replace(self.settle().await);
        }
    }

    async fn try_settle(&self, now: OffsetDateTime) -> anyhow::Result<Identities> {
        let api = self.kubernetes.within::<Secret>(self.namespace);
        let old = self.kubernetes.send(api.get_opt(CA_SECRET)).await?;
        let ca = match next_ca(old.as_ref(), now)? {
            Some(new) => self.put(old, new).await.inspect(|_| crash::point("save the CA"))?,
            None => old.unwrap_or_default(),
        };
        let damaged = || format!("the Secret {CA_SECRET} is damaged: delete it to get a new CA");
        let current = authority(&ca, CA).with_context(damaged)?;
        let identity = |ca: &Authority| anyhow::Ok(ca.issue(Role::Controller, now)?.client()?);
        let earlier = retired(&ca, now).filter_map(|(_, ca)| identity(&ca).ok());
        let identities = [identity(&current).with_context(damaged)?].into_iter().chain(earlier).collect();

        let old = self.kubernetes.send(api.get_opt(AGENT_SECRET)).await?;
        if !old.as_ref().is_some_and(|old| is_current(old, &current, now)) {
            let agent = current.issue(Role::Agent, now)?;
            let files = [(CA_FILE, agent.ca), (CERTIFICATE_FILE, agent.certificate), (KEY_FILE, agent.key)];
            self.put(old, secret(AGENT_SECRET, now, files)).await?;
            crash::point("save the agents' certificate");
        }
        Ok(identities)
    }

    async fn put(&self, old: Option<Secret>, mut new: Secret) -> anyhow::Result<Secret> {
        let (api, params, name) = (self.kubernetes.within(self.namespace), PostParams::default(), new.name_any());
        new.metadata.resource_version = old.as_ref().and_then(ResourceExt::resource_version);
        let saved = match old {
            Some(_) => self.kubernetes.send(api.replace(&name, &params, &new)).await?,
            None => self.kubernetes.send(api.create(&params, &new)).await?,
        };
        tracing::info!(secret = name, "issued a certificate");
        Ok(saved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agents_certificate_is_replaced_at_half_its_life_or_with_its_ca() {
        let now = OffsetDateTime::UNIX_EPOCH + time::Duration::days(20_000);
        let [authority, other] = [(); 2].map(|()| Authority::generate(now).unwrap());
        let files = [(CA_FILE, authority.certificate.clone()), (CERTIFICATE_FILE, "c".into()), (KEY_FILE, "k".into())];
        let issued = secret(AGENT_SECRET, now, files);
        assert!(is_current(&issued, &authority, now + time::Duration::days(180)));
        assert!(!is_current(&issued, &authority, now + time::Duration::days(185)));
        assert!(!is_current(&issued, &other, now));
    }

    #[test]
    fn the_ca_is_replaced_at_half_its_life_and_kept_while_its_certificates_can_be_valid() {
        let day = |n: i64| OffsetDateTime::UNIX_EPOCH + time::Duration::days(20_000 + n);
        let first = next_ca(None, day(0)).unwrap().unwrap();
        assert!(next_ca(Some(&first), day(1800)).unwrap().is_none());
        let second = next_ca(Some(&first), day(1830)).unwrap().unwrap();
        assert_ne!(file(&second, CA_FILE), file(&first, CA_FILE));
        let kept = |n| retired(&second, day(n)).map(|(_, ca)| ca.certificate).next();
        assert_eq!([kept(1830 + 364), kept(1830 + 366)], [file(&first, CA_FILE), None]);
    }
}
