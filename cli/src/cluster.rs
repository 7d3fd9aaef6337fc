//! Requests to the API server, and through it to the agents.

use std::{io, time::Duration};

use anyhow::{Context, anyhow, bail};
use berth_controller::insight::{Decoded, Object, list_page};
use berth_shared::proto::{GetInfoRequest, Info, MAX_INVENTORY_BYTES, provisioner_client::ProvisionerClient};
use hyper_util::rt::TokioIo;
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{Node, Pod},
};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout},
};
use tonic::transport::Endpoint;

use crate::{options::Common, output::remark};

const INSPECT_PORT: u16 = 8930;
/// A dead node must not hold up the look at the others for long.
const AGENT_PATIENCE: Duration = Duration::from_secs(8);

const WITHDRAWAL_TAKES: Duration = Duration::from_secs(1);

/// Catches SIGINT, SIGTERM and SIGHUP from now on, and returns a future that ends with the first of them.
fn interruption() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

pub struct Cluster {
    pub client: Client,
    pub options: Common,
}

/// The object, or nothing if there is none. One that cannot be read is an error.
pub async fn get_opt<K: Object>(api: &Api<Decoded<K>>, name: &str) -> anyhow::Result<Option<K>> {
    Ok(api.get_opt(name).await?.map(Decoded::readable).transpose()?)
}

pub async fn get<K: Object>(api: &Api<Decoded<K>>, name: &str) -> anyhow::Result<K> {
    Ok(api.get(name).await?.readable()?)
}

impl Cluster {
    pub async fn connect(options: Common) -> anyhow::Result<Self> {
        let choice = KubeConfigOptions { context: options.context.clone(), ..Default::default() };
        let config = async {
            anyhow::Ok(match (&options.kubeconfig, &options.context) {
                (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await?,
                (None, Some(_)) => Config::from_kubeconfig(&choice).await?,
                (None, None) => Config::infer().await?,
            })
        };
        let mut config = config.await.context("cannot find the cluster: check --kubeconfig and --context")?;
        (config.connect_timeout, config.read_timeout) =
            (Some(options.timeout.min(AGENT_PATIENCE)), Some(options.timeout));
        Ok(Self { client: config.try_into()?, options })
    }

    /// The namespace of claims.
    pub fn namespace(&self) -> &str {
        self.options.namespace.as_deref().unwrap_or(self.client.default_namespace())
    }

    pub fn all<K: Object>(&self) -> Api<Decoded<K>> {
        Api::all(self.client.clone())
    }

    pub fn within<K: Object + Resource<Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<Decoded<K>> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// What `keep` returns for each object, also for those that cannot be read.
    pub async fn list_as<K: Object, T>(
        &self,
        params: ListParams,
        keep: impl Fn(Decoded<K>) -> T,
    ) -> anyhow::Result<Vec<T>> {
        let (mut items, mut params) = (Vec::new(), params.limit(500));
        loop {
            let page = match list_page(&self.all::<K>(), &params, |object| items.push(keep(object))).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {
                    bail!("the cluster has no {}: install Berth, or check --context", K::plural(&()))
                }
                page => page.with_context(|| format!("cannot list {}", K::plural(&())))?,
            };
            params.continue_token = page.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    /// The objects that can be read. Each of the others gets a warning.
    pub async fn list<K: Object>(&self, params: ListParams) -> anyhow::Result<Vec<K>> {
        let objects = self.list_as(params, Decoded::readable).await?.into_iter();
        Ok(objects.filter_map(|object| object.inspect_err(|why| remark(format!("warning: {why}"))).ok()).collect())
    }

    /// For a step that must not leave any out: one that cannot be read and passes the test is an error.
    pub async fn list_whole<K: Object>(&self, matters: impl Fn(&K) -> bool) -> anyhow::Result<Vec<K>> {
        let objects = self.list_as::<K, _>(ListParams::default(), |object| object).await?.into_iter();
        let needed = objects.filter(|decoded| decoded.unreadable.is_none() || matters(&decoded.object));
        Ok(needed.map(Decoded::readable).collect::<Result<_, _>>()?)
    }

    pub async fn patch<K: Object>(&self, name: &str, change: Value) -> anyhow::Result<()> {
        let patched = self.all::<K>().patch(name, &PatchParams::default(), &Patch::Merge(change)).await;
        patched.map(drop).with_context(|| format!("cannot change {} {name}", K::kind(&())))
    }

    /// Only if it is still as it was seen.
    pub async fn delete<K: Object>(&self, seen: &K) -> anyhow::Result<()> {
        let same = Preconditions { uid: seen.uid(), resource_version: seen.resource_version() };
        let deleted = self.all::<K>().delete(&seen.name_any(), &DeleteParams::default().preconditions(same)).await;
        deleted.map(drop).with_context(|| format!("cannot delete {} {}", K::kind(&()), seen.name_any()))
    }

    pub async fn annotate_node(&self, node: &str, key: &str, value: Option<&str>) -> anyhow::Result<()> {
        self.patch::<Node>(node, json!({"metadata": {"annotations": {key: value}}})).await
    }

    /// Changes an annotation that is a list, without losing another's change to it.
    pub async fn edit_node_list(&self, node: &str, key: &str, edit: impl Fn(&mut Vec<String>)) -> anyhow::Result<()> {
        self.until(&format!("Node {node} stands still"), async || {
            let seen = self.all::<Node>().get(node).await?;
            let words = seen.annotations().get(key).into_iter().flat_map(|list| list.split([',', '\n'])).map(str::trim);
            let mut words: Vec<_> = words.filter(|word| !word.is_empty()).map(String::from).collect();
            edit(&mut words);
            words.sort();
            words.dedup();
            let list = (!words.is_empty()).then(|| words.join(","));
            let change = json!({"metadata": {"resourceVersion": seen.resource_version(), "annotations": {key: list}}});
            match self.all::<Node>().patch(node, &PatchParams::default(), &Patch::Merge(change)).await {
                Err(kube::Error::Api(status)) if status.code == 409 => Ok(None),
                patched => Ok(Some(patched.map(drop)?)),
            }
        })
        .await
    }

    /// Looks until it finds something. What was asked for stands if it does not.
    pub async fn until<T>(
        &self,
        what: &str,
        look: impl AsyncFnMut() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        self.look_for(look).await?.with_context(|| {
            format!(
                "gave up waiting until {what}. What was asked for stands: kubectl berth status says what holds it up"
            )
        })
    }

    /// Looks until it finds something, or the time is up.
    pub async fn look_for<T>(
        &self,
        mut look: impl AsyncFnMut() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<Option<T>> {
        let (deadline, mut pause) = (Instant::now() + self.options.timeout, Duration::from_millis(50));
        loop {
            if let Some(found) = look().await? {
                return Ok(Some(found));
            }
            if Instant::now() > deadline {
                return Ok(None);
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    /// Makes a destructive request and waits until it has begun. However the wait ends, also on Ctrl-C, the request is
    /// withdrawn, so that it cannot take effect at some later time. Returns whether it had begun.
    pub async fn request_once(
        &self,
        request: impl Future<Output = anyhow::Result<()>>,
        mut has_begun: impl AsyncFnMut() -> anyhow::Result<Option<()>>,
        withdraw: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<bool> {
        let mut interrupted = Box::pin(interruption()?);
        let begun = match request.await {
            Ok(()) => tokio::select! {
                begun = self.look_for(&mut has_begun) => begun,
                () = &mut interrupted => Ok(None),
            },
            // It may have been written all the same.
            Err(error) => Err(error),
        };
        let withdrawn = withdraw.await;
        let interrupted_again = interruption()?;
        tokio::spawn(async move {
            interrupted_again.await;
            std::process::exit(130);
        });
        let begun = begun?.is_some();
        withdrawn.context("cannot withdraw the request, so it stands: kubectl berth status shows how to remove it")?;
        if begun {
            return Ok(true);
        }
        // It can still begin until the controller has seen the withdrawal.
        sleep(WITHDRAWAL_TAKES).await;
        Ok(has_begun().await?.is_some())
    }

    /// Asks an agent's read-only service, through a forwarded port.
    pub async fn inventory(&self, agent: &Pod) -> anyhow::Result<Info> {
        let ask = async {
            let pods = Api::<Pod>::namespaced(self.client.clone(), &agent.namespace().unwrap_or_default());
            let mut forward = pods.portforward(&agent.name_any(), &[INSPECT_PORT]).await?;
            let mut stream = forward.take_stream(INSPECT_PORT);
            let dial = tower::service_fn(move |_| {
                std::future::ready(stream.take().map(TokioIo::new).ok_or(io::Error::other("it hung up")))
            });
            let channel = Endpoint::from_static("http://agent").connect_with_connector(dial).await?;
            let mut client = ProvisionerClient::new(channel).max_decoding_message_size(MAX_INVENTORY_BYTES);
            let answer = client.get_info(GetInfoRequest::default()).await;
            forward.abort();
            Ok(answer.map_err(|status| anyhow!("{}", status.message()))?.into_inner())
        };
        timeout(self.options.timeout.min(AGENT_PATIENCE), ask).await.context("no answer")?
    }
}
