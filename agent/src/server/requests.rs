//! Checking requests where they enter.

use berth_shared::{
    bytes::Bytes,
    ids::{PoolId, Uid, VolumeId},
    proto::{self, CleanupMethod, Permissions, QuotaMode, clean_request::Condition},
};

use crate::{
    error::Error,
    place::{Problem, roots::CleanPath},
    pool::{
        memory::{Kind, Terms},
        survey::Declaration,
    },
    upkeep::devices::Orders,
    volume::{
        VolumeKey,
        cleanup::{Cleanup, Method},
        record::{Claim, Layout, Record},
    },
};

fn require(holds: bool, otherwise: &'static str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Invalid(otherwise)) }
}

fn is_object_name(name: &str) -> bool {
    (1..=253).contains(&name.len()) && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
}

fn size(bytes: u64) -> Result<Bytes, Error> {
    require((1..=Bytes::MAX.0).contains(&bytes), "size_bytes must be above 0 and below 8Ei").map(|()| Bytes(bytes))
}

pub fn key(pool: &str, volume: &str) -> Result<VolumeKey, Error> {
    Ok((pool.parse()?, volume.parse()?))
}

/// One entry that is bad, unknown or beyond the limit becomes that pool's or device's problem, and the others go on.
pub fn configure(request: proto::ConfigureRequest) -> Result<(Declaration, Orders), Error> {
    let mut declaration = Declaration { cordoned: request.cordoned.into_iter().collect(), ..Declaration::default() };
    let refuse = |error: Error| Problem::refused(error.to_string());
    for (position, spec) in request.pools.into_iter().enumerate() {
        require(is_object_name(&spec.storage), "storage must be the name of a LocalStorage")?;
        match within_limit(position).and_then(|()| terms(&spec)) {
            Ok(terms) => declaration.pools.push((spec.path, terms)),
            Err(error) => declaration.refused.push((spec.path, spec.storage, refuse(error))),
        }
    }
    for pool in request.expected_pools {
        declaration.expected.entry(pool.path).or_default().insert(pool.id.parse()?);
    }

    let mut orders = Orders {
        enrol_tokens: request.enrol_tokens.into_iter().collect(),
        idle_volumes: request.idle_volumes.iter().map(|id| id.parse()).collect::<Result<_, _>>()?,
        ..Orders::default()
    };
    for (id, size) in request.frozen_sizes {
        orders.frozen_sizes.insert(id.parse()?, Bytes(size));
    }
    for (position, spec) in request.devices.into_iter().enumerate() {
        require(is_object_name(&spec.storage), "storage must be the name of a LocalStorage")?;
        match within_limit(position).and_then(|()| cleanup(spec.cleanup.unwrap_or_default())) {
            Ok(cleanup) => {
                orders.survey.allow_residue.extend((!cleanup.method.zeroes()).then(|| spec.storage.clone()));
                orders.cleanups.push((spec.storage.clone(), cleanup));
                orders.survey.globs.push((spec.path, spec.storage));
            }
            Err(error) => orders.survey.refused.push((spec.path, spec.storage, refuse(error))),
        }
    }
    for device in request.expected_devices {
        let id: PoolId = device.id.parse()?;
        let expected = orders.survey.expected.entry(id.clone()).or_default();
        (expected.path, expected.storage) = (device.path, device.storage);
        let Some(volume) = device.volume else {
            expected.elsewhere = true;
            expected.same_disk |= device.same_disk;
            continue;
        };
        expected.volumes.push(volume.id.parse()?);
        expected.identifiers = device.identifiers;
        // With no record to make, the device still counts as named.
        let Ok(record) = device_record(volume, device.block, device.cleanup) else { continue };
        expected.adopt_token = Some(device.adopt_token).filter(|token| !token.is_empty());
        expected.bound = !device.unbound;
        orders.records.push((id, record));
    }
    Ok((declaration, orders))
}

fn within_limit(position: usize) -> Result<(), Error> {
    require(position < proto::MAX_DECLARED_PATHS, "a node takes at most 1024 paths of each kind: use fewer, or globs")
}

fn terms(spec: &proto::PoolSpec) -> Result<Terms, Error> {
    let kind = match (proto::Layout::try_from(spec.layout), QuotaMode::try_from(spec.quota)) {
        (Ok(proto::Layout::Image), _) => Kind::Image,
        (Ok(proto::Layout::Dedicated), _) => Kind::Dedicated,
        (Ok(proto::Layout::Device) | Err(_), _) | (_, Err(_)) => {
            return Err(Error::Invalid("its layout or quota mode is unknown: upgrade the agent"));
        }
        (_, Ok(QuotaMode::Auto)) => Kind::Directory,
        (_, Ok(QuotaMode::Required)) => Kind::DirectoryWithQuota,
        (_, Ok(QuotaMode::Disabled)) => Kind::DirectoryWithoutQuota,
    };
    let proto::PoolSpec { storage, require_mount, reserve_percent, overcommit_percent, .. } = spec.clone();
    require(reserve_percent.is_none_or(|percent| percent < 100), "reserve_percent must be below 100")?;
    require(
        overcommit_percent
            .is_none_or(|percent| percent == 100 || percent > 100 && !matches!(kind, Kind::Image | Kind::Dedicated)),
        "overcommit_percent must be at least 100, and 100 but for Directory",
    )?;
    Ok(Terms { storage, require_mount, reserve_percent, overcommit_percent, kind })
}

/// The record that a device's PersistentVolume stands for.
fn device_record(volume: proto::Volume, block: bool, settings: Option<proto::Cleanup>) -> Result<Record, Error> {
    Ok(Record {
        claim: volume.claim.map(claim).transpose()?,
        pv_uid: Some(volume.pv_uid.parse()?),
        block,
        cleanup: cleanup(settings.unwrap_or_default())?,
        fs_type: volume.fs_type,
        ..Record::new(volume.id.parse()?, Layout::Device, Bytes(volume.size_bytes))
    })
}

fn claim(proto::Claim { namespace, name, uid }: proto::Claim) -> Result<Claim, Error> {
    require(is_object_name(&namespace) && is_object_name(&name), "claim must have a namespace and a name")?;
    Ok(Claim { namespace, name, uid: uid.parse()? })
}

pub fn adoption(previous_pv_uid: &str, new: Option<proto::Claim>) -> Result<Option<(Uid, Claim)>, Error> {
    if previous_pv_uid.is_empty() {
        return Ok(None);
    }
    Ok(Some((previous_pv_uid.parse()?, claim(new.unwrap_or_default())?)))
}

/// A method that this agent does not know is refused, never taken for Auto.
pub fn cleanup(cleanup: proto::Cleanup) -> Result<Cleanup, Error> {
    require(cleanup.passes <= 100, "passes must be at most 100")?;
    let method = match CleanupMethod::try_from(cleanup.method) {
        Ok(CleanupMethod::Auto) => Method::Auto,
        Ok(CleanupMethod::Script) => Method::Script { script: cleanup.script },
        Ok(CleanupMethod::Shred) => Method::Shred { passes: if cleanup.passes == 0 { 3 } else { cleanup.passes } },
        Ok(CleanupMethod::Discard) => Method::Discard,
        Ok(CleanupMethod::Signatures) => Method::Signatures,
        Err(_) => return Err(Error::Invalid("the cleanup method is unknown: upgrade the agent")),
    };
    let stall_timeout_seconds = Some(cleanup.stall_timeout_seconds)
        .filter(|seconds| *seconds > 0)
        .unwrap_or(Cleanup::default().stall_timeout_seconds);
    Ok(Cleanup { method, stall_timeout_seconds, by_job: cleanup.by_job })
}

pub fn prepare(request: proto::PrepareRequest) -> Result<(PoolId, Record, Permissions), Error> {
    let (pool, id) = key(&request.pool_id, &request.volume_id)?;
    let layout = [Layout::Directory, Layout::Dedicated, Layout::Device, Layout::Image]
        .into_iter()
        .find(|layout| request.layout() == (*layout).into());
    let layout = layout.ok_or(Error::Invalid("layout must be one of this agent's capabilities"))?;
    let (claim, cleanup) = (claim(request.claim.unwrap_or_default())?, cleanup(request.cleanup.unwrap_or_default())?);
    let suits_files = (!request.block || layout == Layout::Image) && !cleanup.by_job && cleanup.method.suits_files();
    require(
        layout == Layout::Device || suits_files,
        "a directory is no block device, and files are wiped by Auto or Script",
    )?;
    require(id == VolumeId::for_claim(&claim.uid), "volume_id must be \"pvc-\" and the claim's UID")?;
    let permissions = request.permissions.unwrap_or(Permissions { mode: 0o777, uid: 0, gid: 0 });
    require(permissions.mode <= 0o7777, "mode must be at most 07777")?;
    require(permissions.uid.max(permissions.gid) < u32::MAX, "uid and gid must be below 4294967295")?;
    require(matches!(&*request.fs_type, "" | "ext4" | "xfs"), "fs_type must be ext4 or xfs")?;
    let blank = Record::new(id, layout, proto::Layout::from(layout).round_up(size(request.size_bytes)?));
    Ok((
        pool,
        Record { claim: Some(claim), block: request.block, cleanup, fs_type: request.fs_type, ..blank },
        permissions,
    ))
}

/// The record's layout is left to the pool.
pub fn import(request: proto::ImportRequest) -> Result<(PoolId, Record), Error> {
    let (pool, id) = key(&request.pool_id, &request.volume_id)?;
    let is_plain = format!("/{}", request.path)
        .parse::<CleanPath>()
        .is_ok_and(|clean| clean.to_string().get(1..) == Some(&request.path));
    require(request.path.is_empty() || is_plain, "path must be relative, with no . or .. and no empty part")?;
    let record = Record {
        claim: Some(claim(request.claim.unwrap_or_default())?),
        pv_uid: Some(request.pv_uid.parse()?),
        block: request.block,
        cleanup: cleanup(request.cleanup.unwrap_or_default())?,
        imported: Some(request.path),
        ..Record::new(id, Layout::Directory, size(request.size_bytes)?)
    };
    Ok((pool, record))
}

/// The UID that a wipe's volume must have been committed with, if it was committed.
pub fn owner(condition: Option<Condition>) -> Result<Option<Uid>, Error> {
    match condition {
        Some(Condition::PvUid(uid)) => Ok(Some(uid.parse()?)),
        Some(Condition::OnlyIfUncommitted(true)) => Ok(None),
        _ => Err(Error::Invalid("give pv_uid, or only_if_uncommitted: true")),
    }
}
