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

impl Service {
    /// Runs a changing call on a thread of its own, where it finishes even if the caller leaves.
    async fn change<T: Send + 'static>(
        &self,
        method: &'static str,
        node: String,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Reply<T> {
        let (service, started) = (self.clone(), Instant::now());
        let result = if self.read_only {
            Err(Error::ReadOnly)
        } else if node != self.node {
            Err(Error::WrongNode { this: self.node.clone(), meant: node })
        } else {
            self.calls.spawn_blocking(move || work(&service)).await.step("run the call").flatten()
        };
        let reply = result.map(Response::new).map_err(Status::from);
        self.metrics.call(method, reply.as_ref().map_or_else(Status::code, |_| Code::Ok), started);
        reply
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
        self.change("Configure", request.node.clone(), |service| {
            service.surveyor.survey(Some(requests::configure(request)?))?;
            Ok(proto::ConfigureResponse { revision: service.revision() })
        })
        .await
    }

    async fn prepare(&self, request: Request<proto::PrepareRequest>) -> Reply<proto::PrepareResponse> {
        let request = request.into_inner();
        self.change("Prepare", request.node.clone(), |service| {
            let (pool, record, permissions) = requests::prepare(request)?;
            let volume = service.volumes.prepare(pool, record, permissions)?;
            Ok(proto::PrepareResponse { volume: Some(volume), revision: service.revision() })
        })
        .await
    }

    async fn commit(&self, request: Request<proto::CommitRequest>) -> Reply<proto::CommitResponse> {
        let proto::CommitRequest { node, pool_id, volume_id, pv_uid, previous_pv_uid, claim } = request.into_inner();
        self.change("Commit", node, move |service| {
            let (key, adoption) = (requests::key(&pool_id, &volume_id)?, requests::adoption(&previous_pv_uid, claim)?);
            let volume = service.volumes.commit(&key, pv_uid.parse()?, adoption)?;
            Ok(proto::CommitResponse { volume: Some(volume), revision: service.revision() })
        })
        .await
    }

    async fn import(&self, request: Request<proto::ImportRequest>) -> Reply<proto::ImportResponse> {
        let request = request.into_inner();
        self.change("Import", request.node.clone(), |service| {
            let (pool, record) = requests::import(request)?;
            if pool.is_import() {
                service.volumes.import_disk(&pool, record)?;
                service.surveyor.survey(None)?;
            } else {
                service.volumes.import(pool, record)?;
            }
            Ok(proto::ImportResponse { revision: service.revision() })
        })
        .await
    }

    async fn disown(&self, request: Request<proto::DisownRequest>) -> Reply<proto::DisownResponse> {
        let proto::DisownRequest { node, pool_id, volume_id, pv_uid } = request.into_inner();
        self.change("Disown", node, move |service| {
            service.volumes.disown(&requests::key(&pool_id, &volume_id)?, &pv_uid.parse()?)?;
            Ok(proto::DisownResponse { revision: service.revision() })
        })
        .await
    }

    async fn expand(&self, request: Request<proto::ExpandRequest>) -> Reply<proto::ExpandResponse> {
        let proto::ExpandRequest { node, pool_id, volume_id, pv_uid, size_bytes, grow_filesystem } =
            request.into_inner();
        self.change("Expand", node, move |service| {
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
        let proto::CleanRequest { node, pool_id, volume_id, condition, cleanup } = request.into_inner();
        self.change("Clean", node, move |service| {
            let mut wipe = service.wipes.clean(
                &requests::key(&pool_id, &volume_id)?,
                requests::owner(condition)?,
                cleanup.map(requests::cleanup).transpose()?,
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
