//! The gRPC endpoints.

mod configure_request;
pub mod listeners;
pub mod mover;
mod requests;
pub mod service;
pub mod transfer;
