//! The real controller, on a real control plane, with many real agents in this process. No kubelet runs.

use std::{
    env,
    ffi::CString,
    fs,
    net::Ipv4Addr,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Child, Command},
    ptr::null,
    time::{Duration, Instant},
};

use anyhow::Context;
use berth_api::{LocalStorage, names::k8s};
use berth_shared::proto::AGENT_PORT;
use clap::Parser;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Namespace, Node, Pod, Secret, ServiceAccount},
};
use kube::{Api, Client, api::Patch};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{
    footprint::usage,
    median,
    run::{Run, create, for_each},
};

const NAMESPACE: &str = "berth-system";
const SAMPLE: usize = 500;

struct Controller(Child);

impl Controller {
    fn start(identity: &str) -> anyhow::Result<Self> {
        let program = env::current_exe()?.with_file_name("berth-controller");
        Ok(Self(Command::new(program).args(["--http-port=0", "--log=error", "--identity", identity]).spawn()?))
    }

    fn usage(&self) -> anyhow::Result<[f64; 2]> {
        Ok(usage(&fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?))
    }

    fn peak_mib(&self) -> anyhow::Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        Ok(kib.context("there is no VmHWM")?.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

async fn until<T>(what: &str, mut look: impl AsyncFnMut() -> anyhow::Result<Option<T>>) -> anyhow::Result<T> {
    let keep_looking = async {
        loop {
            match look().await? {
                Some(found) => return Ok(found),
                None => sleep(Duration::from_millis(100)).await,
            }
        }
    };
    timeout(Duration::from_secs(300), keep_looking).await.with_context(|| format!("gave up waiting until {what}"))?
}

fn name(n: usize) -> String {
    format!("node-{n}")
}

/// Gives this thread, and those that it starts, mounts of their own, so that each agent has another folder at one path.
fn bind_privately(folder: &Path, at: &Path) -> anyhow::Result<()> {
    let (folder, at) = (CString::new(folder.as_os_str().as_bytes())?, CString::new(at.as_os_str().as_bytes())?);
    // SAFETY: each pointer is null or to a string that ends in 0 and outlives the call.
    let is_done = unsafe {
        libc::unshare(libc::CLONE_NEWNS) == 0
            && libc::mount(null(), c"/".as_ptr(), null(), libc::MS_REC | libc::MS_PRIVATE, null()) == 0
            && libc::mount(folder.as_ptr(), at.as_ptr(), null(), libc::MS_BIND, null()) == 0
    };
    if is_done { Ok(()) } else { Err(std::io::Error::last_os_error().into()) }
}

struct Fleet {
    client: Client,
    folder: PathBuf,
}

impl Fleet {
    /// Loopback addresses, of which the second block leads to a port that never answers.
    async fn point_at(&self, n: usize, block: u8) -> anyhow::Result<Ipv4Addr> {
        let address = Ipv4Addr::new(127, block, (n / 250).try_into()?, (n % 250 + 1).try_into()?);
        let status =
            Patch::Merge(json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}}));
        Api::<Pod>::namespaced(self.client.clone(), NAMESPACE)
            .patch_status(&name(n), &Default::default(), &status)
            .await?;
        Ok(address)
    }

    async fn add(&self, numbers: Range<usize>) -> anyhow::Result<()> {
        for_each(numbers.clone(), async |n| {
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            let metadata = json!({"name": name(n), "labels": {k8s::HOSTNAME: name(n)}});
            create::<Node>(&Api::all(self.client.clone()), json!({"metadata": metadata, "status": status})).await?;
            let spec = json!({"nodeName": name(n), "containers": [{"name": "agent", "image": "none"}], "tolerations": [{"operator": "Exists"}]});
            let metadata = json!({"name": name(n), "labels": {"app.kubernetes.io/name": "berth-agent"}});
            create::<Pod>(&Api::namespaced(self.client.clone(), NAMESPACE), json!({"metadata": metadata, "spec": spec})).await?;
            let (address, own) = (self.point_at(n, 1).await?, self.folder.join(name(n)));
            let (pools, root) = (own.join("pools"), self.folder.join("root"));
            fs::create_dir_all(&pools)?;
            let (own, folder) = (own.display(), self.folder.display());
            let words = format!(
                "agent --node={} --address={address} --inspect-port=0 --state-dir={own}/state --run-dir={own}/run \
                 --tls-dir={folder} --host-roots={folder}/root --host-mountinfo=/proc/thread-self/mountinfo",
                name(n)
            );
            let run = move || {
                bind_privately(&pools, &root)?;
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                runtime.block_on(berth_agent::run(berth_agent::Options::parse_from(words.split(' '))))
            };
            std::thread::spawn(move || run().expect("an agent has failed"));
            Ok(())
        })
        .await?;
        self.await_ready(numbers.end).await
    }

    async fn await_ready(&self, count: usize) -> anyhow::Result<()> {
        let storages = Api::<LocalStorage>::all(self.client.clone());
        let is_ready =
            async || Ok(storages.get("berth").await?.status.filter(|status| status.nodes.ready as usize == count));
        until(&format!("{count} nodes are ready"), is_ready).await.map(drop)
    }
}

/// The median time of a claim alone.
async fn one_by_one(run: &Run, numbers: Range<usize>) -> anyhow::Result<f64> {
    let mut times = Vec::new();
    for n in numbers {
        times.push(run.bind(n..n + 1).await? * 1000.0);
    }
    Ok(median(times))
}

pub async fn run() -> anyhow::Result<()> {
    let client = Client::try_default().await?;
    let fleet = Fleet { client: client.clone(), folder: PathBuf::from(env::var("BERTH_CLUSTER")?).join("fleet") };
    create::<Namespace>(&Api::all(client.clone()), json!({"metadata": {"name": NAMESPACE}})).await?;
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), NAMESPACE);
    until("the namespace takes pods", async || Ok(accounts.get_opt("default").await?)).await?;
    let spec = json!({"localPath": [fleet.folder.join("root/pool")], "requireMount": false, "capacity": {"reservePercent": 0}});
    let storage = json!({"apiVersion": "storage.berth.dev/v1", "kind": "LocalStorage", "metadata": {"name": "berth"}, "spec": spec});
    create::<LocalStorage>(&Api::all(client.clone()), storage).await?;
    let leader = Controller::start("first")?;
    let secrets = Api::<Secret>::namespaced(client.clone(), NAMESPACE);
    let secret = until("the agents have a certificate", async || Ok(secrets.get_opt("berth-agent-tls").await?)).await?;
    fs::create_dir_all(fleet.folder.join("root"))?;
    secret.data.into_iter().flatten().try_for_each(|(file, content)| fs::write(fleet.folder.join(file), content.0))?;

    let (mut run, mut volumes, mut costs) = (Run::start(&client, "berth", "4Mi", Vec::new()).await?, 0, Vec::new());
    for (nodes, until) in [(0..100, 1000), (100..1000, 10_000)] {
        fleet.add(nodes.clone()).await?;
        run.nodes = (0..nodes.end).map(name).collect();
        while volumes < until - SAMPLE {
            run.bind(volumes..volumes + SAMPLE).await?;
            volumes += SAMPLE;
        }
        sleep(Duration::from_secs(5)).await;
        let [before, _] = leader.usage()?;
        let seconds = run.bind(volumes..until).await?;
        sleep(Duration::from_secs(5)).await;
        let ([after, mib], peak) = (leader.usage()?, leader.peak_mib()?);
        let cost = (after - before) * 1000.0 / SAMPLE as f64;
        println!(
            "{} nodes, {until} volumes: {cost:.2} ms of CPU for a claim, {mib:.0} MiB (at most {peak:.0}); {SAMPLE} claims took {seconds:.1} s",
            nodes.end
        );
        volumes = until;
        costs.push(cost);
    }
    println!("CPU time for a claim has grown by a factor of {:.2}", costs[1] / costs[0]);

    let standby = Controller::start("second")?;
    // It has read the cluster once it is idle.
    until("the standby is idle", async || {
        let [before, _] = standby.usage()?;
        sleep(Duration::from_secs(5)).await;
        Ok((standby.usage()?[0] - before < 0.1).then_some(()))
    })
    .await?;
    drop(leader);
    let leases = Api::<Lease>::namespaced(client.clone(), NAMESPACE);
    let leads = async || {
        Ok(leases.get("berth-controller").await?.spec.filter(|spec| spec.holder_identity.as_deref() == Some("second")))
    };
    until("the standby leads", leads).await?;
    let (start, nodes) = (Instant::now(), std::mem::take(&mut run.nodes));
    run.nodes = nodes.iter().step_by(100).cloned().collect();
    run.bind(volumes..volumes + 10).await?;
    let seconds = start.elapsed().as_secs_f64();
    sleep(Duration::from_secs(15)).await;
    println!(
        "A new leader has bound claims on ten nodes after {seconds:.1} s, and has needed at most {:.0} MiB",
        standby.peak_mib()?
    );

    run.nodes = nodes[100..].to_vec();
    let healthy = one_by_one(&run, 20_000..20_051).await?;
    let mut silent = Vec::new();
    for n in 0..100 {
        silent.push(std::net::TcpListener::bind((fleet.point_at(n, 2).await?, AGENT_PORT))?);
    }
    fleet.await_ready(900).await?;
    run.nodes = nodes[..100].to_vec();
    run.ask(30_000..30_100).await?;
    sleep(Duration::from_secs(5)).await;
    run.nodes = nodes[100..].to_vec();
    let degraded = one_by_one(&run, 40_000..40_051).await?;
    println!(
        "One claim: {healthy:.0} ms, and {degraded:.0} ms with a tenth of the agents unreachable and a claim waiting for each"
    );
    drop(standby);
    // The agents' threads would hold up an orderly end.
    std::process::exit(0)
}
