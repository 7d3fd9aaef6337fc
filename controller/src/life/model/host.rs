//! A real agent, in this process, with one pool in a scratch folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use berth_agent::Embedded;
use berth_shared::proto::{self, CleanPhase, VolumeState};
use clap::Parser;
use futures::StreamExt;
use tokio::runtime::{Builder, Runtime};
use tonic::Request;

#[derive(Clone, Debug)]
pub enum Call {
    Configure(proto::ConfigureRequest),
    Prepare(proto::PrepareRequest),
    Commit(proto::CommitRequest),
    Expand(proto::ExpandRequest),
    Clean(proto::CleanRequest),
}

pub struct Host {
    pub name: String,
    dir: PathBuf,
    process: Option<(Embedded, Runtime)>,
    pub is_mounted: bool,
}

impl Host {
    pub fn new(scratch: &Path, name: &str) -> Self {
        let mut host = Self { name: name.into(), dir: scratch.join(name), process: None, is_mounted: true };
        fs::create_dir_all(&host.dir).unwrap();
        host.restart();
        host
    }

    pub fn pool(&self) -> PathBuf {
        self.dir.join("pool")
    }

    /// A volume's file, whether or not the agent can see the disk.
    pub fn file(&self, volume: &str) -> PathBuf {
        self.dir.join(if self.is_mounted { "pool" } else { "away" }).join("volumes").join(volume).join("data/precious")
    }

    /// Takes the disk out of the agent's sight, or brings it back.
    pub fn remount(&mut self) {
        let (pool, away) = (self.pool(), self.dir.join("away"));
        match self.is_mounted {
            true => fs::rename(&pool, away).and_then(|()| fs::write(&pool, "")).unwrap(),
            false => fs::remove_file(&pool).and_then(|()| fs::rename(away, &pool)).unwrap(),
        }
        self.is_mounted = !self.is_mounted;
    }

    pub fn restart(&mut self) {
        self.process = None;
        let dir = self.dir.display();
        let words = format!(
            "agent --node={} --host-roots={dir} --state-dir={dir}/state --run-dir={dir}/run --host-mountinfo=/proc/self/mountinfo",
            self.name
        );
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let agent =
            runtime.block_on(async { berth_agent::embedded(&berth_agent::Options::parse_from(words.split(' '))) });
        self.process = Some((agent.unwrap(), runtime));
        // Wipes resume by themselves.
        while self.info().volumes.iter().any(|volume| volume.state() == VolumeState::Wiping) {
            self.process.as_ref().unwrap().1.block_on(tokio::task::yield_now());
        }
    }

    pub fn info(&self) -> proto::Info {
        let (agent, runtime) = self.process.as_ref().unwrap();
        runtime.block_on(agent.get_info(Request::new(Default::default()))).unwrap().into_inner()
    }

    /// Returns nothing if the call fails. With `dies`, the agent is restarted before it answers.
    pub fn call(&mut self, call: Call, dies: bool) -> Option<proto::Volume> {
        let (agent, runtime) = self.process.as_ref().unwrap();
        let answer = runtime.block_on(async {
            match call {
                Call::Configure(request) => {
                    agent.configure(Request::new(request)).await.ok().map(|_| Default::default())
                }
                Call::Prepare(request) => agent.prepare(Request::new(request)).await.ok()?.into_inner().volume,
                Call::Commit(request) => agent.commit(Request::new(request)).await.ok()?.into_inner().volume,
                Call::Expand(request) => agent.expand(Request::new(request)).await.ok()?.into_inner().volume,
                Call::Clean(request) => {
                    let mut wipe = agent.clean(Request::new(request)).await.ok()?.into_inner();
                    while !dies && wipe.next().await.unwrap().unwrap().phase() != CleanPhase::Done {}
                    Some(Default::default())
                }
            }
        });
        if dies {
            self.restart();
        }
        answer.filter(|_| !dies)
    }
}
