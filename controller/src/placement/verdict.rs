//! Why a node cannot take a claim, in words that name the remedy.

use std::{
    fmt,
    mem::{Discriminant, discriminant},
};

use berth_shared::bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unfit<'a> {
    #[error("it does not exist")]
    NoNode,
    #[error("it lacks the pool, since the nodeSelector of LocalStorage {0} leaves it out")]
    NotOffered(&'a str),
    #[error("it is outside the allowedTopologies of the class {0}")]
    OutsideTopology(&'a str),
    #[error("{0}")]
    Hostname(&'a str),
    #[error("{0}")]
    NoAgent(&'a str),
    #[error("it lacks the pool: see the status of the LocalStorage")]
    NoPool,
    #[error("its pool {path} is unusable: {problem}")]
    PoolProblem { path: &'a str, problem: &'a str },
    #[error("it is full: {path} has {room} left and {needs} is needed: free some space or add a disk")]
    Full { path: &'a str, room: Bytes, needs: Bytes },
    #[error("the pod's claims fit one by one, but not together ({0}): free some space or add a disk")]
    NotTogether(Bytes),
    #[error("Berth gave up searching for pools that hold the pod's claims together: use fewer claims, or add a disk")]
    TooHardToPack,
    #[error("the claim's group is Required to spread and has a member in {key}={domain}: add a node, or use Preferred")]
    GroupTaken { key: &'a str, domain: &'a str },
    #[error("it has no label {0}, which the claim's group is Required to spread over: add it")]
    NoDomain(&'a str),
    #[error("its Node cannot be read: run kubectl berth status")]
    UnreadableNode,
    #[error("it is not Ready")]
    NotReady,
    #[error("it is cordoned")]
    Cordoned,
    #[error("its taint {0} is not tolerated")]
    Tainted(&'a str),
    #[error("the pod's node selector or affinity rules it out")]
    PodSelector,
    #[error("the pod's other volumes are not there")]
    OtherVolume,
    #[error("another pod's anti-affinity keeps the pod away")]
    Repelled,
    #[error("it has too little {0} left for the pod")]
    Short(&'a str),
}

impl Unfit<'_> {
    /// Whether the scheduler can see this for itself, from the nodes and the published capacity.
    pub fn is_published(&self) -> bool {
        self.concerns_storage()
            && !matches!(self, Self::NotTogether(_) | Self::TooHardToPack | Self::GroupTaken { .. } | Self::NoDomain(_))
    }

    /// The reason without its figures, and without the pool or domain that is its example.
    pub fn cause(&self) -> String {
        match self {
            Self::Full { .. } => "full".into(),
            Self::NotTogether(_) => "not together".into(),
            Self::GroupTaken { .. } => "group".into(),
            Self::PoolProblem { problem, .. } => (*problem).into(),
            other => other.to_string(),
        }
    }

    /// Whether waiting for this node is in vain.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::NoNode | Self::NotOffered(_) | Self::OutsideTopology(_))
    }

    fn concerns_storage(&self) -> bool {
        use Unfit::*;
        !matches!(self, NotReady | Cordoned | Tainted(_) | PodSelector | OtherVolume | Repelled | Short(_))
    }
}

/// Why a claim waits.
#[derive(Debug)]
pub struct Why {
    pub message: String,
    /// Equal for two messages that differ only in their figures and examples.
    pub cause: String,
}

impl From<String> for Why {
    fn from(message: String) -> Self {
        Self { cause: message.clone(), message }
    }
}

impl From<Verdicts<'_>> for Why {
    fn from(verdicts: Verdicts) -> Self {
        let (mut kinds, mut causes, about_storage) = (Vec::new(), Vec::new(), verdicts.concern_storage());
        for (_, unfit) in verdicts.0.iter().filter(|(_, unfit)| unfit.concerns_storage() || !about_storage) {
            if !kinds.contains(&discriminant(unfit)) {
                kinds.push(discriminant(unfit));
                causes.push(unfit.cause());
            }
        }
        causes.sort();
        Self { message: verdicts.to_string(), cause: causes.join(". ") }
    }
}

/// The reason for each node.
#[derive(Debug, Default)]
pub struct Verdicts<'a>(Vec<(&'a str, Unfit<'a>)>);

impl<'a> Verdicts<'a> {
    pub fn push(&mut self, node: &'a str, unfit: Unfit<'a>) {
        self.0.push((node, unfit));
    }

    pub fn concern_storage(&self) -> bool {
        self.0.iter().any(|(_, unfit)| unfit.concerns_storage())
    }
}

/// One example of each kind of reason, with storage first, so that it fits an Event at any number of nodes.
impl fmt::Display for Verdicts<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds: Vec<(Discriminant<Unfit>, &str, &Unfit, usize)> = Vec::new();
        for (node, unfit) in &self.0 {
            match kinds.iter_mut().find(|(kind, ..)| *kind == discriminant(unfit)) {
                Some((.., more)) => *more += 1,
                None => kinds.push((discriminant(unfit), node, unfit, 0)),
            }
        }
        kinds.sort_by_key(|(_, _, unfit, _)| !unfit.concerns_storage());
        write!(f, "none of {} nodes fits", self.0.len())?;
        kinds.into_iter().try_for_each(|(_, node, unfit, more)| match more {
            0 => write!(f, ". {node}: {unfit}"),
            more => write!(f, ". {node} (and {more} more): {unfit}"),
        })
    }
}
