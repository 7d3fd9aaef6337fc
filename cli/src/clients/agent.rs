//! Reading an agent's inventory from its read-only gRPC port, through the API server's port forwarding.

use std::{io, time::Duration};

use anyhow::{Context, anyhow};
use berth_shared::proto::{GetInfoRequest, Info, MAX_INVENTORY_BYTES, Pool, provisioner_client::ProvisionerClient};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use tokio::time::timeout;
use tonic::transport::Endpoint;

use super::kubernetes::Cluster;

const INSPECT_PORT: u16 = 8930;
/// This is short, so that a dead node does not delay the report about the others.
const AGENT_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn get_inventory(cluster: &Cluster, agent: &Pod) -> anyhow::Result<Info> {
    timeout(cluster.options.timeout.min(AGENT_TIMEOUT), get_info(cluster, agent)).await.context("no answer")?
}

async fn get_info(cluster: &Cluster, agent: &Pod) -> anyhow::Result<Info> {
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), &agent.namespace().unwrap_or_default());
    let mut forwarder = pods.portforward(&agent.name_any(), &[INSPECT_PORT]).await?;
    // There is only one stream, so the channel cannot reconnect.
    let mut stream = forwarder.take_stream(INSPECT_PORT);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or(io::Error::other("it hung up")))
    });
    let channel = Endpoint::from_static("http://agent").connect_with_connector(connector).await?;
    let mut client = ProvisionerClient::new(channel).max_decoding_message_size(MAX_INVENTORY_BYTES);
    let response = client.get_info(GetInfoRequest::default()).await;
    forwarder.abort();
    Ok(response.map_err(|status| anyhow!("{}", status.message()))?.into_inner())
}

/// A block device counts as a pool of one volume.
pub fn pools_and_devices(inventory: &Info) -> impl Iterator<Item = &Pool> {
    inventory.pools.iter().chain(&inventory.devices)
}
