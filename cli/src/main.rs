//! `kubectl berth`. It changes only Kubernetes objects, and reads the agents through the API server.

mod act;
mod cluster;
mod import;
mod look;
mod options;
mod output;
mod picture;

use std::{io, process::ExitCode};

use berth_shared::text;
use clap::{CommandFactory, Parser};
use cluster::Cluster;
use options::{Command, Options};

/// How a command ended that did not fail.
#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    Fine,
    /// It found a problem, or could not see everything.
    Trouble,
}

async fn run(Options { common, command }: Options) -> anyhow::Result<Finding> {
    let cluster = async || Cluster::connect(common.clone()).await;
    match command {
        Command::Status => look::status::run(&cluster().await?).await,
        Command::Pools(only) => look::pools::run(&cluster().await?, &only, false).await,
        Command::Devices(only) => look::pools::run(&cluster().await?, &only, true).await,
        Command::Volumes(only) => look::volumes::volumes(&cluster().await?, &only).await,
        Command::Orphans(only) => look::volumes::orphans(&cluster().await?, &only).await,
        Command::Wipes { only, watch } => look::wipes::run(&cluster().await?, &only, watch).await,
        Command::Why { claim } => look::why::run(&cluster().await?, &claim).await,
        Command::CheckUninstall => look::uninstall::run(&cluster().await?).await,
        Command::Adopt(wish) => act::adopt::adopt(&cluster().await?, &wish, false).await,
        Command::Undelete(wish) => act::adopt::adopt(&cluster().await?, &wish, true).await,
        Command::Purge { volume, only, care } => act::adopt::purge(&cluster().await?, &volume, &only, care).await,
        Command::Enrol(disk) => act::disks::enrol(&cluster().await?, &disk).await,
        Command::Cordon(disk) => act::disks::cordon(&cluster().await?, &disk, true).await,
        Command::Uncordon(disk) => act::disks::cordon(&cluster().await?, &disk, false).await,
        Command::Hold { node, release, care } => act::nodes::hold(&cluster().await?, &node, !release, care).await,
        Command::Forget { node, disk, care } => {
            act::nodes::forget(&cluster().await?, &node, disk.as_deref(), care).await
        }
        Command::Import(options) => import::run(common, &options).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Options::command(), "kubectl-berth", &mut script);
            output::raw(&String::from_utf8_lossy(&script)).map(|()| Finding::Fine)
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    berth_shared::tls::install_provider();
    match run(Options::parse()).await {
        Ok(Finding::Fine) => ExitCode::SUCCESS,
        Ok(Finding::Trouble) => ExitCode::from(3),
        Err(error) if error.is::<output::Closed>() => ExitCode::from(141),
        Err(error) => {
            io::Write::flush(&mut io::stdout()).ok();
            eprintln!("error: {}", text::printable(&text::chain(&*error), 4096));
            ExitCode::FAILURE
        }
    }
}
