//! Starting, leading and stopping.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, bail};
use berth_shared::{process, web};
use prometheus_client::registry::Registry;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    Options, cache::Cache, capacity, certificates::secrets::Secrets, context::Context, election::Election,
    events::Events, kubernetes::Kubernetes, ledger, life, metrics::Metrics, model::Connection, session, storage,
    watches,
};

/// How long a clean stop waits for Events that are still queued.
const EVENT_GRACE: Duration = Duration::from_secs(2);

const GREETING: Duration = Duration::from_secs(1);

/// Runs the controller until it is told to stop, or loses its Lease.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let stop = process::stop_signal()?;
    berth_shared::tls::install_provider();
    let kubernetes = Kubernetes::connect(options.api_timeout).await.context("cannot find the cluster's credentials")?;
    let http = web::listen(None, options.http_port).await.context("cannot listen on --http-port")?;
    let (mut registry, cache) = (Registry::with_prefix("berth_controller"), Arc::new(Cache::default()));
    let metrics = Metrics::register(&mut registry, cache.clone());
    let election = Election::new(&kubernetes, &options.namespace, &options.identity);
    let (events, writer) = Events::new(kubernetes.clone());
    let writer = tokio::spawn(writer);
    let (links, next_refresh) = (Default::default(), std::time::Instant::now().into());
    let context = Arc::new(Context { options, kubernetes, cache, links, events, metrics, next_refresh });

    // A standby watches too. It can take over at once, and has seen the last state of claims that were deleted.
    let (freshness, mut stale) = watches::Freshness::new();
    let mut watching = tokio::spawn(watches::run(context.clone(), freshness));
    let probe = stale.clone();
    let readiness = move || match probe.borrow().first_key_value() {
        Some((kind, why)) => Err(format!("the watch of {kind} is not live: {why}\n")),
        None => Ok(()),
    };
    tokio::spawn(web::serve(http, registry, readiness));

    tracing::info!(identity = context.options.identity, version = env!("CARGO_PKG_VERSION"), "standing by");
    let campaign = async {
        // Nothing acts before every kind of object has been listed.
        stale.wait_for(|stale| stale.is_empty()).await.context("a watch ended")?;
        anyhow::Ok(election.win().await)
    };
    let Some(elected) = stop.run_until_cancelled(campaign).await.transpose()? else { return Ok(()) };
    tracing::info!("leading");
    context.metrics.leader.set(1);

    let leader = tokio::spawn(lead(context));
    tokio::select! {
        _ = &mut watching => bail!("a watch ended"),
        () = election.hold(elected) => bail!("lost the Lease"),
        () = stop.cancelled() => {}
    }
    leader.abort();
    watching.abort();
    leader.await.ok();
    election.resign().await;
    tokio::time::timeout(EVENT_GRACE, writer).await.ok();
    Ok(())
}

/// Does the leader's work until dropped.
async fn lead(context: Arc<Context>) {
    let secrets =
        Secrets { kubernetes: &context.kubernetes, namespace: &context.options.namespace, events: &context.events };
    let (renewals, tls) = watch::channel(secrets.settle().await.0);
    let cache = &context.cache;
    let (capacity_lane, attempts) = (context.kubernetes.own_lane(), Arc::<life::AllAttempts>::default());
    cache.lead();
    tokio::join!(
        secrets.renew(renewals),
        cache.links.run(|bell| session::run(context.clone(), tls.clone(), bell)),
        cache.ledger.run(|bell| ledger::keep_current(context.clone(), bell)),
        cache.storages.run(|bell| storage::run(context.clone(), bell)),
        cache.capacities.run(|bell| capacity::run(context.clone(), capacity_lane.clone(), bell)),
        async {
            greet_agents(&context).await;
            cache.volumes.run(|bell| life::run(context.clone(), attempts.clone(), bell)).await;
        },
    );
}

/// Waits briefly until each agent has been tried, so that placement knows the volumes that the last leader prepared.
async fn greet_agents(context: &Context) {
    let untried = || context.cache.read().agents.values().any(|agent| agent.connection == Connection::Untried);
    let deadline = Instant::now() + GREETING;
    while untried() && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
}
