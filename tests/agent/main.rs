//! The real agent on real filesystems, called as the controller calls it. It needs root, and mount and network
//! namespaces of its own: `make test SUITE=agent`.

mod access;
mod benchmarks;
mod crashes;
mod damage;
mod devices;
mod hangs;
mod identity;
mod idle;
mod images;
#[path = "../loops.rs"]
mod loops;
mod many_images;
mod methods;
mod node;
mod pools;
mod power;
mod quotas;
mod rack;
mod release;
mod sharing;
mod space;
mod stale_requests;
#[path = "../support.rs"]
mod support;
mod volumes;
mod wipes;
