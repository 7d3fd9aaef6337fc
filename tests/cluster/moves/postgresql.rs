//! Debian's PostgreSQL is moved under pgbench.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread,
};

use serde_json::{Value, json};
use support::{
    cluster::{
        api::{await_gone, create, delete, get},
        fixture::Fixture,
        moves::{Move, await_copies, shared_fixture},
        objects::{self, IMAGE},
    },
    process::{harness_variable, run, try_run},
    wait::{eventually, until},
};

/// The image has only BusyBox. PostgreSQL and its libraries are mounted from the machine.
const SERVER: &str = r#"
if [ ! -e $PGDATA ]; then
  /postgresql/bin/initdb --data-checksums --no-locale --no-sync --auth=trust --username=postgres
  echo 'host all all all trust' >>$PGDATA/pg_hba.conf
fi
chmod 700 $PGDATA
exec /postgresql/bin/postgres -h '*' -k '' -c shared_buffers=16MB -c jit=off"#;

fn installation() -> String {
    format!("{}/postgresql", harness_variable("BERTH_TOOLS"))
}

fn add_database(fixture: &Fixture) {
    let installation = installation();
    let from_machine = [
        (&*installation, "/postgresql"),
        ("/usr", "/usr"),
        ("/usr/lib", "/lib"),
        ("/usr/lib64", "/lib64"),
        ("/etc/passwd", "/etc/passwd"),
    ];
    let from_machine = from_machine.iter().filter(|(path, _)| std::path::Path::new(path).exists()).enumerate();
    let (volumes, mut mounts): (Vec<Value>, Vec<Value>) = from_machine
        .map(|(n, (path, at))| {
            let name = format!("machine-{n}");
            (
                json!({"name": name, "hostPath": {"path": path}}),
                json!({"name": name, "mountPath": at, "readOnly": true}),
            )
        })
        .unzip();
    mounts.push(json!({"name": "data", "mountPath": "/data"}));
    let container = json!({
        "name": "main",
        "image": IMAGE,
        "command": ["sh", "-ec", SERVER],
        "env": [{"name": "PGDATA", "value": "/data/pg"}, {"name": "LD_LIBRARY_PATH", "value": "/postgresql/libraries"}],
        "volumeMounts": mounts,
        "lifecycle": {"preStop": {"exec": {"command": ["kill", "-INT", "1"]}}},
    });
    let user = json!({"runAsUser": 65534, "runAsGroup": 65534, "fsGroup": 65534});
    let pod = json!({"spec": {"containers": [container], "volumes": volumes, "securityContext": user}});
    let labels = json!({"app": "db"});
    let spec = json!({
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": objects::preferring("node-1", pod)["spec"]},
        "volumeClaimTemplates": [objects::claim("data", &fixture.name, "256Mi")],
    });
    create(&sets(fixture), json!({"metadata": {"name": "db"}, "spec": spec}));
}

fn sets(fixture: &Fixture) -> String {
    format!("/apis/apps/v1/namespaces/{}/statefulsets", fixture.name)
}

/// One of PostgreSQL's clients, for the address that the pod at this URL has now.
fn client(pod: &str, program: &str, arguments: &[&str]) -> Command {
    let address = || get(pod)["status"]["podIP"].as_str().map(String::from);
    let mut command = Command::new(format!("{}/bin/{program}", installation()));
    command.args(arguments).env("LD_LIBRARY_PATH", format!("{}/libraries", installation()));
    command.env("PGHOST", until("the pod has an address", address, Option::is_some).unwrap());
    command.envs([("PGUSER", "postgres"), ("PGDATABASE", "postgres"), ("PGCONNECT_TIMEOUT", "2")]);
    command
}

/// Runs pgbench for a few seconds or until the server goes. Returns how many transactions were acknowledged.
fn run_pgbench(pod: &str) -> u64 {
    let output = client(pod, "pgbench", &["--no-vacuum", "--client=2", "--rate=300", "--time=3"]).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    let count = report.lines().find_map(|line| line.strip_prefix("number of transactions actually processed: "));
    count.map_or(0, |count| count.parse().unwrap())
}

fn move_under_load(layout: &str) {
    let (_slot, fixture) = shared_fixture(&format!("pg-{}", layout.to_lowercase()));
    fixture.storage(3, json!({"volumes": {"layout": layout}}));
    add_database(&fixture);
    let pod = &fixture.url("pods/db-0");
    until("the server is ready", || try_run(&mut client(pod, "pg_isready", &[])), Result::is_ok).unwrap();
    run(&mut client(pod, "pgbench", &["--initialize", "--quiet"]));
    let (pv, claim) = (fixture.await_bound("data-db-0"), get(&fixture.claim_url("data-db-0")));

    let (acknowledged, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let await_transactions = || {
        let before = acknowledged.load(SeqCst);
        eventually("transactions are acknowledged", || acknowledged.load(SeqCst) > before);
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                eventually("pgbench gets through", || {
                    let count = run_pgbench(pod);
                    acknowledged.fetch_add(count, SeqCst);
                    count > 0 || is_over.load(SeqCst)
                });
            }
        });
        let moved = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            await_transactions();
            Move::start(&fixture, "data-db-0", json!({})).await_success();
            assert_ne!(fixture.node_of("db-0"), pv.node());
            await_transactions();
        }));
        is_over.store(true, SeqCst);
        moved.unwrap();
    });

    let query = |sql: &str| run(&mut client(pod, "psql", &["--no-align", "--tuples-only", "--command", sql]));
    let (recorded, acknowledged): (u64, _) =
        (query("select count(*) from pgbench_history").parse().unwrap(), acknowledged.into_inner());
    // Each of the two clients may have lost the answer to one commit.
    assert!((acknowledged..=acknowledged + 2).contains(&recorded), "{recorded} of {acknowledged} transactions");
    assert_eq!(query("select sum(abalance) from pgbench_accounts"), query("select sum(delta) from pgbench_history"));
    assert_eq!(run(&mut client(pod, "pg_amcheck", &["--install-missing", "--heapallindexed", "--parent-check"])), "");
    assert_eq!(get(&fixture.claim_url("data-db-0"))["metadata"]["uid"], claim["metadata"]["uid"]);

    delete(&sets(&fixture));
    delete(&fixture.claim_url("data-db-0"));
    await_gone(&pv.url());
    await_copies(&pv, &[]);
}

#[test]
fn a_database_on_a_directory_keeps_every_acknowledged_transaction() {
    move_under_load("Directory");
}

#[test]
fn a_database_on_an_image_keeps_every_acknowledged_transaction() {
    move_under_load("Image");
}
