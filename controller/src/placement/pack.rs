//! Picking a pool for each of a pod's claims, so that no filesystem is overbooked.
//!
//! That is exponential at worst, and placement holds the lock on the world. So the search is bounded for each node, and
//! for one placement over all nodes.

use std::cmp::Reverse;

use berth_shared::{bytes::Bytes, proto::Pool};

use super::{
    demand::{Demand, Want},
    verdict::Unfit,
};

/// What one placement may try beyond each node's own share.
pub const SPARE_TRIES: usize = 100_000;
/// The most of those that one node gets. It is enough to search six claims on four disks in full.
const SPARE_TRIES_PER_NODE: usize = 20_000;

/// A pool that one want could use.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub pool: &'a Pool,
    /// The place of its filesystem among those of the node.
    pub filesystem: usize,
    /// Zero where the volume exists already, and all the room of a whole disk. The least comes first.
    pub needs: Bytes,
    /// Members of the want's group in the pool.
    pub crowd: usize,
}

struct Search<'s, 'a> {
    wants: &'s [Want<'a>],
    choices: &'s [Vec<Choice<'a>>],
    /// What each filesystem has left after `picked`.
    rooms: Vec<Bytes>,
    picked: Vec<Choice<'a>>,
    tries_left: usize,
    gave_up: bool,
}

/// One of `choices` for each want. `rooms` is what each filesystem has free.
pub fn pack<'a>(
    demand: &Demand<'a>,
    choices: &[Vec<Choice<'a>>],
    rooms: &[Bytes],
) -> Result<Vec<Choice<'a>>, Unfit<'a>> {
    let too_large = || Unfit::NotTogether(demand.wants.iter().map(|want| want.order.request.size).sum());
    let least: Bytes = choices.iter().filter_map(|own| own.iter().map(|choice| choice.needs).min()).sum();
    if least > rooms.iter().copied().sum() {
        return Err(too_large());
    }
    // A node's own share covers the first pass, in which each claim takes the best pool.
    let own_share = 2 * choices.iter().map(Vec::len).sum::<usize>();
    let spare = demand.spare_tries.get().min(SPARE_TRIES_PER_NODE);
    let mut search = Search {
        wants: &demand.wants,
        choices,
        rooms: rooms.to_vec(),
        picked: Vec::new(),
        tries_left: own_share + spare,
        gave_up: false,
    };
    let is_packed = search.pick_rest();
    demand.spare_tries.set(demand.spare_tries.get() - spare.saturating_sub(search.tries_left));
    match is_packed {
        true => Ok(search.picked),
        false if search.gave_up => Err(Unfit::TooHardToPack),
        false => Err(too_large()),
    }
}

impl Search<'_, '_> {
    /// Picks a pool for each remaining want, trying the best first.
    fn pick_rest(&mut self) -> bool {
        let next = self.picked.len();
        let Some((want, own)) = self.wants.get(next).zip(self.choices.get(next)) else { return true };
        let Some(tries_left) = self.tries_left.checked_sub(own.len()) else {
            self.gave_up = true;
            return false;
        };
        self.tries_left = tries_left;
        let earlier = self.wants.iter().zip(&self.picked);
        let mates = earlier.filter(|(other, _)| want.spread.is_some() && other.order.group == want.order.group);
        let mates: Vec<_> = mates.map(|(_, picked)| picked.pool).collect();
        let rank = |choice: &Choice| {
            let room = *self.rooms.get(choice.filesystem).filter(|room| choice.needs <= **room)?;
            let crowd = choice.crowd + mates.iter().filter(|pool| std::ptr::eq(**pool, choice.pool)).count();
            Some((choice.needs, crowd, Reverse(room)))
        };
        let mut ranked: Vec<_> = own.iter().filter_map(|choice| Some((rank(choice)?, *choice))).collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        for ((_, _, Reverse(room)), choice) in ranked {
            self.set_room(choice.filesystem, room - choice.needs);
            self.picked.push(choice);
            if self.pick_rest() {
                return true;
            }
            self.picked.pop();
            self.set_room(choice.filesystem, room);
            if self.gave_up {
                break;
            }
        }
        false
    }

    fn set_room(&mut self, filesystem: usize, room: Bytes) {
        self.rooms.get_mut(filesystem).into_iter().for_each(|left| *left = room);
    }
}
