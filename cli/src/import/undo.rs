//! Giving imported volumes and classes back.

use anyhow::{Context, ensure};
use berth_controller::api::{
    LocalStorage,
    names::{self, PROVISIONER, import, k8s},
};
use k8s_openapi::{
    api::{core::v1::PersistentVolume, storage::v1::StorageClass},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
};
use serde_json::{Map, Value, json};

use super::{
    apply::await_answer,
    origin::Origin,
    plan::{Step, Volume},
};
use crate::{
    Finding,
    cluster::{Cluster, get, get_opt},
    options::{Care, Only, Source},
    output::{self, say},
    picture::Picture,
};

pub async fn run(cluster: &Cluster, source: Source, care: Care) -> anyhow::Result<Finding> {
    let (picture, format) = (Picture::take(cluster, &Only { node: None }).await?, cluster.options.output);
    let storages =
        Vec::from_iter(picture.world.storages.values().filter(|storage| Origin::of(&***storage, source).is_some()));
    let pvs = cluster
        .list_whole(|pv: &PersistentVolume| Origin::of(pv, source).is_some())
        .await?
        .into_iter()
        .filter(|pv| Origin::of(pv, source).is_some());
    let volumes = Vec::from_iter(pvs.map(|pv| Volume::new(pv, &picture, Step::GiveBack)));
    let names = Vec::from_iter(storages.iter().map(|storage| storage.name_any()));
    if !output::for_programs(format, &json!({"storages": names, "volumes": volumes}))? {
        names
            .iter()
            .try_for_each(|name| say(format!("LocalStorage {name} is deleted, and its old class restored.")))?;
        output::table(format, &volumes)?;
    }
    if volumes.is_empty() && storages.is_empty() {
        output::remark("Nothing is imported from there.");
        return Ok(Finding::Fine);
    }
    // The old provisioner would wipe these, or offer their disks.
    if let Some(volume) = volumes.iter().find(|volume| {
        volume.phase() != "Bound"
            && volume.pv.annotations().get(names::IMPORT).is_some_and(|state| state == import::DONE)
    }) {
        anyhow::bail!(
            "{} is not bound: wait for its wipe, undelete it, or delete its PersistentVolume first",
            volume.name
        );
    }
    let is_berths = |(_, pool): &(&String, &berth_shared::proto::Pool)| {
        let is_given_back = |volume: &Volume| volume.pv.annotations().get(names::POOL_ID) == Some(&pool.id);
        source == Source::Static
            && names.contains(&pool.storage)
            && pool.volume_count > 0
            && !volumes.iter().any(is_given_back)
    };
    let check_disks = |picture: &Picture| match picture.pools().find(is_berths) {
        Some((node, pool)) => Err(anyhow::anyhow!(
            "{} on node {node} holds a volume of Berth's: do not start the static provisioner, which would offer it, until that is deleted",
            pool.path
        )),
        None => Ok(()),
    };
    check_disks(&picture)?;
    ensure!(picture.completeness() == Finding::Fine, "every agent must answer");
    if !care.confirm("Give these back? The old provisioner then decides when they are wiped.")? {
        return Ok(Finding::Fine);
    }

    for volume in volumes
        .iter()
        .filter(|volume| volume.pv.annotations().get(names::IMPORT).is_none_or(|state| state != import::UNDONE))
    {
        let metadata =
            json!({"resourceVersion": volume.pv.resource_version(), "annotations": {names::IMPORT: import::UNWANTED}});
        cluster.patch::<PersistentVolume>(&volume.name, json!({"metadata": metadata})).await?;
    }
    for volume in &volumes {
        await_answer(cluster, &volume.name, import::UNDONE).await?;
    }
    // For as long as Berth offers a disk, its PersistentVolume must go on naming it.
    for storage in storages {
        retire(cluster, &picture, storage, source).await?;
    }
    check_disks(&Picture::take(cluster, &Only { node: None }).await?)?;
    for volume in &volumes {
        restore(cluster, &volume.name, source).await?;
    }
    output::remark("The import is undone. Start the old provisioner again.");
    Ok(Finding::Fine)
}

async fn retire(cluster: &Cluster, picture: &Picture, storage: &LocalStorage, source: Source) -> anyhow::Result<()> {
    let (classes, name) = (cluster.all::<StorageClass>(), storage.name_any());
    if let Some(old) = Origin::of(storage, source).and_then(|origin| origin.class) {
        // The controller makes its own anew as soon as it can.
        let is_restored = async || {
            match get_opt(&classes, &name).await? {
                Some(class) if class.provisioner != PROVISIONER => return Ok(Some(())),
                Some(class) => cluster.delete(&class).await?,
                None => {}
            }
            match classes.create(&PostParams::default(), &old.clone().into()).await {
                Err(kube::Error::Api(status)) if status.code == 409 => Ok(None),
                created => Ok(Some(created.map(drop)?)),
            }
        };
        cluster.until(&format!("the class {name} is restored"), is_restored).await?;
    }
    for (node, _) in picture
        .world
        .nodes
        .iter()
        .filter(|(_, node)| node.cordoned_pools.iter().any(|path| storage.spec.local_path.contains(path)))
    {
        cluster
            .edit_node_list(node, names::CORDON, |list| list.retain(|path| !storage.spec.local_path.contains(path)))
            .await?;
    }
    cluster.all::<LocalStorage>().delete(&name, &Default::default()).await?;
    for node in picture.inventories.keys() {
        let has_let_go = async || {
            let info = picture.inventory(cluster, node).await?;
            Ok(info.pools.iter().chain(&info.devices).all(|pool| !pool.offered || pool.storage != name).then_some(()))
        };
        cluster.until(&format!("node {node} no longer offers {name}"), has_let_go).await?;
    }
    Ok(())
}

/// A reference to an owner that is gone would have the PersistentVolume deleted.
async fn exists(cluster: &Cluster, owner: &OwnerReference) -> anyhow::Result<bool> {
    let (group, version) = owner.api_version.rsplit_once('/').unwrap_or(("", &owner.api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &owner.kind));
    let found = Api::<DynamicObject>::all_with(cluster.client.clone(), &resource).get_opt(&owner.name).await?;
    Ok(found
        .is_some_and(|found| found.uid().as_ref() == Some(&owner.uid) && found.metadata.deletion_timestamp.is_none()))
}

async fn restore(cluster: &Cluster, name: &str, source: Source) -> anyhow::Result<()> {
    let pv = get(&cluster.all::<PersistentVolume>(), name).await?;
    let origin =
        Origin::of(&pv, source).with_context(|| format!("{name} has lost its annotation {}", names::IMPORTED_FROM))?;
    let mut owners = Vec::new();
    for owner in origin.owner_references {
        match exists(cluster, &owner).await? {
            true => owners.push(owner),
            false => output::remark(format!(
                "{name} does not get its owner {} {} back, which is gone.",
                owner.kind, owner.name
            )),
        }
    }
    let own = pv.annotations().keys().filter(|key| key.starts_with("storage.berth.dev/") && *key != names::KEEP);
    let mut annotations: Map<_, _> = own.map(|key| (key.clone(), Value::Null)).collect();
    annotations.insert(k8s::PROVISIONED_BY.into(), json!(origin.provisioner));
    let finalizers = Vec::from_iter(
        pv.finalizers().iter().filter(|finalizer| *finalizer != names::FINALIZER).chain(&origin.finalizers),
    );
    let metadata = json!({"resourceVersion": pv.resource_version(), "annotations": annotations, "finalizers": finalizers, "ownerReferences": owners});
    cluster.patch::<PersistentVolume>(name, json!({"metadata": metadata})).await
}
