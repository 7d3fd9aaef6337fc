//! The task that sees one wipe through: trying, waiting, trying again, and telling those who watch.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use berth_shared::{
    proto::{CleanPhase, CleanResponse},
    retry::Backoff,
    text,
};
use tokio::{
    sync::{SemaphorePermit, watch},
    task::spawn_blocking,
    time::{Instant, interval_at, sleep, timeout},
};

use super::{
    Wipes,
    attempt::{Next, Work},
    progress::Meter,
};
use crate::{
    error::{Error, Step},
    volume::{VolumeKey, cleanup::Method},
};

const PROGRESS_EVERY: Duration = Duration::from_secs(1);
/// Nothing announces a Job's end, or that a process has let go of a device.
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// A wipe that has shown no progress for so long no longer counts against the node's limit.
const STUCK_AFTER: Duration = Duration::from_secs(30);

struct Task {
    wipes: Arc<Wipes>,
    key: VolumeKey,
    watchers: watch::Sender<CleanResponse>,
}

pub async fn run(wipes: Arc<Wipes>, key: VolumeKey, watchers: watch::Sender<CleanResponse>) {
    let (mut backoff, mut recheck) = (Backoff::up_to(Duration::from_secs(300)), wipes.recheck.subscribe());
    let (task, mut place, mut failed_jobs) = (Task { wipes: wipes.clone(), key, watchers }, None, None);
    loop {
        recheck.mark_unchanged();
        let held = place.take();
        let failure = match task.check().await {
            Ok(Next::Nothing) => break,
            Ok(Next::JobDone(record, took)) => break wipes.metrics.completed(&record, took),
            Ok(Next::Job(record, checkpoint)) => {
                if failed_jobs.replace(checkpoint.failed_jobs).is_some_and(|before| before < checkpoint.failed_jobs) {
                    wipes.metrics.failed(&record);
                }
                task.hinder(CleanPhase::Job, checkpoint.failure);
                sleep(LOOK_EVERY).await;
                continue;
            }
            Ok(Next::Work(work)) => {
                let places = if work.device.is_some() { &wipes.devices } else { &wipes.directories };
                let on_disk = wipes.volumes.watchdog.wipes(work.on);
                let at_once = || on_disk.clone().try_acquire_owned().ok().zip(places.try_acquire().ok());
                let Some((_on_disk, on_node)) = held.or_else(at_once) else {
                    // The checks are made again after the wait.
                    drop(work);
                    let both = async { Some((on_disk.acquire_owned().await.ok()?, places.acquire().await.ok()?)) };
                    place = task.queue(both).await;
                    continue;
                };
                match task.work(work, on_node).await {
                    Ok(()) => break,
                    Err(error) => error,
                }
            }
            Ok(Next::Wait(why)) => {
                drop(held);
                task.hinder(CleanPhase::Waiting, why);
                timeout(LOOK_EVERY * 4, recheck.changed()).await.ok();
                continue;
            }
            Err(error) => {
                drop(held);
                error
            }
        };
        if matches!(failure, Error::UnknownPool(_) | Error::PoolUnusable { .. }) {
            task.hinder(CleanPhase::Waiting, failure.to_string());
            recheck.changed().await.ok();
        } else {
            task.hinder(CleanPhase::Failed, text::chain(&failure));
            sleep(backoff.next_delay()).await;
        }
    }
    tracing::info!(volume = %task.key.1, "wiped");
    task.watchers.send_replace(wipes.done());
}

impl Task {
    /// Checks the volume, as one of the bounded number of calls on its disk.
    async fn check(&self) -> Result<Next, Error> {
        let (wipes, key) = (self.wipes.clone(), self.key.clone());
        let disk = wipes.volumes.inventory.lock().ready_pool(&key.0)?.disk();
        let _permit = wipes.volumes.watchdog.calls(disk).acquire_owned().await;
        let watch = wipes.volumes.watchdog.watch(disk);
        spawn_blocking(move || watch.run(|| wipes.check(&key))).await.step("check the volume")?
    }

    fn hinder(&self, phase: CleanPhase, why: String) {
        let news = CleanResponse { phase: phase.into(), detail: text::printable(&why, 1024), ..Default::default() };
        if *self.watchers.borrow() != news {
            tracing::warn!(volume = %self.key.1, ?phase, detail = news.detail, "the wipe is held up");
            self.wipes.volumes.inventory.lock().note(&self.key.0, &self.key.1, news.detail.clone());
            self.watchers.send_replace(news);
        }
    }

    async fn queue<T>(&self, place: impl Future<Output = T>) -> T {
        let mut place = pin!(place);
        if let Ok(place) = timeout(PROGRESS_EVERY, &mut place).await {
            return place;
        }
        self.hinder(CleanPhase::Waiting, "the node is running as many wipes as it may".into());
        place.await
    }

    /// `on_node` is the wipe's place among those that the node runs at once.
    async fn work(&self, work: Work, on_node: SemaphorePermit<'_>) -> Result<(), Error> {
        let (disk, mut on_node) = (work.on, Some(on_node));
        let (metrics, record, started) = (&self.wipes.metrics, work.record.clone(), Instant::now());
        let (wipes, key, meter) = (self.wipes.clone(), self.key.clone(), Arc::new(Meter::default()));
        let mut running = spawn_blocking({
            let meter = meter.clone();
            move || wipes.work(&key, work, &meter)
        });
        metrics.running.inc();
        let (mut ticks, mut seen, mut moved) = (interval_at(started + PROGRESS_EVERY, PROGRESS_EVERY), None, started);
        let mut first = None;
        let result = loop {
            let ended = tokio::select! {
                result = &mut running => Some(result.step("run the wipe").flatten()),
                _ = ticks.tick() => None,
            };
            metrics.bytes.inc_by(meter.uncounted_bytes.swap(0, Relaxed));
            if let Some(result) = ended {
                break result;
            }
            let progress = meter.read();
            if seen.replace(progress.clone()).as_ref() != Some(&progress) {
                moved = Instant::now();
                let (first_at, first_bytes) = *first.get_or_insert((moved, progress.wiped_bytes));
                let left = u128::from(progress.total_bytes.saturating_sub(progress.wiped_bytes))
                    * (moved - first_at).as_millis();
                let millis = left.checked_div(progress.wiped_bytes.saturating_sub(first_bytes).into());
                let seconds_left = millis.and_then(|millis| millis.div_ceil(1000).try_into().ok());
                self.watchers.send_replace(CleanResponse { seconds_left, ..progress });
            }
            // A script is watched by its runner. A thread that is stuck in the kernel can only be reported.
            let is_built_in = !matches!(record.cleanup.method, Method::Script { .. });
            if is_built_in && moved.elapsed() > STUCK_AFTER || self.wipes.volumes.watchdog.is_hung(disk) {
                drop(on_node.take());
            }
            let stalled = is_built_in && moved.elapsed() > record.cleanup.stall_timeout();
            if stalled && self.watchers.borrow().phase() != CleanPhase::Failed {
                metrics.failed(&record);
                self.hinder(CleanPhase::Failed, "it shows no progress: check the disk and the kernel's log".into());
            }
        };
        metrics.running.dec();
        match &result {
            Ok(()) => metrics.completed(&record, started.elapsed()),
            Err(_) => metrics.failed(&record),
        }
        result
    }
}
