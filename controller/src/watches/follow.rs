//! Following one kind of object, and knowing whether that still works.
//!
//! The API server ends each watch after a set time, which is its sign of life. After any failure the kind is listed
//! anew, since a cluster that was restored from a backup has gone back to versions that a watch would skip.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    hash::Hash,
    pin::pin,
    time::Duration,
};

use anyhow::{Context as _, bail};
use berth_shared::{retry::Backoff, text};
use futures::{FutureExt, TryStreamExt, future::BoxFuture};
use kube::{
    Api, Resource,
    api::{ListParams, ObjectMeta, WatchEvent, WatchParams},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    context::Context,
    decode::{Decoded, Object, display_name, list_page},
    world::World,
};

/// Stands for all watches until each has spoken for itself.
pub const START: &str = "the cluster";
const PAGE: u32 = 250;

pub type Selection = ListParams;
pub type Watch<'a> = Box<dyn FnOnce(&'a Freshness) -> BoxFuture<'a, ()> + Send + 'a>;

/// The watches that are not live, with the reason for each.
pub struct Freshness(watch::Sender<BTreeMap<String, String>>);

impl Freshness {
    pub fn new() -> (Self, watch::Receiver<BTreeMap<String, String>>) {
        let (sender, receiver) = watch::channel([(START.into(), "it has not begun".into())].into());
        (Self(sender), receiver)
    }

    pub fn set(&self, watch: &str, problem: Option<String>) {
        self.0.send_modify(|stale| match problem {
            Some(problem) => _ = stale.insert(watch.into(), problem),
            None => _ = stale.remove(watch),
        });
    }
}

/// How one kind of object is kept in the world.
pub struct Kind<K, Key, T> {
    pub key: fn(&ObjectMeta) -> Option<Key>,
    pub trim: Trim<K, T>,
    pub set: fn(&mut World, Key, Option<T>),
    pub keys: fn(&World) -> Vec<Key>,
}

/// What is kept of an object, if anything.
pub enum Trim<K, T> {
    /// Of one that cannot be read, the world keeps what it had.
    Readable(fn(K) -> Option<T>),
    Any(fn(Decoded<K>) -> Option<T>),
}

impl<K, Key, T> Kind<K, Key, T>
where
    K: Object + Send + 'static,
    Key: Hash + Eq + Clone + Send + 'static,
    T: 'static,
{
    pub fn watch(self, context: &Context, api: Api<Decoded<K>>, selection: Selection) -> Watch<'_> {
        Box::new(move |freshness| {
            let name = format!("{} {}", K::plural(&()), selection.label_selector.as_deref().unwrap_or_default());
            let name = name.trim().to_owned();
            freshness.set(&name, Some("it has not been listed yet".into()));
            let watch = async move {
                let mut backoff = Backoff::up_to(Duration::from_secs(5));
                loop {
                    let Err(error) = async {
                        let version = self.list(context, &api, &selection).await?;
                        freshness.set(&name, None);
                        self.follow(context, &api, &selection, version, &mut backoff).await
                    }
                    .await;
                    let error = text::chain(&*error);
                    tracing::warn!(watch = name, error, "the watch failed");
                    freshness.set(&name, Some(error));
                    sleep(backoff.next_delay()).await;
                }
            };
            watch.boxed()
        })
    }

    fn put(&self, context: &Context, decoded: Decoded<K>, present: bool) -> Option<Key> {
        let key = (self.key)(decoded.meta())?;
        let (name, unreadable) = (display_name(decoded.meta()), decoded.unreadable.clone().filter(|_| present));
        let trimmed = match self.trim {
            _ if !present => Some(None),
            Trim::Any(trim) => Some(trim(decoded)),
            Trim::Readable(trim) => decoded.readable().ok().map(trim),
        };
        context.cache.update(|world| {
            if world.set_unreadable::<K>(name, unreadable.clone()) {
                unreadable.iter().for_each(|unreadable| tracing::warn!("{unreadable}"));
            }
            trimmed.into_iter().for_each(|trimmed| (self.set)(world, key.clone(), trimmed));
        });
        Some(key)
    }

    /// Returns the version that the world then has.
    async fn list(&self, context: &Context, api: &Api<Decoded<K>>, selection: &Selection) -> anyhow::Result<String> {
        let mut unseen: HashSet<_> = (self.keys)(&context.cache.read()).into_iter().collect();
        // Of two watches of one kind, the one with no label selector sees all that the other does.
        let mut unseen_unreadable = match selection.label_selector.is_some() && K::plural(&()) == "pods" {
            true => HashSet::new(),
            false => context.cache.read().unreadable_names::<K>(),
        };
        let mut params = selection.clone().limit(PAGE);
        loop {
            let page = list_page(api, &params, |object| {
                unseen_unreadable.remove(&display_name(object.meta()));
                self.put(context, object, true).map(|key| unseen.remove(&key));
            });
            let page = timeout(context.options.api_timeout * 4, page).await.context("no answer")??;
            params.continue_token = page.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                context.cache.update(|world| {
                    unseen_unreadable.into_iter().for_each(|name| _ = world.set_unreadable::<K>(name, None));
                    unseen.into_iter().for_each(|key| (self.set)(world, key, None));
                });
                return page.resource_version.context("the list has no version");
            }
        }
    }

    async fn follow(
        &self,
        context: &Context,
        api: &Api<Decoded<K>>,
        selection: &Selection,
        mut version: String,
        backoff: &mut Backoff,
    ) -> anyhow::Result<Infallible> {
        let patience = context.options.api_timeout;
        let seconds = u32::try_from(patience.as_secs() * 3).unwrap_or(u32::MAX).clamp(3, 290);
        let ListParams { label_selector, field_selector, .. } = selection.clone();
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default().timeout(seconds) };
        loop {
            let started = Instant::now();
            let round = async {
                let mut events = pin!(api.watch(&params, &version).await?);
                while let Some(event) = events.try_next().await? {
                    let (object, present) = match event {
                        WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
                        WatchEvent::Deleted(object) => (object, false),
                        WatchEvent::Bookmark(mark) => {
                            version = mark.metadata.resource_version;
                            continue;
                        }
                        WatchEvent::Error(status) => {
                            bail!("the API server answered {}: {}", status.code, status.message)
                        }
                    };
                    version = object.meta().resource_version.clone().context("an object has no version")?;
                    self.put(context, object, present);
                }
                Ok(())
            };
            let limit = Duration::from_secs(seconds.into()) + patience;
            timeout(limit, round).await.context("it has gone silent")??;
            backoff.reset();
            sleep_until(started + Duration::from_secs(1)).await;
        }
    }
}
