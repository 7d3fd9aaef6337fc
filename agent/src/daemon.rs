//! Starting and stopping the agent.

use std::{fs, net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use berth_shared::{
    process,
    proto::{CleanResponse, WatchResponse, provisioner_server::Provisioner},
    web,
};
use prometheus_client::registry::Registry;
use tokio::{
    net::TcpListener,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Options,
    device::records::Records,
    fs::Dir,
    host::{Dev, Host},
    metrics::Metrics,
    options::Command,
    place::roots::Roots,
    server::{
        listeners,
        service::{Service, Streamed},
    },
    upkeep::{measure, surveyor::Surveyor},
    volume::{Volumes, device::Links},
    wipe::{Wipes, job, metrics::WipeMetrics, wiper::Wiper},
};

/// How long a stop waits for the calls that arrive in its last moment.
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
    ensure!(
        state_dir.try_lock()?,
        "another agent is running on this node: install Berth only once. If the last agent is stuck on a disk that \
         does not answer, thaw or reset that disk, or reboot the node"
    );
    let link_roots = Roots([&options.host_roots[..], &options.device_roots].concat());
    let records = Records::open(&state_dir).context("cannot open the devices' records in --state-dir")?;
    let records = [records, Records::named(&state_dir, "imports").context("cannot open the imports in --state-dir")?];
    let links = Links::create(&options.run_dir).context("cannot make the folder of links in --run-dir")?;
    let volumes =
        Volumes::new(options.node.clone(), wiper.host.clone(), Roots(options.host_roots.clone()), records, links);
    let volumes = Arc::new(volumes.context("cannot read the loop devices")?);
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

/// Returns once the agent is told to stop and can. It goes on serving until then: exiting would kill `resize2fs`, and
/// a process with a thread that is stuck on a disk cannot exit, nor can the next agent start.
async fn until_free_to_stop(signal: &CancellationToken, volumes: &Volumes, calls: &TaskTracker) {
    const LOOK_EVERY: Duration = Duration::from_millis(100);
    signal.cancelled().await;
    volumes.stopping.cancel();
    let mut next_warning = Instant::now() + GRACE;
    while !calls.is_empty() || volumes.watchdog.longest_silence() > LOOK_EVERY {
        if Instant::now() > next_warning {
            tracing::warn!("serving on until a filesystem has grown, or a disk that hangs has answered");
            next_warning += GRACE * 6;
        }
        sleep(LOOK_EVERY).await;
    }
}

/// Runs the agent until it is told to stop, or one wipe for a Job.
pub async fn run(mut options: Options) -> anyhow::Result<()> {
    let signal = process::stop_signal()?;
    if let Some(Command::Wipe(job)) = options.command.take() {
        let (state_dir, wiper) = open_state(&options)?;
        let wipe = spawn_blocking(move || job::run(&wiper, &state_dir, &job));
        return signal.run_until_cancelled(wipe).await.context("stopped before the wipe was complete")??;
    }
    // Pods need their links whether or not the controller can connect.
    if let Err(error) = listeners::tls_config(&options.tls_dir) {
        tracing::warn!(error = format!("{error:#}"), "not ready until the certificate is mended");
    }
    let stop = CancellationToken::new();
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
        result = measure::run(volumes.clone()) => result?,
        () = until_free_to_stop(&signal, &volumes, &calls) => {}
    }
    stop.cancel();
    calls.close();
    timeout(GRACE, calls.wait()).await.ok();
    Ok(())
}
