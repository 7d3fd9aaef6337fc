//! Starting and stopping the agent.

use std::{fs, net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use berth_shared::{
    process,
    proto::{CleanResponse, WatchResponse, provisioner_server::Provisioner},
    web,
};
use prometheus_client::registry::Registry;
use tokio::{net::TcpListener, task::spawn_blocking, time::timeout};
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Options,
    device::records::Records,
    fs::Dir,
    host::{Dev, Host},
    inventory::Inventory,
    metrics::Metrics,
    options::Command,
    place::roots::Roots,
    server::{
        listeners,
        service::{Service, Streamed},
    },
    upkeep::{measure, surveyor::Surveyor, usage},
    volume::{Volumes, device::Links},
    wipe::{Wipes, job, metrics::WipeMetrics, wiper::Wiper},
};

/// How long a stop waits for calls under way.
const GRACE: Duration = Duration::from_secs(10);

fn open_state(options: &Options) -> anyhow::Result<(Dir, Wiper)> {
    let state_dir = fs::create_dir_all(&options.state_dir)
        .and_then(|()| Dir::open_trusted(&options.state_dir))
        .with_context(|| format!("cannot open --state-dir {}", options.state_dir.display()))?;
    let host = Arc::new(Host {
        mountinfo: options.host_mountinfo.clone(),
        kubelet_dir: options.kubelet_dir.clone(),
        dev: Dev(options.host_dev.clone()),
    });
    host.mounts().with_context(|| format!("cannot read --host-mountinfo {}", host.mountinfo.display()))?;
    Ok((state_dir, Wiper { host, scripts: options.cleanup_scripts.clone() }))
}

/// Reads the node's records, and finishes what a crash interrupted.
fn start(options: &Options, registry: &mut Registry, stop: CancellationToken) -> anyhow::Result<Service> {
    let (state_dir, wiper) = open_state(options)?;
    ensure!(state_dir.try_lock()?, "another agent is running on this node: install Berth only once");
    let link_roots = Roots([&options.host_roots[..], &options.device_roots].concat());
    let records = Records::open(&state_dir).context("cannot open the devices' records in --state-dir")?;
    let records = [records, Records::named(&state_dir, "imports").context("cannot open the imports in --state-dir")?];
    let links = Links::create(&options.run_dir).context("cannot make the folder of links in --run-dir")?;
    let inventory = Inventory::new(options.node.clone(), links.0.display().to_string());
    let volumes =
        Arc::new(Volumes::new(wiper.host.clone(), Roots(options.host_roots.clone()), records, links, inventory));
    let wipes = Wipes::new(volumes.clone(), wiper, WipeMetrics::register(registry), options.max_device_wipes.get());
    let surveyor = Surveyor::new(volumes.clone(), wipes.clone(), state_dir, link_roots)?;
    surveyor.survey(None)?;
    let (node, metrics) = (options.node.clone(), Metrics::register(registry, wipes.clone()));
    Ok(Service { node, read_only: false, metrics, volumes, wipes, surveyor, calls: TaskTracker::new(), stop })
}

/// An agent for a test to call in its own process. It listens nowhere, and surveys only when it is configured.
#[doc(hidden)]
pub fn embedded(options: &Options) -> anyhow::Result<Embedded> {
    start(options, &mut Registry::default(), CancellationToken::new()).map(|service| Box::new(service) as Embedded)
}

#[doc(hidden)]
pub type Embedded = Box<dyn Provisioner<WatchStream = Streamed<WatchResponse>, CleanStream = Streamed<CleanResponse>>>;

/// Runs the agent until it is told to stop, or one wipe for a Job.
pub async fn run(mut options: Options) -> anyhow::Result<()> {
    let stop = process::stop_signal()?;
    if let Some(Command::Wipe(job)) = options.command.take() {
        let (state_dir, wiper) = open_state(&options)?;
        let wipe = spawn_blocking(move || job::run(&wiper, &state_dir, &job));
        return stop.run_until_cancelled(wipe).await.context("stopped before the wipe was complete")??;
    }
    listeners::tls_config(&options.tls_dir)?;
    let mut registry = Registry::with_prefix("berth_agent");
    let service = start(&options, &mut registry, stop.clone())?;
    let (volumes, surveyor, calls) = (service.volumes.clone(), service.surveyor.clone(), service.calls.clone());
    let for_people = Service { read_only: true, ..service.clone() };
    let socket = listeners::socket(&options.run_dir).context("cannot make agent.sock in --run-dir")?;
    let grpc = web::listen(options.address, options.grpc_port).await.context("cannot listen on --grpc-port")?;
    let inspect = TcpListener::bind((Ipv4Addr::LOCALHOST, options.inspect_port))
        .await
        .context("cannot listen on --inspect-port")?;
    let http = web::listen(options.address, options.http_port).await.context("cannot listen on --http-port")?;
    tracing::info!(node = service.node, version = env!("CARGO_PKG_VERSION"), "serving");

    let tls_dir = options.tls_dir.clone();
    let readiness = move || listeners::tls_config(&options.tls_dir).map(drop).map_err(|error| format!("{error:#}"));
    tokio::select! {
        result = listeners::serve(service, listeners::authenticated(grpc, tls_dir)) => result?,
        result = listeners::serve(for_people.clone(), UnixListenerStream::new(socket)) => result?,
        result = listeners::serve(for_people, TcpListenerStream::new(inspect)) => result?,
        result = web::serve(http, registry, readiness) => result?,
        result = surveyor.run() => result?,
        result = usage::run(volumes.clone()) => result?,
        result = measure::run(volumes) => result?,
        () = stop.cancelled() => {}
    }
    calls.close();
    timeout(GRACE, calls.wait()).await.ok();
    Ok(())
}
