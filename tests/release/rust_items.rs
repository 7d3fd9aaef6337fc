//! A program that uses the crates' public items. If it no longer compiles, neither does someone else's.
//!
//! `berth_core` and `berth_controller::testing` are no stable interfaces. The items that are generated from the protocol
//! are checked in `protocol.rs`.

use std::{collections::BTreeMap, io, path::Path, sync::Arc, time::Duration};

use rustls::{ClientConfig, RootCertStore, ServerConfig, crypto::CryptoProvider};
use time::OffsetDateTime;

/// Compiles if a struct has these fields, of these types. It may have more.
macro_rules! fields {
    ($owner:ty { $($field:tt: $kind:ty),* $(,)? }) => {
        $(let _: for<'a> fn(&'a $owner) -> &'a $kind = |owner| &owner.$field;)*
    };
}

/// Asserts that each constant has its value.
macro_rules! constants {
    ($($name:expr => $value:expr),* $(,)?) => {
        $(assert_eq!($name, $value, stringify!($name));)*
    };
}

const _AGENT: fn() = || {
    use berth_agent::{Embedded, Options, embedded, run};
    use berth_shared::{process::LogOptions, proto::provisioner_server::Provisioner};

    fields!(Options { log: LogOptions });
    let _: fn(&Options) -> Result<Embedded, _> = embedded;
    let _ = async |options: Options| -> Result<(), _> { run(options).await };
    let _ = async |agent: Embedded, request| Provisioner::get_info(&*agent, request).await;
};

const _CONTROLLER: fn() = || {
    use berth_controller::{
        Options,
        certificates::{Authority, Role},
        run,
    };
    use berth_shared::{process::LogOptions, tls::Credentials};

    fields!(Options { log: LogOptions });
    let _ = async |options: Options| -> Result<(), _> { run(options).await };
    fields!(Authority { certificate: String, key: String });
    let _: fn(OffsetDateTime) -> Result<Authority, _> = Authority::generate;
    let _: fn(&Authority, Role, OffsetDateTime) -> Result<Credentials, _> = Authority::issue;
    let _ = [Role::Agent, Role::Controller];
};

const _API: fn() = || {
    use berth_controller::api::*;
    use berth_shared::proto;
    type Labels = BTreeMap<String, String>;

    fields!(LocalStorage { metadata: kube::api::ObjectMeta, spec: LocalStorageSpec, status: Option<LocalStorageStatus> });
    let _: fn(&str, LocalStorageSpec) -> LocalStorage = LocalStorage::new;
    let _: fn(&LocalStorage) -> String = LocalStorage::class_name;
    let _: fn(&LocalStorage, &Labels) -> bool = LocalStorage::selects;
    let _ = (<LocalStorage as kube::CustomResourceExt>::crd, kube::Api::<LocalStorage>::all, LocalStorageSpec::default);
    fields!(LocalStorageSpec {
        storage_class: ClassSpec, node_selector: Labels, tolerations: Vec<Toleration>, local_path: Vec<String>,
        devices: Vec<String>, require_mount: Option<bool>, volumes: VolumesSpec, capacity: CapacitySpec,
        anti_affinity: AntiAffinitySpec, cleanup: CleanupSpec, lost_nodes: LostNodesSpec,
    });
    fields!(ClassSpec {
        name: Option<String>, reclaim_policy: ReclaimPolicy, volume_binding_mode: BindingMode, is_default: bool,
        mount_options: Vec<String>, allow_volume_expansion: bool,
    });
    fields!(Toleration {
        key: Option<String>, operator: Option<String>, value: Option<String>, effect: Option<String>,
        toleration_seconds: Option<i64>,
    });
    fields!(VolumesSpec {
        layout: Layout, quota: Option<QuotaMode>, permissions: Option<String>, uid: Option<u32>, gid: Option<u32>,
        fs_type: Option<String>,
    });
    fields!(CapacitySpec { reserve_percent: Option<u32>, overcommit_percent: Option<u32> });
    fields!(AntiAffinitySpec { mode: AntiAffinityMode, group_by: Vec<String>, topology_key: String });
    fields!(CleanupSpec {
        delay: String, method: CleanupMethod, passes: Option<u32>, script: Option<String>, stall_timeout: String,
    });
    fields!(LostNodesSpec { action: LostAction, delay: String, max_nodes: u32, window: String });
    fields!(LocalStorageStatus {
        observed_generation: i64, conditions: Vec<_>, storage_class: String, nodes: NodeCounts, capacity: String,
        allocated: String, volumes: i64, orphans: i64, lost_volumes: i64, sizes_enforced: bool, problems: Vec<String>,
    });
    fields!(NodeCounts { selected: i64, ready: i64 });
    let _ = [ReclaimPolicy::Delete, ReclaimPolicy::Retain];
    let _ = [BindingMode::WaitForFirstConsumer, BindingMode::Immediate];
    let _ = [Layout::Directory, Layout::Image, Layout::Dedicated, Layout::Device];
    let _ = Layout::from(proto::Layout::from(Layout::default()));
    let _ = [QuotaMode::Auto, QuotaMode::Required, QuotaMode::Disabled];
    let _ = [AntiAffinityMode::Preferred, AntiAffinityMode::Required, AntiAffinityMode::Disabled];
    let _ = [
        CleanupMethod::Auto,
        CleanupMethod::Script,
        CleanupMethod::Shred,
        CleanupMethod::Discard,
        CleanupMethod::Signatures,
    ];
    let _ = [LostAction::Report, LostAction::Delete];
};

const _SHARED: fn() = || {
    use berth_shared::{
        bytes::Bytes, crash, ids::*, metrics, process, proto, quantity, retry::Backoff, text, tls, web,
    };

    fields!(Bytes { 0: u64 });
    let _: [Bytes; 3] =
        [Bytes::ZERO + Bytes::MAX - Bytes::mib(1), Bytes(1).percent(1_u32), [Bytes(1)].into_iter().sum()];
    let _: [String; 2] = [Bytes(1).to_quantity(), Bytes(1).to_string()];
    let _: fn(&str) -> Result<Bytes, quantity::QuantityError> = str::parse;
    let _: fn(&str, i32) -> Result<u64, quantity::QuantityError> = quantity::parse;
    let _ = [quantity::QuantityError::Malformed, quantity::QuantityError::Negative, quantity::QuantityError::TooLarge];
    let _: fn(&str) = crash::point;

    let _: fn(&str) -> Result<Uid, InvalidId> = str::parse;
    let _ = (Uid::as_str, PoolId::as_str, VolumeId::as_str);
    let _: fn(&Uid) -> VolumeId = VolumeId::for_claim;
    let _: fn(&VolumeId) -> Uid = VolumeId::claim_uid;
    let _: [fn(&PoolId) -> bool; 2] = [PoolId::is_device, PoolId::is_import];

    fields!(metrics::Gauge { name: &'static str, help: &'static str, values: Vec<(metrics::Labels, u64)> });
    let _ = (metrics::seconds, metrics::LiveGauges(Vec::<metrics::Gauge>::new));
    let _: fn(process::LogOptions) = process::LogOptions::init;
    let _: (fn() -> io::Result<_>, io::Result<()>) = (process::stop_signal, process::run(async {}));
    let _: fn(Duration) -> Backoff = Backoff::up_to;
    let _: fn(&mut Backoff) -> Duration = Backoff::next_delay;
    let _: fn(&mut Backoff) = Backoff::reset;
    let _: fn(&(dyn std::error::Error + 'static)) -> String = text::chain;
    let _: fn(&str, usize) -> String = text::printable;
    let _ = async |registry| web::serve(web::listen(None, 0_u16).await?, registry, || Ok(())).await;

    let _: (&[u8], usize) = (proto::DESCRIPTORS, proto::MAX_INVENTORY_BYTES);
    let _: fn(proto::Layout) -> bool = proto::Layout::is_whole;
    let _: fn(proto::Layout, Bytes) -> Bytes = proto::Layout::round_up;
    let _: [fn(&proto::Pool) -> bool; 2] = [proto::Pool::takes_volumes, proto::Pool::is_whole];
    let _: fn(&proto::Pool) -> Option<proto::Space<'_>> = proto::Pool::space;
    fields!(proto::Space<'static> { id: &'static str, capacity: Bytes, available: Bytes });
    fields!(proto::Change { pools: BTreeMap<u32, proto::Pool> });
    let _ =
        async |agent, config| tls::connect(agent, config).await.map(proto::provisioner_client::ProvisionerClient::new);

    fields!(tls::Credentials { ca: String, certificate: String, key: String });
    let _: fn(&Path) -> io::Result<tls::Credentials> = tls::Credentials::read;
    let _: fn(&tls::Credentials) -> Result<RootCertStore, tls::TlsError> = tls::Credentials::roots;
    let _: fn(&tls::Credentials) -> Result<Arc<ServerConfig>, tls::TlsError> = tls::Credentials::server;
    let _: fn(&tls::Credentials) -> Result<Arc<ClientConfig>, tls::TlsError> = tls::Credentials::client;
    let _: fn() -> Arc<CryptoProvider> = tls::provider;
    let _: fn() = tls::install_provider;
    let _ = (tls::TlsError::Parse, tls::TlsError::Use, tls::TlsError::Verifier);
    let _: [Duration; 2] = [tls::KEEPALIVE, tls::HANDSHAKE_TIMEOUT];
};

#[test]
fn annotations_labels_and_other_names_keep_their_values() {
    use berth_controller::api::names::*;
    use berth_shared::{proto, tls};

    constants! {
        PROVISIONER => "local.berth.dev",
        FINALIZER => "storage.berth.dev/volume",
        STORAGE => "storage.berth.dev/storage",
        NODE => "storage.berth.dev/node",
        POOL_ID => "storage.berth.dev/pool-id",
        POOL_PATH => "storage.berth.dev/pool-path",
        LAYOUT => "storage.berth.dev/layout",
        SIZE_ENFORCED => "storage.berth.dev/size-enforced",
        CLEANUP => "storage.berth.dev/cleanup",
        ENROL => "storage.berth.dev/enrol",
        CORDON => "storage.berth.dev/cordon",
        HOLD => "storage.berth.dev/hold",
        ADOPT_PREFIX => "adopt.storage.berth.dev/",
        PURGE_PREFIX => "purge.storage.berth.dev/",
        ADOPTED_FROM => "storage.berth.dev/adopted-from",
        ABANDONED => "storage.berth.dev/abandoned",
        IMPORT => "storage.berth.dev/import",
        IMPORTED_FROM => "storage.berth.dev/imported-from",
        ROTATE => "storage.berth.dev/rotate",
        PART_OF => ("app.kubernetes.io/part-of", "berth"),
        OFFLINE_EXPANSION => "storage.berth.dev/offline-expansion",
        PAUSE => "storage.berth.dev/scaled-down",
        WIPE_JOB_PREFIX => "berth-wipe-",
        WIPE_JOB_LABEL => ("app.kubernetes.io/name", "berth-wipe"),
        KEEP => "storage.berth.dev/keep",
        KEPT_BY_CLAIM => "storage.berth.dev/kept-by-claim",
        GROUP => "storage.berth.dev/group",
        GROUP_ID => "storage.berth.dev/group-id",
        ANTI_AFFINITY => "storage.berth.dev/anti-affinity",
        ledger::NAME => "berth-nodes",
        ledger::HOLD => "hold.",
        ledger::LOST => "lost.",
        ledger::GROUP => "group.",
        import::WANTED => "Wanted",
        import::DONE => "Done",
        import::UNWANTED => "Unwanted",
        import::UNDONE => "Undone",
        arango::GROUP_LABELS => ["arango_deployment", "role"],
        arango::ENFORCE_ANTI_AFFINITY => "database.arangodb.com/enforce-anti-affinity",
        k8s::PROVISIONED_BY => "pv.kubernetes.io/provisioned-by",
        k8s::STORAGE_PROVISIONER => "volume.kubernetes.io/storage-provisioner",
        k8s::SELECTED_NODE => "volume.kubernetes.io/selected-node",
        k8s::BETA_STORAGE_CLASS => "volume.beta.kubernetes.io/storage-class",
        k8s::DEFAULT_CLASS => "storageclass.kubernetes.io/is-default-class",
        k8s::CSI_DRIVER => "csi.storage.k8s.io/drivername",
        k8s::PV_PROTECTION => "kubernetes.io/pv-protection",
        k8s::HOSTNAME => "kubernetes.io/hostname",
        ledger::key(ledger::HOLD, "node-1") => "hold.node-1",
        proto::AGENT_PORT => 8929,
        tls::AGENT_NAME => "agent.berth.internal",
        tls::CONTROLLER_NAME => "controller.berth.internal",
        [tls::CA_FILE, tls::CERTIFICATE_FILE, tls::KEY_FILE] => ["ca.crt", "tls.crt", "tls.key"],
    }
}

/// Records and PersistentVolumes hold these.
#[test]
fn derived_ids_keep_their_values() {
    use berth_shared::ids::{PoolId, VolumeId, short_hash};

    let (device, volume) = (PoolId::for_device("wwid:naa.5000c500a1b2c3d4"), VolumeId::for_pv("local-pv-1"));
    constants! {
        short_hash(["a", "b"]) => "5b4085401e259f3918fb",
        device.as_str() => "dev-ce2fdcded61116ca2ee5",
        volume.as_str() => "pvc-import-c266fe8746247381863b",
        VolumeId::for_enrolment(&device).to_string() => "pvc-enrol-6beb474f9ea811710df9",
        PoolId::for_import(&volume).to_string() => "disk-4fe2e2cedfb5ca893996",
    }
}
