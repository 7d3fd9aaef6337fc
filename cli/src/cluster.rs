//! Requests to the API server, and through it to the agents.

use std::{fmt::Debug, io, time::Duration};

use anyhow::{Context, anyhow, bail};
use berth_shared::proto::{GetInfoRequest, Info, MAX_INVENTORY_BYTES, provisioner_client::ProvisionerClient};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Endpoint;

use crate::options::Common;

const INSPECT_PORT: u16 = 8930;
/// A dead node must not hold up the look at the others for long.
const AGENT_PATIENCE: Duration = Duration::from_secs(8);

pub struct Cluster {
    pub client: Client,
    pub options: Common,
}

pub trait Object: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug {}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug> Object for K {}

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

    pub fn all<K: Object>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub async fn list<K: Object>(&self, mut params: ListParams) -> anyhow::Result<Vec<K>> {
        let mut items = Vec::new();
        loop {
            let page = match self.all::<K>().list(&params.clone().limit(500)).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {
                    bail!("the cluster has no {}: install Berth, or check --context", K::plural(&()))
                }
                page => page.with_context(|| format!("cannot list {}", K::plural(&())))?,
            };
            items.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    pub async fn patch<K: Object>(&self, name: &str, change: Value) -> anyhow::Result<K> {
        let patched = self.all::<K>().patch(name, &PatchParams::default(), &Patch::Merge(change)).await;
        patched.with_context(|| format!("cannot change {} {name}", K::kind(&())))
    }

    /// Only if it is still as it was seen.
    pub async fn delete<K: Object>(&self, seen: &K) -> anyhow::Result<()> {
        let same = Preconditions { uid: seen.uid(), resource_version: seen.resource_version() };
        let deleted = self.all::<K>().delete(&seen.name_any(), &DeleteParams::default().preconditions(same)).await;
        deleted.map(drop).with_context(|| format!("cannot delete {} {}", K::kind(&()), seen.name_any()))
    }

    pub async fn annotate_node(&self, node: &str, key: &str, value: Option<&str>) -> anyhow::Result<()> {
        self.patch::<Node>(node, json!({"metadata": {"annotations": {key: value}}})).await.map(drop)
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

    /// Looks until it finds something.
    pub async fn until<T>(
        &self,
        what: &str,
        mut look: impl AsyncFnMut() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        let (deadline, mut pause) = (Instant::now() + self.options.timeout, Duration::from_millis(50));
        loop {
            if let Some(found) = look().await? {
                return Ok(found);
            }
            if Instant::now() > deadline {
                bail!(
                    "gave up waiting until {what}. What was asked for stands: kubectl berth status says what holds it up"
                );
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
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
