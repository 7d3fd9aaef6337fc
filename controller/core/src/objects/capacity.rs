//! CSIStorageCapacity objects.

use berth_shared::bytes::Bytes;
use k8s_openapi::{api::storage::v1::CSIStorageCapacity, apimachinery::pkg::api::resource::Quantity};

use super::metadata::annotation;
use berth_api::names;

/// The free space that the scheduler is told one node has for one class.
#[derive(Clone, Debug, PartialEq)]
pub struct Capacity {
    pub node: String,
    pub total: Bytes,
    pub largest: Bytes,
}

impl Capacity {
    pub fn from_object(object: CSIStorageCapacity) -> Self {
        let bytes =
            |quantity: Option<Quantity>| quantity.and_then(|quantity| quantity.0.parse().ok()).unwrap_or_default();
        Self {
            node: annotation(&object.metadata, names::NODE).unwrap_or_default().into(),
            total: bytes(object.capacity),
            largest: bytes(object.maximum_volume_size),
        }
    }
}
