//! Prints Berth's CustomResourceDefinitions, as the chart holds them.

use berth_controller::api::{LocalStorage, LocalVolumeMove};
use kube::CustomResourceExt;

fn main() -> anyhow::Result<()> {
    println!("# Generated from controller/api by `make generate`.");
    print!("{}", serde_saphyr::to_string(&LocalStorage::crd())?);
    print!("---\n{}", serde_saphyr::to_string(&LocalVolumeMove::crd())?);
    Ok(())
}
