//! The `Provisioner` service.

use std::{sync::Arc, time::Instant};

use berth_shared::{
    bytes::Bytes,
    proto::{self, CleanPhase, provisioner_server::Provisioner, watch_response::Update},
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Code, Request, Response, Status};

use super::requests;
use crate::{
    error::{Error, Step},
    heartbeat::{self, Heartbeat},
    host::mounts::DeviceNumber,
    metrics::Metrics,
    upkeep::surveyor::Surveyor,
    volume::Volumes,
    wipe::Wipes,
};

#[derive(Clone)]
pub struct Service {
    pub node: String,
    pub read_only: bool,
    pub volumes: Arc<Volumes>,
    pub wipes: Arc<Wipes>,
    pub surveyor: Arc<Surveyor>,
    pub metrics: Metrics,
    /// The changing calls under way, which a clean stop waits for.
    pub calls: TaskTracker,
    pub stop: CancellationToken,
}

type Reply<T> = Result<Response<T>, Status>;
pub type Streamed<T> = BoxStream<'static, Result<T, Status>>;

/// Tells a call's thread when nobody waits for its result any more.
struct AbandonOnDrop(Arc<Heartbeat>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl Service {
    /// Runs a changing call on a thread of its own. Once it has begun, it finishes even if the caller leaves.
    async fn change<T: Send + 'static>(
        &self,
        method: &'static str,
        node: String,
        pool_id: String,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Reply<T> {
        let (service, started) = (self.clone(), Instant::now());
        let result = if self.read_only {
            Err(Error::ReadOnly)
        } else if node != self.node {
            Err(Error::WrongNode { this: self.node.clone(), meant: node })
        } else if let Some(disk) = self.disk_of(&pool_id) {
            tokio::select! {
                biased;
                hung = self.volumes.watchdog.until_hung(disk) => Err(hung.into()),
                result = self.run_on(disk, move || work(&service)) => result,
            }
        } else {
            // A call for a pool that is not ready fails before it touches a disk.
            self.calls.spawn_blocking(move || work(&service)).await.step("run the call").flatten()
        };
        let reply = result.map(Response::new).map_err(Status::from);
        self.metrics.call(method, reply.as_ref().map_or_else(Status::code, |_| Code::Ok), started);
        reply
    }

    fn disk_of(&self, pool_id: &str) -> Option<DeviceNumber> {
        Some(self.volumes.inventory.lock().ready_pool(&pool_id.parse().ok()?).ok()?.disk())
    }

    /// Runs work as one of the bounded number of calls on a disk.
    async fn run_on<T: Send + 'static>(
        &self,
        disk: DeviceNumber,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let permit = self.volumes.watchdog.calls(disk).acquire_owned().await;
        let watch = self.volumes.watchdog.watch(disk);
        let _abandon = AbandonOnDrop(watch.heartbeat.clone());
        let call = self.calls.spawn_blocking(move || {
            let _permit = permit;
            watch.run(work)
        });
        call.await.step("run the call")?
    }

    fn revision(&self) -> u64 {
        self.volumes.inventory.lock().revision()
    }

    fn until_stopped<T>(&self, messages: impl futures::Stream<Item = T> + Send + 'static) -> Streamed<T>
    where
        T: Send + 'static,
    {
        messages.map(Ok).take_until(self.stop.clone().cancelled_owned()).boxed()
    }
}

#[tonic::async_trait]
impl Provisioner for Service {
    type WatchStream = Streamed<proto::WatchResponse>;
    type CleanStream = Streamed<proto::CleanResponse>;

    async fn get_info(&self, request: Request<proto::GetInfoRequest>) -> Reply<proto::Info> {
        let proto::GetInfoRequest { pool_id, volume_id } = request.into_inner();
        let passes = |filter: &str, id: &str| filter.is_empty() || filter == id;
        let mut info = self.wipes.info();
        info.pools.retain(|pool| passes(&pool_id, &pool.id));
        info.devices.retain(|device| passes(&pool_id, &device.id));
        info.volumes.retain(|volume| passes(&pool_id, &volume.pool_id) && passes(&volume_id, &volume.id));
        for volume in &mut info.volumes {
            let has_link = matches!(volume.layout(), proto::Layout::Image | proto::Layout::Device);
            volume.unlinked = has_link && volume.id.parse().is_ok_and(|id| self.volumes.links.target(&id).is_none());
        }
        Ok(Response::new(info))
    }

    async fn watch(&self, _: Request<proto::WatchRequest>) -> Reply<Self::WatchStream> {
        let updates = stream::unfold((self.volumes.clone(), None), async |(volumes, mut receiver)| {
            let next = match &mut receiver {
                Some(receiver) => tokio::sync::broadcast::Receiver::recv(receiver).await.ok(),
                None => None,
            };
            let update = next.unwrap_or_else(|| {
                let (snapshot, updates) = volumes.inventory.lock().subscribe();
                receiver = Some(updates);
                Update::Snapshot(snapshot)
            });
            Some((proto::WatchResponse { update: Some(update) }, (volumes, receiver)))
        });
        Ok(Response::new(self.until_stopped(updates)))
    }

    async fn configure(&self, request: Request<proto::ConfigureRequest>) -> Reply<proto::ConfigureResponse> {
        let request = request.into_inner();
        self.change("Configure", request.node.clone(), String::new(), |service| {
            service.surveyor.survey(Some(requests::configure(request)?))?;
            Ok(proto::ConfigureResponse { revision: service.revision() })
        })
        .await
    }

    async fn prepare(&self, request: Request<proto::PrepareRequest>) -> Reply<proto::PrepareResponse> {
        let request = request.into_inner();
        self.change("Prepare", request.node.clone(), request.pool_id.clone(), |service| {
            let (pool, record, permissions) = requests::prepare(request)?;
            let volume = service.volumes.prepare(pool, record, permissions)?;
            Ok(proto::PrepareResponse { volume: Some(volume), revision: service.revision() })
        })
        .await
    }

    async fn commit(&self, request: Request<proto::CommitRequest>) -> Reply<proto::CommitResponse> {
        let proto::CommitRequest { node, pool_id, volume_id, pv_uid, previous_pv_uid, claim } = request.into_inner();
        self.change("Commit", node, pool_id.clone(), move |service| {
            let (key, adoption) = (requests::key(&pool_id, &volume_id)?, requests::adoption(&previous_pv_uid, claim)?);
            let volume = service.volumes.commit(&key, pv_uid.parse()?, adoption)?;
            Ok(proto::CommitResponse { volume: Some(volume), revision: service.revision() })
        })
        .await
    }

    async fn import(&self, request: Request<proto::ImportRequest>) -> Reply<proto::ImportResponse> {
        let request = request.into_inner();
        self.change("Import", request.node.clone(), request.pool_id.clone(), |service| {
            let (pool, record) = requests::import(request)?;
            if pool.is_import() {
                service.volumes.import_disk(&pool, record)?;
                heartbeat::pause(|| service.surveyor.survey(None))?;
            } else {
                service.volumes.import(pool, record)?;
            }
            Ok(proto::ImportResponse { revision: service.revision() })
        })
        .await
    }

    async fn disown(&self, request: Request<proto::DisownRequest>) -> Reply<proto::DisownResponse> {
        let proto::DisownRequest { node, pool_id, volume_id, pv_uid } = request.into_inner();
        self.change("Disown", node, pool_id.clone(), move |service| {
            service.volumes.disown(&requests::key(&pool_id, &volume_id)?, &pv_uid.parse()?)?;
            Ok(proto::DisownResponse { revision: service.revision() })
        })
        .await
    }

    async fn expand(&self, request: Request<proto::ExpandRequest>) -> Reply<proto::ExpandResponse> {
        let proto::ExpandRequest { node, pool_id, volume_id, pv_uid, size_bytes, grow_filesystem } =
            request.into_inner();
        self.change("Expand", node, pool_id.clone(), move |service| {
            let (volume, user) = service.volumes.expand(
                &requests::key(&pool_id, &volume_id)?,
                &pv_uid.parse()?,
                Bytes(size_bytes),
                grow_filesystem,
            )?;
            Ok(proto::ExpandResponse {
                volume: Some(volume),
                revision: service.revision(),
                in_use_by: user.unwrap_or_default(),
            })
        })
        .await
    }

    async fn clean(&self, request: Request<proto::CleanRequest>) -> Reply<Self::CleanStream> {
        let proto::CleanRequest { node, pool_id, volume_id, condition, cleanup, keep_stronger_method } =
            request.into_inner();
        self.change("Clean", node, pool_id.clone(), move |service| {
            let mut wipe = service.wipes.clean(
                &requests::key(&pool_id, &volume_id)?,
                requests::owner(condition)?,
                cleanup.map(requests::cleanup).transpose()?,
                keep_stronger_method,
            )?;
            wipe.mark_changed();
            Ok(service.until_stopped(stream::unfold(Some(wipe), async |wipe| {
                let mut wipe = wipe?;
                wipe.changed().await.ok()?;
                let progress = wipe.borrow_and_update().clone();
                let more = progress.phase() != CleanPhase::Done;
                Some((progress, more.then_some(wipe)))
            })))
        })
        .await
    }
}
