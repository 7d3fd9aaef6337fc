//! A connector whose gRPC calls go to the simulation, and not to a socket.

use std::{net::IpAddr, sync::Arc};

use berth_controller::testing::{AgentConnector, AgentTransport, ConnectError};
use berth_shared::proto::{
    self,
    mover_server::{Mover, MoverServer},
    provisioner_server::{Provisioner, ProvisionerServer},
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::oneshot;
use tonic::{Request, Response, Status, service::Routes};
use tower::ServiceExt;

#[derive(Clone, Debug, strum::IntoStaticStr)]
pub enum Call {
    Watch,
    Configure(proto::ConfigureRequest),
    Prepare(proto::PrepareRequest),
    Commit(proto::CommitRequest),
    Expand(proto::ExpandRequest),
    Import(proto::ImportRequest),
    Disown(proto::DisownRequest),
    Clean(proto::CleanRequest),
    Export(proto::ExportRequest),
    PrepareCopy(proto::PrepareCopyRequest),
    Fill(proto::FillRequest),
    Seal(proto::SealRequest),
    CommitCopy(proto::CommitCopyRequest),
    AbandonCopy(proto::AbandonCopyRequest),
    Unseal(proto::UnsealRequest),
}

impl Call {
    /// Empty for a call that is not about one volume.
    pub fn volume_id(&self) -> &str {
        match self {
            Self::Watch | Self::Configure(_) => "",
            Self::Prepare(proto::PrepareRequest { volume_id, .. })
            | Self::Commit(proto::CommitRequest { volume_id, .. })
            | Self::Expand(proto::ExpandRequest { volume_id, .. })
            | Self::Import(proto::ImportRequest { volume_id, .. })
            | Self::Disown(proto::DisownRequest { volume_id, .. })
            | Self::Clean(proto::CleanRequest { volume_id, .. }) => volume_id,
            Self::Export(proto::ExportRequest { copy, .. })
            | Self::PrepareCopy(proto::PrepareCopyRequest { copy, .. })
            | Self::Fill(proto::FillRequest { copy, .. })
            | Self::Seal(proto::SealRequest { copy, .. })
            | Self::CommitCopy(proto::CommitCopyRequest { copy, .. })
            | Self::AbandonCopy(proto::AbandonCopyRequest { copy })
            | Self::Unseal(proto::UnsealRequest { copy, .. }) => &copy.as_ref().unwrap().volume_id,
        }
    }
}

/// The response to a call, of the type that its method returns.
pub type Reply = Result<Box<dyn std::any::Any + Send>, Status>;

pub type Messages<T> = BoxStream<'static, Result<T, Status>>;

/// A call that waits for its reply. Dropping it resets the connection.
pub struct Exchange {
    pub address: IpAddr,
    pub call: Call,
    pub respond: oneshot::Sender<Reply>,
}

type SendCall = Arc<dyn Fn(Exchange) + Send + Sync>;

/// Passes each call to this function.
pub struct Connector(pub SendCall);

#[tonic::async_trait]
impl AgentConnector for Connector {
    async fn connect(&self, address: IpAddr) -> Result<AgentTransport, ConnectError> {
        let proxy = || Proxy { address, send: self.0.clone() };
        let server = Routes::new(ProvisionerServer::new(proxy())).add_service(MoverServer::new(proxy()));
        Ok(AgentTransport::new(ServiceExt::<http::Request<tonic::body::Body>>::map_err(server, |never| match never {})))
    }
}

struct Proxy {
    address: IpAddr,
    send: SendCall,
}

type Returns<T> = Result<Response<T>, Status>;

impl Proxy {
    async fn forward<T: 'static>(&self, call: Call) -> Returns<T> {
        let (respond, reply) = oneshot::channel();
        (self.send)(Exchange { address: self.address, call, respond });
        let reply = reply.await.map_err(|_| Status::unavailable("connection reset"))??;
        Ok(Response::new(*reply.downcast().unwrap()))
    }
}

#[tonic::async_trait]
impl Provisioner for Proxy {
    type WatchStream = Messages<proto::WatchResponse>;
    type CleanStream = Messages<proto::CleanResponse>;

    async fn get_info(&self, _: Request<proto::GetInfoRequest>) -> Returns<proto::Info> {
        unreachable!("the controller gets the inventory from Watch")
    }

    async fn watch(&self, _: Request<proto::WatchRequest>) -> Returns<Self::WatchStream> {
        self.forward(Call::Watch).await
    }

    async fn configure(&self, request: Request<proto::ConfigureRequest>) -> Returns<proto::ConfigureResponse> {
        self.forward(Call::Configure(request.into_inner())).await
    }

    async fn prepare(&self, request: Request<proto::PrepareRequest>) -> Returns<proto::PrepareResponse> {
        self.forward(Call::Prepare(request.into_inner())).await
    }

    async fn commit(&self, request: Request<proto::CommitRequest>) -> Returns<proto::CommitResponse> {
        self.forward(Call::Commit(request.into_inner())).await
    }

    async fn expand(&self, request: Request<proto::ExpandRequest>) -> Returns<proto::ExpandResponse> {
        self.forward(Call::Expand(request.into_inner())).await
    }

    async fn import(&self, request: Request<proto::ImportRequest>) -> Returns<proto::ImportResponse> {
        self.forward(Call::Import(request.into_inner())).await
    }

    async fn disown(&self, request: Request<proto::DisownRequest>) -> Returns<proto::DisownResponse> {
        self.forward(Call::Disown(request.into_inner())).await
    }

    /// The reply is the wipe's last message.
    async fn clean(&self, request: Request<proto::CleanRequest>) -> Returns<Self::CleanStream> {
        let last = self.forward(Call::Clean(request.into_inner())).await?;
        Ok(last.map(|last| stream::iter([Ok(last)]).boxed()))
    }
}

#[tonic::async_trait]
impl Mover for Proxy {
    async fn export(&self, request: Request<proto::ExportRequest>) -> Returns<proto::ExportResponse> {
        self.forward(Call::Export(request.into_inner())).await
    }

    async fn prepare_copy(&self, request: Request<proto::PrepareCopyRequest>) -> Returns<proto::MoverResponse> {
        self.forward(Call::PrepareCopy(request.into_inner())).await
    }

    async fn fill(&self, request: Request<proto::FillRequest>) -> Returns<proto::FillResponse> {
        self.forward(Call::Fill(request.into_inner())).await
    }

    async fn seal(&self, request: Request<proto::SealRequest>) -> Returns<proto::MoverResponse> {
        self.forward(Call::Seal(request.into_inner())).await
    }

    async fn commit_copy(&self, request: Request<proto::CommitCopyRequest>) -> Returns<proto::MoverResponse> {
        self.forward(Call::CommitCopy(request.into_inner())).await
    }

    async fn abandon_copy(&self, request: Request<proto::AbandonCopyRequest>) -> Returns<proto::MoverResponse> {
        self.forward(Call::AbandonCopy(request.into_inner())).await
    }

    async fn unseal(&self, request: Request<proto::UnsealRequest>) -> Returns<proto::MoverResponse> {
        self.forward(Call::Unseal(request.into_inner())).await
    }
}
