//! Requests to the API server: bounded in number and in time.

use std::{
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Client, Resource, api::ListParams};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use crate::decode::{Decoded, Object, Unreadable, list_page};

/// Each request under way takes a connection of its own.
const MAX_REQUESTS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the API server answered {code}: {message}")]
    Answered { code: u16, message: String },
    #[error("the API server did not answer in {0:?}")]
    TimedOut(Duration),
    #[error("cannot reach the API server")]
    Unreachable(#[source] kube::Error),
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
}

impl ApiError {
    pub fn has_code(&self, wanted: u16) -> bool {
        matches!(self, Self::Answered { code, .. } if *code == wanted)
    }

    /// Whether the object has changed or gone since it was read, which a watch is about to show.
    pub fn is_stale(&self) -> bool {
        self.has_code(404) || self.has_code(409)
    }

    /// Whether the server judged the request and turned it down. After any other failure it may have taken effect.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Answered { code: 400..=499, .. }) && !self.has_code(408) && !self.has_code(429)
    }
}

#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
    timeout: Duration,
    lane: Arc<Lane>,
}

struct Lane {
    requests: Semaphore,
    used: Mutex<Instant>,
}

impl Lane {
    fn new() -> Arc<Self> {
        Arc::new(Self { requests: Semaphore::new(MAX_REQUESTS), used: Mutex::new(Instant::now()) })
    }
}

impl Kubernetes {
    pub async fn connect(timeout: Duration) -> anyhow::Result<Self> {
        let mut config = kube::Config::infer().await?;
        // A hidden retry could turn a timeout into what looks like a refusal.
        config.default_retry = false;
        Ok(Self { client: config.try_into()?, timeout, lane: Lane::new() })
    }

    /// A handle whose requests do not queue behind this one's.
    pub fn own_lane(&self) -> Self {
        Self { lane: Lane::new(), ..self.clone() }
    }

    /// How long ago the last request of this lane was sent.
    pub fn idle_for(&self) -> Duration {
        self.lane.used.lock().elapsed()
    }

    pub fn all<K: Object>(&self) -> Api<Decoded<K>> {
        Api::all(self.client.clone())
    }

    pub fn within<K: Object + Resource<Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<Decoded<K>> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The object, or nothing if there is none. One that cannot be read is an error.
    pub async fn get<K: Object>(&self, api: &Api<Decoded<K>>, name: &str) -> Result<Option<K>, ApiError> {
        Ok(self.send(api.get_opt(name)).await?.map(Decoded::readable).transpose()?)
    }

    /// The objects that pass a test. The others are dropped as they arrive.
    pub async fn find<K: Object>(
        &self,
        api: &Api<Decoded<K>>,
        params: &ListParams,
        passes: impl Fn(&Decoded<K>) -> bool,
    ) -> Result<Vec<K>, ApiError> {
        let mut found = Vec::new();
        self.send(list_page(api, params, |object| found.extend(passes(&object).then_some(object.object)))).await?;
        Ok(found)
    }

    pub async fn send<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        let _slot = self.lane.requests.acquire().await;
        *self.lane.used.lock() = Instant::now();
        match timeout(self.timeout, Box::pin(request)).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(ApiError::Answered { code: status.code, message: status.message }),
            Ok(Err(error)) => Err(ApiError::Unreachable(error)),
            Err(_) => Err(ApiError::TimedOut(self.timeout)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_never_a_refusal() {
        let answered = |code| ApiError::Answered { code, message: String::new() };
        assert!([400, 403, 422].map(answered).iter().all(ApiError::is_refusal));
        assert!(![408, 429, 500, 503, 504].map(answered).iter().any(ApiError::is_refusal));
        assert!(!ApiError::TimedOut(Duration::ZERO).is_refusal());
    }
}
