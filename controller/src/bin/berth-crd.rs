//! Prints the CustomResourceDefinition of `LocalStorage`, as the chart holds it.

use kube::CustomResourceExt;

fn main() -> anyhow::Result<()> {
    println!("# Generated from controller/api by `make generate`.");
    print!("{}", serde_saphyr::to_string(&berth_controller::api::LocalStorage::crd())?);
    Ok(())
}
