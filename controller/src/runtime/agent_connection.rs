//! Keeping a connection to one node's agent, and the agent's inventory in the cluster's state.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, anyhow, bail, ensure};
use berth_core::{objects::Connection, state::update};
use berth_shared::{
    proto::{self, watch_response::Update},
    retry::Backoff,
    text,
};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tonic::Streaming;

use super::work_queue::Trigger;
use crate::{
    apply,
    clients::{
        agent::{AgentClient, to_error},
        connector::{AgentConnector, AgentTransport, ConnectError},
    },
    context::Context,
};

const MAX_BACKOFF: Duration = Duration::from_secs(5);
const FIRST_INVENTORY_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run(context: Arc<Context>, connector: Arc<dyn AgentConnector>, mut trigger: Trigger<String>) {
    let node = trigger.key.clone();
    let mut backoff = Backoff::up_to(MAX_BACKOFF);
    loop {
        let Some(address) = context.state.read().agents.address(&node) else {
            context.state.update(|state| update::agent_absent(state, &node));
            if trigger.try_finish() {
                return;
            }
            continue;
        };
        let started = Instant::now();
        let unreachable = |error: String| {
            format!("its agent at {address} cannot be reached ({error}): check the agent's pod and the network")
        };
        let why = match connector.connect(address).await {
            Err(ConnectError::NoCertificate(why)) => format!("its agent cannot be called: {why}"),
            Err(ConnectError::Unreachable(error)) => unreachable(error),
            Ok(transport) => {
                let Err(error) = stay_connected(&context, &mut trigger, address, transport).await;
                let error = text::chain(&*error);
                if context.agents.remove(&node) {
                    tracing::info!(node, error, "lost the agent");
                }
                unreachable(error)
            }
        };
        context.state.update(|state| update::agent_down(state, &node, why));
        if started.elapsed() > MAX_BACKOFF * 2 {
            backoff.reset();
        }
        trigger.wait_at_most(backoff.next_delay()).await;
    }
}

/// Follows the agent's inventory and keeps its configuration current, until the connection fails.
async fn stay_connected(
    context: &Context,
    trigger: &mut Trigger<String>,
    address: IpAddr,
    transport: AgentTransport,
) -> anyhow::Result<Infallible> {
    let node = trigger.key.clone();
    let (revision_sender, mut revision) = watch::channel(0);
    let client = Arc::new(AgentClient::new(node.clone(), transport, revision.clone()));
    let updates = client.watch().await?;

    let configure = async {
        // The configuration says which of the agent's devices other nodes name, so the inventory comes first.
        timeout(FIRST_INVENTORY_TIMEOUT, revision.changed()).await.context("it sends no inventory")??;
        let mut sent = None;
        apply::agent_config::apply(context, &client, &mut sent).await?;
        // The agent counts as connected only now that its inventory shows the configured pools.
        context.agents.insert(client.clone());
        context.state.update(|state| update::agent_connection(state, &node, Connection::Up));
        tracing::info!(node, %address, "connected to the agent");
        loop {
            ensure!(context.state.read().agents.address(&node) == Some(address), "its pod was replaced");
            apply::agent_config::apply(context, &client, &mut sent).await?;
            trigger.wait().await;
        }
    };
    tokio::select! {
        biased;
        result = follow_inventory(context, &node, updates, revision_sender) => result,
        result = configure => result,
    }
}

async fn follow_inventory(
    context: &Context,
    node: &str,
    mut updates: Streaming<proto::WatchResponse>,
    revision: watch::Sender<u64>,
) -> anyhow::Result<Infallible> {
    while let Some(message) = updates.message().await.map_err(|status| anyhow!(to_error(node, &status).message))? {
        match message.update {
            Some(Update::Snapshot(info)) => {
                let new_revision = info.revision;
                context.state.update(|state| update::inventory(state, node, info));
                revision.send_replace(new_revision);
            }
            Some(Update::Change(change)) => {
                let new_revision = change.revision;
                context.state.update(|state| update::inventory_change(state, node, change));
                revision.send_replace(new_revision);
            }
            None => {}
        }
    }
    bail!("it stopped")
}
