//! etcd and an API server on the loopback interface, with the LocalStorage CRD and no controllers.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::Path,
    process::{Child, Command},
};

use berth_controller::api::LocalStorage;
use kube::{
    Api, Client, Config, CustomResourceExt,
    api::{ListParams, PostParams},
    config::Kubeconfig,
};
use serde_json::json;
use tempfile::TempDir;

use crate::{process::run, runtime::block_on, wait::until};

/// Dropping it ends both processes and removes their files.
pub struct StandaloneApiServer {
    pub client: Client,
    _daemons: [Daemon; 2],
    _dir: TempDir,
}

struct Daemon(Child);

impl Daemon {
    fn start(dir: &Path, program: &str, arguments: &[&str]) -> Self {
        let log = File::create(dir.join(format!("{program}.log"))).unwrap();
        let child = Command::new(program).args(arguments).current_dir(dir).stderr(log).spawn();
        Self(child.unwrap_or_else(|error| panic!("cannot start {program} ({error}): run these tests with `make test`")))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl StandaloneApiServer {
    pub fn start() -> Self {
        let temp = tempfile::tempdir().unwrap();
        let dir = temp.path();
        let openssl = |arguments: &str| run(Command::new("openssl").args(arguments.split(' ')).current_dir(dir));
        openssl(
            "req -x509 -days 1 -nodes -newkey rsa:2048 -keyout server.key -out server.crt -subj /CN=kube-apiserver \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
        );
        let token = openssl("rand -hex 16");
        fs::write(dir.join("tokens.csv"), format!("{token},admin,admin,system:masters\n")).unwrap();

        let [port, etcd_port, peer_port] = free_ports();
        let (etcd_url, peer_url) = (format!("http://127.0.0.1:{etcd_port}"), format!("http://127.0.0.1:{peer_port}"));
        let etcd_arguments = [
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            &format!("--listen-client-urls={etcd_url}"),
            &format!("--advertise-client-urls={etcd_url}"),
            &format!("--listen-peer-urls={peer_url}"),
            &format!("--initial-advertise-peer-urls={peer_url}"),
            &format!("--initial-cluster=default={peer_url}"),
        ];
        let server_arguments = [
            &format!("--etcd-servers={etcd_url}"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            &format!("--secure-port={port}"),
            "--service-cluster-ip-range=10.96.0.0/16",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--anonymous-auth=false",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=server.key",
            "--service-account-signing-key-file=server.key",
        ];
        let daemons =
            [Daemon::start(dir, "etcd", &etcd_arguments), Daemon::start(dir, "kube-apiserver", &server_arguments)];

        let client = new_client(port, &dir.join("server.crt"), &token);
        let get = |path| block_on(client.request_text(http::Request::get(path).body(Vec::new()).unwrap())).map(drop);
        let log_tail = || fs::read_to_string(dir.join("kube-apiserver.log")).unwrap().lines().last().map(String::from);
        let readiness = || {
            let answer = get("/readyz").and_then(|()| get("/api/v1/namespaces/default"));
            answer.map_err(|error| format!("{error}, and its log ends with {:?}", log_tail()))
        };
        until("the API server is ready", readiness, Result::is_ok).unwrap();
        block_on(Api::all(client.clone()).create(&PostParams::default(), &LocalStorage::crd())).unwrap();
        let storages = Api::<LocalStorage>::all(client.clone());
        until("the CRD is served", || block_on(storages.list(&ListParams::default())), Result::is_ok).unwrap();
        Self { client, _daemons: daemons, _dir: temp }
    }
}

fn free_ports<const COUNT: usize>() -> [u16; COUNT] {
    let listeners = [(); COUNT].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}

fn new_client(port: u16, certificate: &Path, token: &str) -> Client {
    let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": certificate});
    let kubeconfig = json!({
        "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    });
    let kubeconfig: Kubeconfig = serde_json::from_value(kubeconfig).unwrap();
    berth_shared::tls::install_provider();
    block_on(async {
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
        // A proxy in the environment is not for the loopback interface.
        config.proxy_url = None;
        config.try_into().unwrap()
    })
}
