//! A controller's watch of an agent's inventory. It sends changes only when it is told to, so it can fall behind.
//!
//! The pools are on a filesystem that others use too. So that a seed repeats itself, free space is rounded down to
//! whole claims. Each call also ends with an empty change, whether or not others have written, which is never delayed
//! by itself.

use std::collections::{BTreeMap, VecDeque};

use berth_shared::{
    bytes::Bytes,
    proto::{Change, Pool, WatchResponse, watch_response::Update},
};
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::grpc::Messages;

pub struct InventoryWatch {
    from_agent: Messages<WatchResponse>,
    /// The messages that are on their way, grouped by the call that caused them.
    in_flight: VecDeque<Vec<WatchResponse>>,
    to_controller: mpsc::UnboundedSender<WatchResponse>,
    /// The pools as of the last message, by their index.
    pools: BTreeMap<u32, Pool>,
    revision: u64,
    claim_size: Bytes,
}

impl InventoryWatch {
    /// Returns the watch, and the stream for the controller.
    pub fn open(from_agent: Messages<WatchResponse>, claim_size: Bytes) -> (Self, Messages<WatchResponse>) {
        let (to_controller, receiver) = mpsc::unbounded_channel();
        let watch = Self {
            from_agent,
            in_flight: VecDeque::new(),
            to_controller,
            pools: BTreeMap::new(),
            revision: 0,
            claim_size,
        };
        (watch, UnboundedReceiverStream::new(receiver).map(Ok).boxed())
    }

    pub fn is_abandoned(&self) -> bool {
        self.to_controller.is_closed()
    }

    /// Takes what the agent has sent since the last call.
    pub fn collect(&mut self) {
        let mut messages = Vec::new();
        while let Some(message) = self.from_agent.next().now_or_never().flatten() {
            let mut update = message.unwrap().update.unwrap();
            if self.round(&mut update) {
                messages.push(WatchResponse { update: Some(update) });
            }
        }
        let has_news = !messages.is_empty();
        let empty = Change { revision: self.revision, pool_count: self.pools.len() as u32, ..Change::default() };
        messages.push(WatchResponse { update: Some(Update::Change(empty)) });
        if has_news {
            self.in_flight.push_back(messages);
        } else if let Some(earlier) = self.in_flight.back_mut() {
            earlier.extend(messages);
        } else {
            messages.into_iter().for_each(|message| drop(self.to_controller.send(message)));
        }
    }

    /// Sends the changes from at most this many calls. Returns whether there were any.
    pub fn send(&mut self, calls: usize) -> bool {
        let count = calls.min(self.in_flight.len());
        for message in self.in_flight.drain(..count).flatten() {
            self.to_controller.send(message).ok();
        }
        count > 0
    }

    /// Returns whether the update still changes anything.
    fn round(&mut self, update: &mut Update) -> bool {
        let round = |pool: &mut Pool| {
            if let Some(filesystem) = &mut pool.filesystem {
                filesystem.available_bytes -= filesystem.available_bytes % self.claim_size.0;
                filesystem.used_bytes = 0;
            }
        };
        match update {
            Update::Snapshot(info) => {
                self.revision = info.revision;
                info.pools.iter_mut().for_each(round);
                self.pools = (0..).zip(info.pools.clone()).collect();
                true
            }
            Update::Change(change) => {
                self.revision = change.revision;
                change.pools.values_mut().for_each(round);
                change.pools.retain(|index, pool| self.pools.insert(*index, pool.clone()).as_ref() != Some(pool));
                let removed_pools = self.pools.split_off(&change.pool_count);
                [change.pools.len(), removed_pools.len(), change.changed.len(), change.removed.len()] != [0; 4]
            }
        }
    }
}
