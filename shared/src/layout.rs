//! The layouts of volumes, and the properties that code asks for instead of comparing layouts.

use serde::{Deserialize, Serialize};

use crate::{bytes::Bytes, proto};

// The variants' names are stored in records, annotations and LocalStorages. Doc comments here would change the CRD.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum Layout {
    #[default]
    Directory,
    Image,
    Dedicated,
    Device,
}

/// What sets one layout apart from the others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Properties {
    /// A volume gets all of its pool's disk, whatever size it asks for.
    pub takes_whole_disk: bool,
    /// The pool is a block device, and not a directory.
    pub pool_is_device: bool,
    /// The volume's path is a link to a block device. It can be used raw, or with a filesystem of its own.
    pub volume_is_device: bool,
    /// That block device is a loop device, which keeps the pool's filesystem from being unmounted.
    pub uses_loop_device: bool,
    /// A volume takes its whole size from the pool as soon as it is made.
    pub is_preallocated: bool,
    /// Volumes are directories in one filesystem. Only a quota limits their size, and the pool can be overcommitted.
    pub shares_filesystem: bool,
    /// Sizes are rounded up to a multiple of this.
    pub size_multiple: Option<Bytes>,
}

impl Layout {
    pub fn properties(self) -> Properties {
        let none = Properties::default();
        match self {
            Self::Directory => Properties { shares_filesystem: true, ..none },
            Self::Image => Properties {
                volume_is_device: true,
                uses_loop_device: true,
                is_preallocated: true,
                size_multiple: Some(Bytes::mib(1)),
                ..none
            },
            Self::Dedicated => Properties { takes_whole_disk: true, ..none },
            Self::Device => Properties { takes_whole_disk: true, pool_is_device: true, volume_is_device: true, ..none },
        }
    }

    /// Returns `None` for a layout that this release does not know.
    pub fn from_proto(layout: proto::Layout) -> Option<Self> {
        match layout {
            proto::Layout::Unspecified => None,
            proto::Layout::Directory => Some(Self::Directory),
            proto::Layout::Image => Some(Self::Image),
            proto::Layout::Dedicated => Some(Self::Dedicated),
            proto::Layout::Device => Some(Self::Device),
        }
    }

    /// The size that a volume gets when it asks for `size`, unless it gets a whole disk.
    pub fn round_up(self, size: Bytes) -> Bytes {
        match self.properties().size_multiple {
            Some(Bytes(multiple)) => Bytes(size.0.div_ceil(multiple).saturating_mul(multiple)),
            None => size,
        }
    }
}

impl From<Layout> for proto::Layout {
    fn from(layout: Layout) -> Self {
        match layout {
            Layout::Directory => Self::Directory,
            Layout::Image => Self::Image,
            Layout::Dedicated => Self::Dedicated,
            Layout::Device => Self::Device,
        }
    }
}

/// This turns an unknown layout into `Directory`. Where that matters, use [`Layout::from_proto`].
impl From<proto::Layout> for Layout {
    fn from(layout: proto::Layout) -> Self {
        Self::from_proto(layout).unwrap_or_default()
    }
}

impl proto::Layout {
    /// A layout that this release does not know has none of the properties.
    pub fn properties(self) -> Properties {
        Layout::from_proto(self).map(Layout::properties).unwrap_or_default()
    }

    /// Whether a volume has its whole disk.
    pub fn is_whole(self) -> bool {
        self.properties().takes_whole_disk
    }

    /// See [`Layout::round_up`].
    pub fn round_up(self, size: Bytes) -> Bytes {
        Layout::from_proto(self).map_or(size, |layout| layout.round_up(size))
    }
}
