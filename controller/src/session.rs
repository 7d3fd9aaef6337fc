//! Keeping a connection to one node's agent: its declaration current, and its inventory in the world.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, anyhow, bail, ensure};
use berth_shared::{
    proto::{self, watch_response::Update},
    retry::Backoff,
    text, tls,
};
use tokio::{sync::watch, time::timeout};
use tonic::{Streaming, transport::Channel};

use crate::{
    agents::{Link, describe},
    certificates::secrets::Identities,
    context::Context,
    model::Connection,
    workers::Bell,
};

const MAX_BACKOFF: Duration = Duration::from_secs(5);
const FIRST_SNAPSHOT: Duration = Duration::from_secs(30);

pub async fn run(context: Arc<Context>, tls: watch::Receiver<Result<Identities, String>>, mut bell: Bell<String>) {
    let (node, mut backoff) = (bell.key.clone(), Backoff::up_to(MAX_BACKOFF));
    loop {
        let Some(address) = context.cache.read().agent_address(&node) else {
            context.cache.update(|world| world.set_agent_absent(&node));
            if bell.finish() {
                return;
            }
            continue;
        };
        let (started, config) = (Instant::now(), tls.borrow().clone());
        let config = match config {
            Ok(config) => config,
            Err(why) => {
                context.cache.update(|world| world.set_agent_down(&node, format!("its agent cannot be called: {why}")));
                bell.wait_at_most(backoff.next_delay()).await;
                continue;
            }
        };
        let Err(error) = session(&context, &mut bell, address, config).await;
        let error = text::chain(&*error);
        if context.links.remove(&node) {
            tracing::info!(node, error, "lost the agent");
        }
        let why = format!("its agent at {address} cannot be reached ({error}): check the agent's pod and the network");
        context.cache.update(|world| world.set_agent_down(&node, why));
        if started.elapsed() > MAX_BACKOFF * 2 {
            backoff.reset();
        }
        bell.wait_at_most(backoff.next_delay()).await;
    }
}

/// An agent trusts the CA that its kubelet last brought it, which may be a retired one.
async fn connect(address: SocketAddr, identities: &Identities) -> anyhow::Result<Channel> {
    let mut first_failure = None;
    for identity in identities.iter() {
        match tls::connect(address, identity.clone()).await {
            Ok(channel) => return Ok(channel),
            Err(error) => _ = first_failure.get_or_insert(error),
        }
    }
    Err(first_failure.map_or_else(|| anyhow!("there is no CA"), Into::into))
}

async fn session(
    context: &Context,
    bell: &mut Bell<String>,
    address: IpAddr,
    identities: Identities,
) -> anyhow::Result<Infallible> {
    let node = bell.key.clone();
    let channel = connect(SocketAddr::new(address, context.options.agent_port), &identities).await?;
    let (seen, revision) = watch::channel(0);
    let link = Arc::new(Link::new(node.clone(), channel, revision));

    let (updates, mut first_snapshot) = (link.watch().await?, seen.subscribe());

    let declare = async {
        // The declaration says which of the agent's devices other nodes name, so the inventory comes first. The agent
        // counts as connected only once that shows the declared pools.
        timeout(FIRST_SNAPSHOT, first_snapshot.changed()).await.context("it sends no inventory")??;
        let mut declared = context.cache.read().declaration(&node);
        link.configure(declared.clone()).await?;
        context.links.insert(link.clone());
        context.cache.update(|world| world.set_connection(&node, Connection::Up));
        tracing::info!(node, %address, "connected to the agent");
        loop {
            ensure!(context.cache.read().agent_address(&node) == Some(address), "its pod was replaced");
            let declaration = context.cache.read().declaration(&node);
            if declaration != declared {
                link.configure(declaration.clone()).await?;
                declared = declaration;
            }
            bell.wait().await;
        }
    };
    tokio::select! {
        result = declare => result,
        result = follow(context, &node, updates, seen) => result,
    }
}

async fn follow(
    context: &Context,
    node: &str,
    mut updates: Streaming<proto::WatchResponse>,
    seen: watch::Sender<u64>,
) -> anyhow::Result<Infallible> {
    while let Some(message) = updates.message().await.map_err(|status| anyhow!(describe(&status)))? {
        match message.update {
            Some(Update::Snapshot(info)) => {
                let revision = info.revision;
                context.cache.update(|world| world.replace_inventory(node, info));
                seen.send_replace(revision);
            }
            Some(Update::Change(change)) => {
                let revision = change.revision;
                context.cache.update(|world| world.change_inventory(node, change));
                seen.send_replace(revision);
            }
            None => {}
        }
    }
    bail!("it stopped")
}
