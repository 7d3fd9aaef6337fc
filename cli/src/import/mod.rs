//! `import`: from another provisioner's configuration to a plan, and from the plan to the cluster.

mod apply;
mod arango;
mod conversion;
mod documents;
mod local_path;
mod origin;
mod plan;
mod static_provisioner;
#[cfg(test)]
mod tests;
mod undo;

use anyhow::{Context, bail, ensure};
use berth_controller::api::names;
use conversion::{Conversion, Storage};
use k8s_openapi::api::{core::v1::ConfigMap, storage::v1::StorageClass};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use origin::Origin;
use plan::{Step, Volume};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    Finding,
    cluster::Cluster,
    options::{Care, Common, Format, Import, Only, Source},
    output::{self, raw, remark, say},
    picture::Picture,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Plan<'a> {
    storages: Vec<Value>,
    helm_values: Value,
    notes: Vec<&'a String>,
    volumes: &'a [Volume],
    /// What must be done before `--apply`.
    obstacles: Vec<String>,
}

fn manifest(storage: &Storage) -> Value {
    json!({"apiVersion": "storage.berth.dev/v1", "kind": "LocalStorage", "metadata": {"name": storage.name}, "spec": storage.spec})
}

/// Of two classes of one name, the earlier counts.
fn convert(options: &Import, objects: &[Value], mut classes: Vec<StorageClass>) -> anyhow::Result<Conversion> {
    for class in documents::of_kind(objects, "StorageClass") {
        let class: StorageClass = documents::embedded("a StorageClass", class)?;
        classes.extend(classes.iter().all(|known| known.name_any() != class.name_any()).then_some(class));
    }
    match options.source {
        Source::LocalPath => local_path::convert(objects, &classes),
        Source::Static => static_provisioner::convert(objects, &classes, &options.devices),
        Source::Arango => arango::convert(objects, &classes),
    }
}

async fn configuration(cluster: &Cluster, options: &Import) -> anyhow::Result<Vec<Value>> {
    if let Some(name) = &options.config_map {
        let (namespace, name) = name.split_once('/').unwrap_or((cluster.namespace(), name));
        let found = crate::cluster::get(&cluster.within::<ConfigMap>(namespace), name).await;
        return Ok(vec![json!(found.context("cannot read the ConfigMap")?)]);
    }
    if options.source != Source::Arango {
        let maps = cluster.list::<ConfigMap>(ListParams::default()).await?;
        // Many programs have a config.json.
        let is_likely = |map: &&ConfigMap| {
            let mut data = map.data.iter().flatten();
            data.any(|(key, text)| {
                key == "storageClassMap"
                    || key == "config.json"
                        && ["nodePathMap", "sharedFileSystemPath"].iter().any(|word| text.contains(word))
            })
        };
        return Ok(maps.iter().filter(is_likely).map(|map| json!(map)).collect());
    }
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("storage.arangodb.com", "v1alpha", arango::KIND));
    let found = Api::<DynamicObject>::all_with(cluster.client.clone(), &resource).list(&ListParams::default()).await;
    Ok(found
        .context("cannot list ArangoLocalStorages: give them by --from")?
        .iter()
        .map(|object| json!(object))
        .collect())
}

fn show(format: Option<Format>, plan: &Plan) -> anyhow::Result<()> {
    if output::for_programs(format, plan)? {
        return Ok(());
    }
    for storage in &plan.storages {
        raw(&format!("---\n{}", serde_saphyr::to_string(storage)?))?;
    }
    raw(&format!("\nHelm values:\n{}\nNotes:\n", serde_saphyr::to_string(&plan.helm_values)?))?;
    plan.notes.iter().try_for_each(|note| say(format!("- {note}")))?;
    raw("\n").and_then(|()| output::table(format, plan.volumes))?;
    plan.obstacles.iter().try_for_each(|obstacle| say(format!("Before --apply: {obstacle}.")))
}

pub async fn run(common: Common, options: &Import) -> anyhow::Result<Finding> {
    let (file, format) = (options.from.as_deref().map(documents::read).transpose()?, common.output);
    let plan = |conversion: &Conversion, helm_values, volumes, obstacles| {
        let (storages, notes) = (conversion.storages.iter().map(manifest).collect(), conversion.notes.iter().collect());
        show(format, &Plan { storages, helm_values, notes, volumes, obstacles })
    };
    if options.offline {
        let conversion = convert(options, &file.unwrap_or_default(), Vec::new())?;
        return plan(&conversion, plan::helm_values(&conversion.storages, None).0, &[], Vec::new())
            .map(|()| Finding::Fine);
    }
    let (cluster, source) = (&Cluster::connect(common).await?, options.source);
    let care = Care { dry_run: options.care.dry_run || !options.apply, ..options.care };
    if options.undo {
        return undo::run(cluster, source, care).await;
    }
    let objects = match file {
        Some(objects) => objects,
        None => configuration(cluster, options).await?,
    };
    let (picture, all) = (&Picture::take(cluster, &Only { node: None }).await?, ListParams::default);
    let (live, pvs, pods) = tokio::try_join!(
        cluster.list::<StorageClass>(all()),
        cluster.list_whole(|pv| source.has_made(pv)),
        cluster.list_whole(|pod| source.is_rival(pod))
    )?;
    let origin = |name: &str| picture.world.storages.get(name).map(|storage| Origin::of(&**storage, source));
    // Berth's own class, or one that an interrupted import has put in its way, says nothing of the old one.
    let is_old = |class: &StorageClass| {
        class.provisioner != names::PROVISIONER && !class.annotations().contains_key(names::IMPORT)
    };
    let saved = picture.world.storages.keys().filter_map(|name| origin(name)??.class);
    let classes = saved.chain(live.into_iter().filter(|class| is_old(class) && origin(&class.name_any()).is_none()));
    let conversion = convert(options, &objects, classes.collect())?;
    let storages = &conversion.storages;
    let strangers = plan::strangers(source, storages, &pvs);
    let (volumes, (helm_values, has_values)) =
        (plan::volumes(source, storages, pvs, picture), plan::helm_values(storages, Some(picture)));

    let mut obstacles = Vec::from_iter(picture.silent.iter().map(|(node, why)| format!("node {node}: {why}")));
    obstacles.extend((!has_values).then(|| "upgrade Berth with the Helm values above, and wait for its agents".into()));
    obstacles.extend(pods.iter().find(|pod| source.is_rival(pod)).map(|pod| {
        format!(
            "stop the old provisioner, which would go on wiping these volumes: its pod {}/{} runs",
            pod.namespace().unwrap_or_default(),
            pod.name_any()
        )
    }));
    let skipped = volumes
        .iter()
        .filter(|volume| source == Source::Static && volume.step == Step::Skip && !volume.storage.is_empty());
    for name in skipped.map(|volume| &volume.name).chain(&strangers) {
        obstacles.push(format!("see to {name}, which is not taken over and names a disk that Berth would offer: delete it, or move its link or mount"));
    }
    let clashes = storages.iter().filter(|storage| origin(&storage.name).is_some_and(|origin| origin.is_none()));
    obstacles.extend(clashes.map(|storage| format!("delete LocalStorage {}, which no import has made", storage.name)));
    plan(&conversion, helm_values, &volumes, obstacles.clone())?;
    if let Some(obstacle) = obstacles.first().filter(|_| !care.dry_run) {
        bail!("nothing was changed. First {obstacle}");
    }
    ensure!(!storages.is_empty(), "the configuration has nothing that Berth can take over");
    if care.confirm("Take these over? Berth then wipes each one that is released under Delete.")? {
        apply::Importer { cluster, picture, source, storages, volumes: &volumes }.run().await?;
        remark(
            "The import is complete. The classes of the LocalStorages above are Berth's now: keep them when you remove the old provisioner.",
        );
    }
    Ok(if obstacles.is_empty() { Finding::Fine } else { Finding::Trouble })
}
