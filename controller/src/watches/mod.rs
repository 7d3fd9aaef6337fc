//! The watches that fill the world. Objects are trimmed as they arrive, so not even a relist holds them whole.

mod follow;

use std::sync::Arc;

pub use follow::Freshness;
use follow::{
    Kind, Selection,
    Trim::{Any, Readable},
    Watch,
};
use futures::future::select_all;
use kube::api::ObjectMeta;

use crate::{
    api::{
        LocalStorage,
        names::{PAUSE, PROVISIONER, WIPE_JOB_PREFIX, k8s, ledger},
    },
    context::Context,
    decode::Decoded,
    model::{AgentPod, Capacity, Claim, Class, Ledger, Node, Pod, Pv, WipeJob, Workload, WorkloadKind},
    world::World,
};

/// Watches until dropped.
pub async fn run(context: Arc<Context>, freshness: Freshness) {
    let watches: Vec<_> = all(&context).into_iter().map(|watch| watch(&freshness)).collect();
    freshness.set(follow::START, None);
    select_all(watches).await;
}

fn all(context: &Context) -> Vec<Watch<'_>> {
    let Context { kubernetes, options, .. } = context;
    let every = Selection::default;
    let name = |meta: &ObjectMeta| meta.name.clone();
    let mut watches = vec![
        Kind {
            key: name,
            trim: Any(readable),
            set: World::set_storage,
            keys: |w| w.storages.keys().cloned().collect(),
        }
        .watch(context, kubernetes.all(), every()),
        Kind {
            key: name,
            trim: Readable(|class| Some(Class::from_object(class))),
            set: World::set_class,
            keys: |world| world.classes.keys().cloned().collect(),
        }
        .watch(context, kubernetes.all(), every()),
        Kind {
            key: name,
            trim: Any(|node| Some(Node::from_decoded(node))),
            set: World::set_node,
            keys: |world| world.nodes.keys().cloned().collect(),
        }
        .watch(context, kubernetes.all(), every()),
        Kind {
            key: |meta| meta.uid.as_ref()?.parse().ok(),
            trim: Any(Claim::from_decoded),
            set: World::set_claim,
            keys: |world| world.claims.keys().cloned().collect(),
        }
        .watch(context, kubernetes.all(), every()),
        Kind {
            key: name,
            trim: Any(|pv| Some(Pv::from_decoded(pv))),
            set: World::set_any_pv,
            keys: |world| world.pvs.values().map(|pv| pv.name().into()).chain(world.reaches.keys().cloned()).collect(),
        }
        .watch(context, kubernetes.all(), every()),
        Kind {
            key: |meta| meta.uid.clone(),
            trim: Readable(Pod::from_object),
            set: World::set_pod,
            keys: |world| world.pods.keys().cloned().collect(),
        }
        .watch(context, kubernetes.all(), every().fields("status.phase!=Succeeded,status.phase!=Failed")),
        Kind {
            key: name,
            trim: Readable(|capacity| Some(Capacity::from_object(capacity))),
            set: World::set_capacity,
            keys: |world| world.capacities.keys().cloned().collect(),
        }
        .watch(
            context,
            kubernetes.within(&options.namespace),
            every().labels(&format!("{}={PROVISIONER}", k8s::CSI_DRIVER)),
        ),
        Kind {
            key: |meta| meta.uid.clone(),
            trim: Readable(AgentPod::from_object),
            set: World::set_agent_pod,
            keys: |world| world.agent_pods.keys().cloned().collect(),
        }
        .watch(context, kubernetes.within(&options.namespace), every().labels(&options.agent_selector)),
        Kind {
            key: |_| Some(()),
            trim: Readable(|map| Some(Ledger::from_object(map))),
            set: World::set_ledger,
            keys: |_| vec![()],
        }
        .watch(
            context,
            kubernetes.within(&options.namespace),
            every().fields(&format!("metadata.name={}", ledger::NAME)),
        ),
    ];
    // The right to Jobs exists only with the switch.
    if options.wipe_job_pod.is_some() {
        let jobs = Kind {
            key: |meta| meta.name.as_ref()?.strip_prefix(WIPE_JOB_PREFIX)?.parse().ok(),
            trim: Readable(|job| Some(WipeJob::from_object(job))),
            set: World::set_job,
            keys: |world| world.jobs.keys().cloned().collect(),
        };
        watches.push(jobs.watch(context, kubernetes.within(&options.namespace), every()));
    }
    if options.offline_expansion {
        let (key, set) = (|meta: &ObjectMeta| meta.uid.clone(), World::set_workload);
        let deployments = Kind {
            key,
            set,
            trim: Readable(Workload::from_deployment),
            keys: |world| paused(world, WorkloadKind::Deployment),
        };
        let sets = Kind {
            key,
            set,
            trim: Readable(Workload::from_stateful_set),
            keys: |world| paused(world, WorkloadKind::StatefulSet),
        };
        watches.push(deployments.watch(context, kubernetes.all(), every().labels(PAUSE)));
        watches.push(sets.watch(context, kubernetes.all(), every().labels(PAUSE)));
    }
    watches
}

fn paused(world: &World, kind: WorkloadKind) -> Vec<String> {
    world.paused.iter().filter(|(_, workload)| workload.kind == kind).map(|(uid, _)| uid.clone()).collect()
}

/// A LocalStorage that cannot be read takes no new volumes, since its last known settings may be out of date.
fn readable(storage: Decoded<LocalStorage>) -> Option<LocalStorage> {
    let mut storage = storage.readable().ok()?;
    (storage.metadata.managed_fields, storage.metadata.annotations) = (None, None);
    Some(storage)
}
