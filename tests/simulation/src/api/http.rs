//! A Kubernetes client whose requests go to the model, and not to a socket.

use std::{convert::Infallible, io, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use kube::{Client, client::Body};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{request::Request, server::Answer};

/// A request that waits for its response. Dropping it resets the connection.
pub struct Exchange {
    pub request: Request,
    pub respond: oneshot::Sender<Response>,
}

pub enum Response {
    Single(Answer),
    /// The lines of a watch.
    Stream(mpsc::UnboundedReceiver<Bytes>),
}

/// A client that passes each request to `send`. It must be made in a Tokio runtime.
pub fn client(send: impl Fn(Exchange) + Send + Sync + 'static) -> Client {
    let send = Arc::new(send);
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let send = send.clone();
        async move {
            let (head, body) = request.into_parts();
            let request = Request::parse(&head, &body.collect_bytes().await.unwrap());
            let (respond, response) = oneshot::channel();
            send(Exchange { request, respond });
            let whole = |json: String| stream::iter([Bytes::from(json)]).boxed();
            let (code, chunks) = match response.await.map_err(|_| io::ErrorKind::ConnectionReset)? {
                Response::Single(Ok(object)) => (200, whole(object.to_string())),
                Response::Single(Err(refusal)) => (refusal.code(), whole(refusal.to_status().to_string())),
                Response::Stream(lines) => (200, UnboundedReceiverStream::new(lines).boxed()),
            };
            let body = StreamBody::new(chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))));
            io::Result::Ok(http::Response::builder().status(code).body(body).unwrap())
        }
    });
    Client::new(service, "default")
}
