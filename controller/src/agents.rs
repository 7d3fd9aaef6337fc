//! Calls to the agents.

use std::{collections::HashMap, error::Error, sync::Arc, time::Duration};

use berth_shared::{
    crash,
    proto::{self, CleanPhase, provisioner_client::ProvisionerClient},
    text,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use tonic::{Response, Status, Streaming, transport::Channel};

/// The deadline of a call, and of each message of a wipe.
const DEADLINE: Duration = Duration::from_secs(30);
/// Calls under way to one pool of one agent. Each has a limit of its own, so a slow one holds up no other.
const MAX_CALLS: usize = 32;

#[derive(Debug, thiserror::Error)]
#[error("the agent of node {node}: {}", describe(.status))]
pub struct AgentError {
    pub node: String,
    pub status: Status,
}

impl AgentError {
    /// The cause, without the node.
    pub fn words(&self) -> String {
        describe(&self.status)
    }
}

pub fn describe(status: &Status) -> String {
    status.source().map_or_else(|| status.message().into(), text::chain)
}

/// What holds up a wipe, in the agent's words.
#[derive(Debug, thiserror::Error)]
pub enum Hindrance {
    #[error("the wipe waits: {0}")]
    Waiting(String),
    #[error("the wipe failed, and will be tried again: {0}")]
    Failed(String),
    /// With the last Job's failure, if one failed.
    #[error("the wipe waits for a Job")]
    NeedsJob(String),
    /// The agent has had no news for a while, which a script may not give.
    #[error("the wipe goes on")]
    Silent,
}

/// One connection to one agent. A call returns only once the world shows its result, or the connection has ended.
pub struct Link {
    node: String,
    client: ProvisionerClient<Channel>,
    /// By pool ID. The calls that name no pool have the empty one.
    calls: Mutex<HashMap<String, Arc<Semaphore>>>,
    /// The revision of the agent's inventory that the world has.
    revision: watch::Receiver<u64>,
}

/// The live connections, by node.
#[derive(Default)]
pub struct Links(Mutex<HashMap<String, Arc<Link>>>);

impl Links {
    pub fn insert(&self, link: Arc<Link>) {
        self.0.lock().insert(link.node.clone(), link);
    }

    /// Returns whether there was one.
    pub fn remove(&self, node: &str) -> bool {
        self.0.lock().remove(node).is_some()
    }

    pub fn get(&self, node: &str) -> Result<Arc<Link>, AgentError> {
        let down = || AgentError { node: node.into(), status: Status::unavailable("not connected") };
        self.0.lock().get(node).cloned().ok_or_else(down)
    }
}

impl Link {
    pub fn new(node: String, channel: Channel, revision: watch::Receiver<u64>) -> Self {
        let client = ProvisionerClient::new(channel).max_decoding_message_size(proto::MAX_INVENTORY_BYTES);
        Self { node, client, calls: Mutex::default(), revision }
    }

    pub async fn configure(&self, request: proto::ConfigureRequest) -> Result<(), AgentError> {
        let answer = self.call(String::new(), self.client.clone().configure(request)).await?;
        self.caught_up(answer.revision).await;
        Ok(())
    }

    pub async fn watch(&self) -> Result<Streaming<proto::WatchResponse>, AgentError> {
        self.call(String::new(), self.client.clone().watch(proto::WatchRequest {})).await
    }

    fn fail(&self, status: Status) -> AgentError {
        AgentError { node: self.node.clone(), status }
    }

    async fn call<T>(
        &self,
        pool: String,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, AgentError> {
        self.call_within(pool, DEADLINE, call).await
    }

    async fn call_within<T>(
        &self,
        pool: String,
        limit: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, AgentError> {
        let calls = self.calls.lock().entry(pool).or_insert_with(|| Semaphore::new(MAX_CALLS).into()).clone();
        let _slot = calls.acquire().await;
        let late = |_| Err(Status::deadline_exceeded(format!("no answer in {limit:?}: check the node's disks")));
        timeout(limit, Box::pin(call)).await.unwrap_or_else(late).map(Response::into_inner).map_err(|s| self.fail(s))
    }

    async fn caught_up(&self, revision: u64) {
        timeout(DEADLINE, self.revision.clone().wait_for(|seen| *seen >= revision)).await.ok();
    }

    pub async fn prepare(&self, request: proto::PrepareRequest) -> Result<proto::Volume, AgentError> {
        let answer = self.call(request.pool_id.clone(), self.client.clone().prepare(request)).await?;
        crash::point("Prepare");
        self.caught_up(answer.revision).await;
        answer.volume.ok_or_else(|| self.fail(Status::internal("its answer has no volume")))
    }

    pub async fn commit(&self, request: proto::CommitRequest) -> Result<(), AgentError> {
        let answer = self.call(request.pool_id.clone(), self.client.clone().commit(request)).await?;
        crash::point("Commit");
        self.caught_up(answer.revision).await;
        Ok(())
    }

    pub async fn import(&self, request: proto::ImportRequest) -> Result<(), AgentError> {
        let answer = self.call(request.pool_id.clone(), self.client.clone().import(request)).await?;
        crash::point("Import");
        self.caught_up(answer.revision).await;
        Ok(())
    }

    pub async fn disown(&self, request: proto::DisownRequest) -> Result<(), AgentError> {
        let answer = self.call(request.pool_id.clone(), self.client.clone().disown(request)).await?;
        crash::point("Disown");
        self.caught_up(answer.revision).await;
        Ok(())
    }

    /// Growing a filesystem needs a `limit` of its own.
    pub async fn expand(
        &self,
        request: proto::ExpandRequest,
        limit: Option<Duration>,
    ) -> Result<proto::ExpandResponse, AgentError> {
        let answer = self
            .call_within(request.pool_id.clone(), limit.unwrap_or(DEADLINE), self.client.clone().expand(request))
            .await?;
        crash::point("Expand");
        self.caught_up(answer.revision).await;
        Ok(answer)
    }

    /// Follows a wipe. Returns nothing once the volume is clean, or else what holds the wipe up; the agent goes on.
    pub async fn clean(&self, request: proto::CleanRequest) -> Result<Option<Hindrance>, AgentError> {
        let mut stream = self.call(request.pool_id.clone(), self.client.clone().clean(request)).await?;
        crash::point("Clean begins");
        loop {
            let Ok(message) = timeout(DEADLINE, stream.message()).await else { return Ok(Some(Hindrance::Silent)) };
            let Some(message) = message.map_err(|status| self.fail(status))? else { break };
            match message.phase() {
                CleanPhase::Done => {
                    crash::point("Clean ends");
                    self.caught_up(message.revision).await;
                    return Ok(None);
                }
                CleanPhase::Waiting => return Ok(Some(Hindrance::Waiting(message.detail))),
                CleanPhase::Failed => return Ok(Some(Hindrance::Failed(message.detail))),
                CleanPhase::Job => return Ok(Some(Hindrance::NeedsJob(message.detail))),
                CleanPhase::Wiping | CleanPhase::Unspecified => {}
            }
        }
        Err(self.fail(Status::unavailable("it stopped during the wipe, which resumes when it starts")))
    }
}
