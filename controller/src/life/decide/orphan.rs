//! What an admin wishes for a volume, through its Node's annotations, and what is said of an orphan.
//!
//! An adoption ends with a PersistentVolume of a new UID wherever it can, so that no backup of the old one can wipe.

use berth_shared::{
    ids::{Uid, VolumeId},
    proto::{self, Pool, VolumeState},
};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};

use super::{Action, UNKNOWN_LAYOUT};
use crate::{
    api::names::{ADOPT_PREFIX, PURGE_PREFIX},
    events::{Notice, Reason},
    life::manifest::Manifest,
    model::{Claim, ClaimRef, Damage, Node, Pv, Site, Stored, Wish},
    world::World,
};

/// One step of an adoption.
#[derive(Clone, Debug, PartialEq)]
pub enum Adoption {
    /// Remove a PersistentVolume that is set to Retain. With `true`, also from under its claim.
    Drop(Pv, bool),
    Create(Site, Box<PersistentVolume>),
    /// Replace this UID in the record by the PersistentVolume's.
    Swap(Pv, Site, Uid, ClaimRef),
}

/// The data that a token stands for.
struct Found<'a> {
    site: Site,
    pool: &'a Pool,
    /// Absent for a device that has no record.
    stored: Option<&'a Stored>,
}

fn find<'a>(world: &'a World, id: &VolumeId, node: &str, token: &str) -> Option<Found<'a>> {
    let agent = world.agents.get(node)?;
    let is_meant = |volume: &&Stored| {
        volume.site.node == node
            && volume.state == VolumeState::Committed
            && volume.pv_uid.as_ref().is_some_and(|uid| uid.as_str() == token)
    };
    if let Some(stored) = world.stored(id).iter().find(is_meant) {
        return Some(Found { site: stored.site.clone(), pool: agent.pool(&stored.site.pool)?, stored: Some(stored) });
    }
    let pool =
        agent.pools.iter().find(|pool| pool.device.as_ref().is_some_and(|device| device.adopt_token == token))?;
    Some(Found { site: Site { node: node.into(), pool: pool.id.parse().ok()? }, pool, stored: None })
}

fn cannot_adopt(about: ObjectReference, id: &VolumeId, why: &str) -> Action {
    Action::Wait(Notice { about, reason: Reason::VolumeFailedAdopt, message: format!("cannot adopt {id} yet: {why}") })
}

/// Returns nothing unless an adoption is wished for and unfinished.
pub fn adopt(world: &World, id: &VolumeId) -> Option<Action> {
    world.wishes(id).find_map(|(node, wish)| {
        let step = match wish {
            Wish::Adopt { namespace, claim, token } => {
                let target = ClaimRef { namespace: namespace.clone(), name: claim.clone(), uid: id.claim_uid() };
                next_step(world, id, &find(world, id, node, token)?, target, token).transpose()?
            }
            Wish::Malformed => Err(format!("write the annotation {ADOPT_PREFIX}{id} as NAMESPACE/CLAIM@TOKEN")),
            Wish::Purge { .. } => return None,
        };
        Some(step.unwrap_or_else(|why| cannot_adopt(Node::reference(node), id, &why)))
    })
}

fn next_step(
    world: &World,
    id: &VolumeId,
    found: &Found,
    target: ClaimRef,
    token: &str,
) -> Result<Option<Action>, String> {
    world.agent(&found.site.node)?;
    world.claimed_by_stranger(id)?;
    if found.stored.is_some() {
        world.reach(&found.site)?;
    }
    if let Some(Damage::Object(why)) = world.pvs.get(id).and_then(|pv| pv.damage.as_ref()) {
        return Err(why.to_string());
    }
    if found.stored.is_some_and(|stored| stored.layout == proto::Layout::Unspecified) {
        return Err(UNKNOWN_LAYOUT.into());
    }
    if let Some(other) =
        world.pvs_on_device(&found.site.node, found.pool).find(|other| other.id != *id && found.stored.is_none())
    {
        return Err(format!("PersistentVolume {} names the device: adopt that one, or give it up", other.id));
    }
    // This comes first, so that no PersistentVolume is removed that cannot be made again.
    let replacement = || manifest(world, id, found, &target, token);
    let Some(pv) = world.pvs.get(id) else { return replacement().map(Some) };
    let is_target = |namespace: &String, name: &String| (namespace, name) == (&target.namespace, &target.name);
    let bound = world.bound_claim(pv).map(|claim| &claim.reference);
    if let Some(other) = bound.filter(|claim| !is_target(&claim.namespace, &claim.name)) {
        return Err(format!(
            "the claim {}/{} has it: keep the volume and delete that claim",
            other.namespace, other.name
        ));
    }
    let is_here = pv.site() == Some(&found.site);
    if let Some(old) = pv.site().filter(|old| !is_here && world.reach(old).is_ok() && world.is_stored_at(id, old)) {
        return Err(format!("node {} has a copy, which its PersistentVolume names: take that disk out", old.node));
    }
    let is_fresh = pv.adopted_from.as_deref() == Some(token);
    let awaits_target = pv.reserved_for.as_ref().is_some_and(|(namespace, name)| is_target(namespace, name));
    let recorded = found.stored.and_then(|stored| stored.pv_uid.clone());
    let step = match recorded.filter(|recorded| *recorded != pv.uid) {
        Some(recorded) if is_here && !pv.deleting && (is_fresh || awaits_target || bound.is_some()) => {
            Adoption::Swap(pv.clone(), found.site.clone(), recorded, target.clone())
        }
        // Its agent is about to make the device's record.
        None if is_here && !pv.deleting && is_fresh => return Ok(None),
        None if is_here && bound.is_some() && found.stored.is_some() => {
            return Err(
                "its claim has it already: remove the annotation, or it takes effect when that claim goes".into()
            );
        }
        _ => replacement().map(|_| Adoption::Drop(pv.clone(), bound.is_some()))?,
    };
    Ok(Some(if pv.reclaim_policy == "Retain" { Action::Adopt(step) } else { Action::Retain(pv.clone()) }))
}

fn manifest(world: &World, id: &VolumeId, found: &Found, target: &ClaimRef, token: &str) -> Result<Action, String> {
    let Found { site, pool, stored } = found;
    let undeclared = || format!("no LocalStorage with a class declares {}: add it to one", pool.path);
    let storage = world.storages.get(&pool.storage).ok_or_else(undeclared)?;
    let (class, _) = world.storage_of(&storage.class_name()).ok_or_else(undeclared)?;
    let hostname = world.unique_hostname(world.nodes.get(&site.node).ok_or("its Node is gone")?)?;
    let claim = world.claim_named(&target.namespace, &target.name).filter(|claim| claim.may_use(id));
    let request = claim.and_then(|claim| claim.request.as_ref().ok());
    let volume = match (stored, &pool.device, request) {
        (Some(stored), ..) => stored.to_proto(id),
        (None, Some(device), Some(request)) => proto::Volume {
            id: id.to_string(),
            path: format!("{}/{id}", device.links_path),
            size_bytes: device.size_bytes,
            layout: proto::Layout::Device.into(),
            size_enforced: true,
            block: request.block,
            ..Default::default()
        },
        _ => return Err(format!("only its claim can say how the device is used: create it, with volumeName: {id}")),
    };
    // A claim that Kubernetes has bound before takes only a PersistentVolume that names its UID.
    let uid = claim.filter(|claim: &&Claim| claim.is_bound_to(id)).map(|claim| claim.reference.uid.to_string());
    let identifiers = pool.device.as_ref().map(|device| device.identifiers.clone()).unwrap_or_default();
    let manifest = Manifest {
        identifiers: &identifiers,
        storage,
        class,
        site,
        pool_path: &pool.path,
        hostname,
        volume: &volume,
        access_modes: request.map_or_else(|| vec!["ReadWriteOnce".into()], |request| request.access_modes.clone()),
        claim: ObjectReference { uid, ..target.to_reference() },
    };
    let mut pv = manifest.adopting(token);
    pv.metadata.name = claim.and_then(|claim| claim.volume_name.clone()).or(pv.metadata.name);
    Ok(Action::Adopt(Adoption::Create(site.clone(), pv.into())))
}

/// A purge is for an orphan. One that finds the volume in use again must not wait for it to become an orphan anew.
pub fn lapse_purge(world: &World, id: &VolumeId) -> Option<Action> {
    world.wishes(id).find_map(|(node, wish)| {
        let Wish::Purge { token } = wish else { return None };
        let is_meant =
            |volume: &Stored| volume.site.node == *node && volume.pv_uid.iter().any(|uid| uid.as_str() == token);
        let has_begun = world.stored(id).iter().any(|volume| is_meant(volume) && volume.state == VolumeState::Wiping);
        let has_pv = world.pvs.get(id).is_some_and(|pv| !pv.is_finished()) || world.claimed_by_stranger(id).is_err();
        let why = if has_begun || world.ledger.has_lapsed(node, id, token) {
            return None;
        } else if has_pv && !world.orphaned(id).any(is_meant) {
            "a PersistentVolume names it"
        } else if world.wishes(id).any(|(_, other)| !matches!(other, Wish::Purge { .. })) {
            "its adoption is asked for too"
        } else {
            return None;
        };
        Some(Action::LapsePurge { node: node.clone(), token: token.clone(), why })
    })
}

/// Wipes an orphan if that is wished for, and otherwise says how to be rid of it.
pub fn tend(world: &World, id: &VolumeId) -> Option<Action> {
    let reachable = || world.orphaned(id).filter(|volume| world.reach(&volume.site).is_ok());
    let is_wished = |volume: &&Stored| {
        world.wishes(id).any(|(node, wish)| {
            let is_meant = |token: &str| volume.pv_uid.as_ref().is_some_and(|uid| uid.as_str() == token);
            *node == volume.site.node
                && matches!(wish, Wish::Purge { token } if is_meant(token) && !world.ledger.has_lapsed(node, id, token))
        })
    };
    // A wipe that has outlived its PersistentVolume is seen through.
    let is_unattended = |volume: &&Stored| {
        volume.state == VolumeState::Wiping
            && volume.pv_uid.is_some()
            && world.reach(&volume.site).is_ok()
            && !world.pvs.contains_key(id)
    };
    if let Some(volume) = reachable().find(is_wished).or_else(|| world.stored(id).iter().find(is_unattended)) {
        return Some(Action::Purge(volume.site.clone(), volume.pv_uid.clone()?));
    }
    let volume = reachable().next()?;
    let token = volume.pv_uid.as_ref()?;
    let message = format!(
        "volume {id} holds data, and no PersistentVolume names it here. To use it, annotate this Node with \
         {ADOPT_PREFIX}{id}=NAMESPACE/CLAIM@{token}. To wipe it, with {PURGE_PREFIX}{id}={token}"
    );
    Some(Action::Wait(Notice { about: Node::reference(&volume.site.node), reason: Reason::VolumeOrphaned, message }))
}
