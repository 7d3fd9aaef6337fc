//! The layout Directory: a directory in a shared filesystem, with a quota where the filesystem has them.

use std::io;

use berth_shared::proto::{self, Permissions};

use super::interface::Backend;
use crate::{
    error::{Context, Error},
    fs::Dir,
    host::Host,
    on_disk::VOLUMES_DIR,
    pool::{quota::Quota, space::VolumeUsage},
    transfer::extents::Content,
    volume::{
        data_dir::{self, DATA, STAGED},
        handle::VolumeHandle,
        record::Record,
    },
    wipe::{self, WipeContext},
};

pub struct Directory;

impl Backend for Directory {
    fn create(&self, volume: &VolumeHandle, folder: &Dir, record: &mut Record, mode: Permissions) -> io::Result<()> {
        if let Some(quotas) = volume.pool.quotas {
            record.quota = Some(quotas.create(folder, STAGED)?);
        }
        data_dir::stage(folder, mode)
    }

    fn path(&self, volume: &VolumeHandle, _: &Record) -> String {
        format!("{}/{DATA}", volume.folder_path())
    }

    fn publish_in_pool(&self, folder: &Dir, record: &Record) -> io::Result<()> {
        // The limit is set after the record that names the quota, so that no quota leaks, and before the path exists.
        if let Some(quota) = record.quota {
            quota.limit(folder, record.size_bytes)?;
        }
        data_dir::publish(folder)
    }

    fn usage(&self, _: &Host, pool_dir: Option<&Dir>, volume: &proto::Volume) -> Option<VolumeUsage> {
        Quota::from(volume.quota?).usage(pool_dir?).ok()
    }

    fn open_content(&self, _: &VolumeHandle, folder: &Dir, record: &Record) -> io::Result<Content> {
        data_dir::open(folder, record).map(Content::Tree)
    }

    fn withdraw(&self, _: &VolumeHandle, folder: &Dir, record: &Record) -> io::Result<()> {
        data_dir::withdraw(folder, record)
    }

    fn find_user(&self, volume: &VolumeHandle, _: &Dir, _: &Record) -> Result<Option<String>, Error> {
        let pool = volume.pool.location().context("open the pool")?;
        let location = pool.join(VOLUMES_DIR).join(volume.id.as_str());
        let user = volume.storage.host.user_of_folder(volume.folder_path().as_ref(), &location);
        user.context("read the host's mounts")
    }

    fn wipe(&self, volume: &VolumeHandle, folder: Dir, wipe: &WipeContext) -> io::Result<Dir> {
        // The filesystem's free space also moves with other tenants' work, so it says nothing of a script's progress.
        let modification_time = |trash: &Dir| trash.stat().map_or(0, |stat| stat.stx_mtime.tv_nsec.into());
        wipe::files::wipe_trash(folder, volume.folder_path().as_ref(), wipe, modification_time)
    }
}
