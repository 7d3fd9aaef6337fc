//! Berth, installed from its chart and images, on a real cluster of three nodes: `make test SUITE=cluster`.

mod adoption;
mod api;
mod bay;
mod benchmarks;
mod capacity;
mod chaos;
mod cleanup;
mod control_plane;
mod crashes;
mod disk;
mod disks;
mod expansion;
mod faults;
mod hangs;
mod imports;
mod life;
#[path = "../loops.rs"]
mod loops;
mod lost_disks;
mod lost_nodes;
mod monitoring;
mod objects;
mod offline;
mod plugin;
mod release;
mod saving;
mod scene;
mod shared_ids;
mod spreading;
mod storage;
#[path = "../support.rs"]
mod support;
mod unmounting;
mod unreadable;
mod upgrade;
