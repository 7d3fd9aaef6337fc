//! The real agent on real filesystems, called as the controller calls it. It needs root, and mount and network
//! namespaces of its own: `make test SUITE=agent`.

mod access;
mod benchmarks;
mod crashes;
mod devices;
mod images;
#[path = "../loops.rs"]
mod loops;
mod methods;
mod node;
mod pools;
mod quotas;
mod rack;
mod release;
mod space;
#[path = "../support.rs"]
mod support;
mod volumes;
mod wipes;
