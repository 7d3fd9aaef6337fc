//! The gRPC endpoints.

mod configure_request;
pub mod listeners;
mod requests;
pub mod service;
