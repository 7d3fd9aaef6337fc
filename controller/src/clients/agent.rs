//! Calls to the agents: bounded in number and in time.

use std::{collections::HashMap, error::Error, sync::Arc, time::Duration};

use berth_core::{
    decide::requests::WipeStatus,
    errors::{AgentError, AgentErrorKind},
};
use berth_shared::{
    proto::{self, CleanPhase, mover_client::MoverClient, provisioner_client::ProvisionerClient},
    text,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use tonic::{Code, Response, Status, Streaming};

use super::connector::AgentTransport;
use crate::durable_step::DurableStep;

/// The deadline of a call, and of each message of a wipe.
const DEADLINE: Duration = Duration::from_secs(30);
/// How many calls may be under way to one pool. Each pool has its own limit, so that a slow one holds up no other.
const MAX_CALLS: usize = 32;
/// Stands for the pool of the calls that name none.
const NO_POOL: String = String::new();

/// The clients of the agents that are connected, by node.
#[derive(Default)]
pub struct AgentClients(Mutex<HashMap<String, Arc<AgentClient>>>);

impl AgentClients {
    pub fn insert(&self, client: Arc<AgentClient>) {
        self.0.lock().insert(client.node.clone(), client);
    }

    /// Returns whether the node had a client.
    pub fn remove(&self, node: &str) -> bool {
        self.0.lock().remove(node).is_some()
    }

    pub fn of_copy(&self, copy: &Option<proto::CopyRef>) -> Result<Arc<AgentClient>, AgentError> {
        self.get(copy.as_ref().map_or("", |copy| &copy.node))
    }

    pub fn get(&self, node: &str) -> Result<Arc<AgentClient>, AgentError> {
        self.0.lock().get(node).cloned().ok_or_else(|| to_error(node, &Status::unavailable("not connected")))
    }
}

fn pool_of(copy: &Option<proto::CopyRef>) -> String {
    copy.as_ref().map_or(NO_POOL, |copy| copy.pool_id.clone())
}

pub fn to_error(node: &str, status: &Status) -> AgentError {
    // A status that has a source comes from the connection, and not from the agent.
    let kind = match status.code() {
        Code::ResourceExhausted => AgentErrorKind::NoSpace,
        Code::DeadlineExceeded => AgentErrorKind::TimedOut,
        Code::Internal if status.source().is_none() => AgentErrorKind::OperationFailed,
        _ => AgentErrorKind::Other,
    };
    let message = status.source().map_or_else(|| status.message().into(), text::chain);
    AgentError { node: node.into(), kind, message }
}

/// One connection to one agent. A call returns only once the cluster's state shows its result, or the connection has
/// ended.
pub struct AgentClient {
    pub node: String,
    grpc: ProvisionerClient<AgentTransport>,
    mover: MoverClient<AgentTransport>,
    /// By pool ID.
    call_limits: Mutex<HashMap<String, Arc<Semaphore>>>,
    /// The revision of the agent's inventory that the cluster's state has.
    /// Calls wait for it in turn. Tokio wakes several receivers in a random order, which a simulation cannot repeat.
    revision: tokio::sync::Mutex<watch::Receiver<u64>>,
}

impl AgentClient {
    pub fn new(node: String, transport: AgentTransport, revision: watch::Receiver<u64>) -> Self {
        let mover = MoverClient::new(transport.clone());
        let grpc = ProvisionerClient::new(transport).max_decoding_message_size(proto::MAX_INVENTORY_BYTES);
        Self { node, grpc, mover, call_limits: Mutex::default(), revision: revision.into() }
    }

    pub async fn configure(&self, request: proto::ConfigureRequest) -> Result<(), AgentError> {
        let answer = self.call(NO_POOL, DEADLINE, self.grpc.clone().configure(request)).await?;
        self.await_revision(answer.revision).await;
        Ok(())
    }

    pub async fn watch(&self) -> Result<Streaming<proto::WatchResponse>, AgentError> {
        self.call(NO_POOL, DEADLINE, self.grpc.clone().watch(proto::WatchRequest {})).await
    }

    pub async fn prepare(&self, request: proto::PrepareRequest) -> Result<proto::Volume, AgentError> {
        let answer = self.call(request.pool_id.clone(), DEADLINE, self.grpc.clone().prepare(request)).await?;
        DurableStep::Prepare.done();
        self.await_revision(answer.revision).await;
        answer.volume.ok_or_else(|| to_error(&self.node, &Status::internal("its answer has no volume")))
    }

    pub async fn commit(&self, request: proto::CommitRequest) -> Result<(), AgentError> {
        let answer = self.call(request.pool_id.clone(), DEADLINE, self.grpc.clone().commit(request)).await?;
        DurableStep::Commit.done();
        self.await_revision(answer.revision).await;
        Ok(())
    }

    pub async fn import(&self, request: proto::ImportRequest) -> Result<(), AgentError> {
        let answer = self.call(request.pool_id.clone(), DEADLINE, self.grpc.clone().import(request)).await?;
        DurableStep::Import.done();
        self.await_revision(answer.revision).await;
        Ok(())
    }

    pub async fn disown(&self, request: proto::DisownRequest) -> Result<(), AgentError> {
        let answer = self.call(request.pool_id.clone(), DEADLINE, self.grpc.clone().disown(request)).await?;
        DurableStep::Disown.done();
        self.await_revision(answer.revision).await;
        Ok(())
    }

    /// Growing a filesystem can take longer than other calls, so it has a `deadline` of its own.
    pub async fn expand(
        &self,
        request: proto::ExpandRequest,
        deadline: Option<Duration>,
    ) -> Result<proto::ExpandResponse, AgentError> {
        let deadline = deadline.unwrap_or(DEADLINE);
        let answer = self.call(request.pool_id.clone(), deadline, self.grpc.clone().expand(request)).await?;
        DurableStep::Expand.done();
        self.await_revision(answer.revision).await;
        Ok(answer)
    }

    pub async fn export(&self, request: proto::ExportRequest) -> Result<proto::ExportResponse, AgentError> {
        self.call(pool_of(&request.copy), DEADLINE, self.mover.clone().export(request)).await
    }

    pub async fn prepare_copy(&self, request: proto::PrepareCopyRequest) -> Result<(), AgentError> {
        self.change(DurableStep::PrepareCopy, pool_of(&request.copy), self.mover.clone().prepare_copy(request)).await
    }

    pub async fn fill(&self, request: proto::FillRequest) -> Result<proto::FillResponse, AgentError> {
        let step = if request.pass() == proto::Pass::Last { DurableStep::FillLast } else { DurableStep::Fill };
        let answer = self.call(pool_of(&request.copy), DEADLINE, self.mover.clone().fill(request)).await?;
        step.done();
        self.await_revision(answer.revision).await;
        Ok(answer)
    }

    pub async fn seal(&self, request: proto::SealRequest) -> Result<(), AgentError> {
        let step = if request.hand_over { DurableStep::HandOver } else { DurableStep::Seal };
        self.change(step, pool_of(&request.copy), self.mover.clone().seal(request)).await
    }

    pub async fn commit_copy(&self, request: proto::CommitCopyRequest) -> Result<(), AgentError> {
        self.change(DurableStep::CommitCopy, pool_of(&request.copy), self.mover.clone().commit_copy(request)).await
    }

    pub async fn abandon_copy(&self, request: proto::AbandonCopyRequest) -> Result<(), AgentError> {
        self.change(DurableStep::AbandonCopy, pool_of(&request.copy), self.mover.clone().abandon_copy(request)).await
    }

    pub async fn unseal(&self, request: proto::UnsealRequest) -> Result<(), AgentError> {
        self.change(DurableStep::Unseal, pool_of(&request.copy), self.mover.clone().unseal(request)).await
    }

    async fn change(
        &self,
        step: DurableStep,
        pool: String,
        call: impl Future<Output = Result<Response<proto::MoverResponse>, Status>>,
    ) -> Result<(), AgentError> {
        let answer = self.call(pool, DEADLINE, call).await?;
        step.done();
        self.await_revision(answer.revision).await;
        Ok(())
    }

    /// Starts or joins a wipe, and returns once the agent has recorded it.
    pub async fn begin_clean(&self, request: proto::CleanRequest) -> Result<(), AgentError> {
        self.call(request.pool_id.clone(), DEADLINE, self.grpc.clone().clean(request)).await?;
        DurableStep::DiscardCopy.done();
        Ok(())
    }

    /// Starts or joins a wipe, and follows it until it is complete or held up. The agent goes on by itself.
    pub async fn clean(&self, request: proto::CleanRequest) -> Result<WipeStatus, AgentError> {
        let mut stream = self.call(request.pool_id.clone(), DEADLINE, self.grpc.clone().clean(request)).await?;
        DurableStep::BeginWipe.done();
        loop {
            let Ok(message) = timeout(DEADLINE, stream.message()).await else { return Ok(WipeStatus::Running) };
            let Some(message) = message.map_err(|status| to_error(&self.node, &status))? else { break };
            match message.phase() {
                CleanPhase::Done => {
                    DurableStep::FinishWipe.done();
                    self.await_revision(message.revision).await;
                    return Ok(WipeStatus::Done);
                }
                CleanPhase::Waiting => return Ok(WipeStatus::Waiting(message.detail)),
                CleanPhase::Failed => return Ok(WipeStatus::Failed(message.detail)),
                CleanPhase::Job => return Ok(WipeStatus::NeedsJob(message.detail)),
                CleanPhase::Wiping | CleanPhase::Unspecified => {}
            }
        }
        Err(to_error(&self.node, &Status::unavailable("it stopped during the wipe, which resumes when it starts")))
    }

    async fn call<T>(
        &self,
        pool: String,
        deadline: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, AgentError> {
        let limit = self.call_limits.lock().entry(pool).or_insert_with(|| Semaphore::new(MAX_CALLS).into()).clone();
        let _permit = limit.acquire().await;
        let status = match timeout(deadline, Box::pin(call)).await {
            Ok(Ok(answer)) => return Ok(answer.into_inner()),
            Ok(Err(status)) => status,
            Err(_) => Status::deadline_exceeded(format!("no answer in {deadline:?}: check the node's disks")),
        };
        Err(to_error(&self.node, &status))
    }

    async fn await_revision(&self, revision: u64) {
        let is_seen = async { self.revision.lock().await.wait_for(|seen| *seen >= revision).await.is_ok() };
        timeout(DEADLINE, is_seen).await.ok();
    }
}
