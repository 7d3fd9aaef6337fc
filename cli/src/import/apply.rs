//! Carrying out an import. Each step can be repeated, and the classes change hands last, so that Berth places nothing
//! before it knows every volume.

use std::path::Path;

use anyhow::{Context, ensure};
use berth_controller::api::{
    LocalStorage,
    names::{self, PROVISIONER, import, k8s},
};
use berth_shared::{
    ids::{PoolId, VolumeId},
    proto::Pool,
};
use k8s_openapi::api::{
    core::v1::{Event, PersistentVolume},
    storage::v1::StorageClass,
};
use kube::{
    ResourceExt,
    api::{ListParams, ObjectMeta, PostParams},
};
use serde_json::json;

use super::{
    arango,
    conversion::Storage,
    manifest,
    origin::Origin,
    plan::{Step, Volume},
};
use crate::{
    cluster::{Cluster, get, get_opt},
    options::Source,
    picture::Picture,
};

pub struct Importer<'a> {
    pub cluster: &'a Cluster,
    pub picture: &'a Picture,
    pub source: Source,
    pub storages: &'a [Storage],
    pub volumes: &'a [Volume],
}

impl Importer<'_> {
    pub async fn run(&self) -> anyhow::Result<()> {
        let with = |step| self.volumes.iter().filter(move |volume| volume.step == step);
        let is_disk = |volume: &&Volume| self.source == Source::Static && !self.has_devices(volume);
        for volume in with(Step::Delete) {
            self.cluster.delete(&volume.pv).await?;
        }
        // An agent must know that a disk is spoken for before it is told to offer it.
        for volume in with(Step::Import).filter(is_disk) {
            let id = PoolId::for_import(&VolumeId::for_pv(&volume.name));
            self.mark(volume, id.as_str(), &volume.path, "Dedicated").await?;
            self.await_pool(volume, |pool| pool.id == id.as_str()).await?;
        }
        for storage in self.storages {
            self.declare(storage).await?;
        }
        for volume in with(Step::Import).filter(|volume| !is_disk(volume)) {
            let pool = self
                .await_pool(volume, |pool| !pool.id.is_empty() && Path::new(&volume.path).starts_with(&pool.path))
                .await?;
            self.mark(volume, &pool.id, &pool.path, &format!("{:?}", pool.layout())).await?;
        }
        for volume in with(Step::Import) {
            await_answer(self.cluster, &volume.name, import::DONE).await?;
        }
        for storage in self.storages {
            let classes = self.cluster.all::<StorageClass>();
            let is_berths = async || match get_opt(&classes, &storage.name).await? {
                Some(class) if class.provisioner != PROVISIONER => self.cluster.delete(&class).await.map(|()| None),
                class => Ok(class),
            };
            self.cluster.until(&format!("the class {} is Berth's", storage.name), is_berths).await?;
        }
        Ok(())
    }

    fn has_devices(&self, volume: &Volume) -> bool {
        self.storages.iter().any(|storage| storage.name == volume.storage && storage.has_devices())
    }

    async fn await_pool(&self, volume: &Volume, is_meant: impl Fn(&Pool) -> bool) -> anyhow::Result<Pool> {
        let look = async || {
            let info = self.picture.inventory(self.cluster, &volume.node).await?;
            Ok(info.pools.into_iter().chain(info.devices).filter(&is_meant).max_by_key(|pool| pool.path.len()))
        };
        self.cluster.until(&format!("node {} has the pool of {}", volume.node, volume.path), look).await
    }

    async fn declare(&self, storage: &Storage) -> anyhow::Result<()> {
        let (classes, name) = (self.cluster.all::<StorageClass>(), &storage.name);
        if self.picture.world.storages.contains_key(name) {
            return Ok(());
        }
        let class = storage.old_class.clone().map(|class| {
            let ObjectMeta { name, labels, annotations, .. } = class.metadata.clone();
            StorageClass { metadata: ObjectMeta { name, labels, annotations, ..Default::default() }, ..class }
        });
        if get_opt(&classes, name).await?.is_none() {
            let metadata = json!({"name": name, "annotations": {names::IMPORT: import::WANTED}});
            let placeholder = json!({"metadata": metadata, "provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"});
            classes
                .create(&PostParams::default(), &serde_json::from_value::<StorageClass>(placeholder)?.into())
                .await?;
        }
        for node in self.picture.world.nodes.keys().filter(|_| !storage.paths_by_node.is_empty()) {
            let own = storage.paths_by_node.get(&Some(node.clone())).or(storage.paths_by_node.get(&None));
            let lacking =
                Vec::from_iter(storage.paths.iter().filter(|path| own.is_none_or(|own| !own.contains(path))).cloned());
            if !lacking.is_empty() {
                self.cluster.edit_node_list(node, names::CORDON, |list| list.extend(lacking.clone())).await?;
            }
        }
        let mut object: LocalStorage = serde_json::from_value(manifest(storage))?;
        object
            .annotations_mut()
            .insert(names::IMPORTED_FROM.into(), json!(Origin { class, ..Origin::new(self.source) }).to_string());
        self.cluster
            .all::<LocalStorage>()
            .create(&PostParams::default(), &object.into())
            .await
            .with_context(|| format!("cannot create LocalStorage {name}"))?;
        Ok(())
    }

    /// One write takes the PersistentVolume from its old provisioner, and from all that could collect it.
    async fn mark(&self, volume: &Volume, pool_id: &str, pool_path: &str, layout: &str) -> anyhow::Result<()> {
        let pv = get(&self.cluster.all::<PersistentVolume>(), &volume.name).await?;
        if pv.annotations().contains_key(names::IMPORT) {
            return Ok(());
        }
        let is_same =
            pv.uid() == volume.pv.uid() && pv.status == volume.pv.status && pv.metadata.deletion_timestamp.is_none();
        ensure!(is_same, "{} has changed meanwhile: repeat the import", volume.name);
        let (theirs, mut finalizers): (Vec<_>, Vec<_>) = pv.finalizers().iter().cloned().partition(|finalizer| {
            [arango::FINALIZER, "external-provisioner.volume.kubernetes.io/finalizer"].contains(&finalizer.as_str())
        });
        finalizers.push(names::FINALIZER.into());
        let origin = Origin {
            provisioner: pv.annotations().get(k8s::PROVISIONED_BY).cloned(),
            owner_references: pv.owner_references().into(),
            finalizers: theirs,
            ..Origin::new(self.source)
        };
        let annotations = json!({
            k8s::PROVISIONED_BY: PROVISIONER,
            names::IMPORT: import::WANTED,
            names::IMPORTED_FROM: json!(origin).to_string(),
            names::STORAGE: volume.storage,
            names::NODE: volume.node,
            names::POOL_ID: pool_id,
            names::POOL_PATH: pool_path,
            names::LAYOUT: layout,
            names::SIZE_ENFORCED: (layout != "Directory").to_string(),
        });
        let metadata = json!({"resourceVersion": pv.resource_version(), "annotations": annotations, "finalizers": finalizers, "ownerReferences": null});
        self.cluster.patch::<PersistentVolume>(&volume.name, json!({"metadata": metadata})).await
    }
}

/// Waits for the controller to put an import in this state, and otherwise fails with its last Event.
pub async fn await_answer(cluster: &Cluster, name: &str, state: &str) -> anyhow::Result<PersistentVolume> {
    let look = async || {
        Ok(Some(get(&cluster.all::<PersistentVolume>(), name).await?)
            .filter(|pv| pv.annotations().get(names::IMPORT).is_some_and(|now| now == state)))
    };
    let error = match cluster.until(&format!("the import of {name} is {state}"), look).await {
        Ok(pv) => return Ok(pv),
        Err(error) => error,
    };
    let events = cluster
        .list::<Event>(ListParams::default().fields(&format!("involvedObject.name={name},reason=VolumeFailedImport")))
        .await?;
    Err(events
        .into_iter()
        .filter_map(|event| event.message)
        .next_back()
        .map_or(error, |why| anyhow::anyhow!("{name}: {why}")))
}
