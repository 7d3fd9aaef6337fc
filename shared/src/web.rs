//! The HTTP endpoints of a daemon: `/healthz`, `/readyz` and `/metrics`.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Listens on one address, or on every one: of both families, or of IPv4 alone where the kernel has no IPv6.
pub async fn listen(address: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    if let Some(address) = address {
        return TcpListener::bind((address, port)).await;
    }
    let addresses = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
    TcpListener::bind(addresses.as_slice()).await
}

/// Serves until dropped. `readiness` returns why the daemon is not ready, if it is not.
pub async fn serve(
    listener: TcpListener,
    metrics: Registry,
    readiness: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static,
) -> io::Result<()> {
    let metrics = Arc::new(metrics);
    let ready = async move || readiness().map(|()| "ok\n").map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why));
    let scrape = async move || {
        let mut text = String::new();
        let encoded = encode(&mut text, &metrics).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        encoded.map(|()| ([(CONTENT_TYPE, OPENMETRICS)], text))
    };
    let routes =
        Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready)).route("/metrics", get(scrape));
    axum::serve(listener, routes).await
}
