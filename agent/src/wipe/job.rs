//! `berth-agent wipe`: one device's wipe, as a Job runs it.
//!
//! It trusts nothing but the volume's record, and leaves its evidence beside that. The agent finishes from there.

use std::{
    collections::BTreeSet,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use berth_shared::{
    ids::{PoolId, Uid, VolumeId},
    text,
};

use super::{
    progress::{Checkpoint, Meter},
    wiper::{Wiper, gently},
};
use crate::{
    device::{Device, ids::Recorded, records::Records, topology::Topology},
    fs::Dir,
    volume::{cleanup::Method, record::Record},
    watchdog::Watchdog,
};

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Wipe one released device, as a Job does
#[derive(Debug, clap::Args)]
pub struct JobOptions {
    /// The device's ID
    #[arg(long)]
    device: PoolId,
    /// The volume's ID
    #[arg(long)]
    volume: VolumeId,
    /// The UID of the volume's PersistentVolume
    #[arg(long)]
    pv_uid: Uid,
}

pub fn run(wiper: &Wiper, state: &Dir, options: &JobOptions) -> anyhow::Result<()> {
    let records = Records::open(state)?;
    let open = || records.folder(&options.device)?.map(|device| device.child(options.volume.as_str())).transpose();
    let Some(folder) = open()?.flatten() else {
        tracing::info!("the device no longer holds this volume, so there is nothing to wipe");
        return Ok(());
    };
    while !folder.try_lock()? {
        sleep(LOOK_EVERY);
    }
    let Some(record) = Record::read(&folder, &options.volume)? else { return Ok(()) };
    ensure!(record.pv_uid.as_ref() == Some(&options.pv_uid), "the volume belongs to another PersistentVolume");
    ensure!(record.wiping && record.cleanup.by_job, "the agent has not left this volume's wipe to a Job");

    let mut topology = Topology::read(&wiper.host.dev)?;
    let listed = records.list()?;
    let recorded = records.identifiers(listed.keys());
    if let Some(Recorded::Unreadable(why)) = recorded.get(&options.device) {
        anyhow::bail!("the device's {why}");
    }
    topology.identify(&wiper.host.dev, &Watchdog::new(Default::default()), &recorded, &mut Default::default());
    let owned: BTreeSet<_> = listed.into_iter().filter_map(|(id, occupied)| occupied.then_some(id)).collect();
    let device = topology.find(&options.device, &owned).map_err(|problem| anyhow::anyhow!(problem.message))?;
    let load = |folder: &Dir| Checkpoint::load(folder, &record.cleanup.method, device.size.0);
    if load(&folder).done_in_seconds.is_some() {
        return Ok(());
    }

    let (started, unlocked) = (Instant::now(), folder.child(".")?.context("the volume's folder is gone")?);
    let result = wipe(wiper, folder, &device, &record);
    let folder = result.as_ref().unwrap_or(&unlocked);
    let mut checkpoint = load(folder);
    match &result {
        Ok(_) => checkpoint.done_in_seconds = Some(started.elapsed().as_secs_f64()),
        Err(error) => {
            (checkpoint.failed_jobs, checkpoint.failure) = (checkpoint.failed_jobs + 1, text::chain(error.as_ref()))
        }
    }
    if result.is_ok() || folder.try_lock()? {
        checkpoint.save(folder).context("cannot record the wipe")?;
    }
    result.map(drop)
}

fn wipe(wiper: &Wiper, folder: Dir, device: &Device, record: &Record) -> anyhow::Result<Dir> {
    let (meter, started) = (Meter::default(), Instant::now());
    while let Some(user) = wiper.user_of(device, true)? {
        ensure!(started.elapsed() < record.cleanup.stall_timeout(), "the device is still in use by {user}");
        sleep(LOOK_EVERY);
    }
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        // A script is watched by its runner. A thread that is stuck in the kernel ends only with its process.
        let meter = &meter;
        scope.spawn(move || {
            let mut seen = meter.read();
            while ended.recv_timeout(record.cleanup.stall_timeout()) == Err(RecvTimeoutError::Timeout) {
                if std::mem::replace(&mut seen, meter.read()) == seen
                    && !matches!(record.cleanup.method, Method::Script { .. })
                {
                    tracing::error!("the wipe shows no progress: check the disk and the kernel's log");
                    std::process::exit(1);
                }
            }
        });
        let _working = working;
        gently(|| wiper.device(folder, device, record, meter)).context("cannot wipe the device")
    })
}
