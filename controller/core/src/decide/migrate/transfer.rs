//! The calls that make one pass over one volume: `Export` at the source, then `PrepareCopy` and `Fill` at the destination.

use std::net::{IpAddr, SocketAddr};

use berth_api::{CopyLocation, MovedVolume};
use berth_shared::{
    bytes::Bytes,
    proto::{self, CopyRef, Pass},
};

use super::plan::{self, Needs};
use crate::{
    decide::requests,
    errors::AgentError,
    objects::{AgentVolume, Claim, Move, Pv},
    state::{ClusterState, cleanup},
};

pub struct Transfer {
    pub volume: MovedVolume,
    pub export: proto::ExportRequest,
    /// `None` if the destination has the copy already.
    prepare: Option<proto::PrepareCopyRequest>,
    fill: proto::FillRequest,
    source_address: IpAddr,
}

/// What came of a [`Transfer`].
pub struct Report {
    pub volume: MovedVolume,
    /// What the source holds, if its agent has measured that.
    pub content: Option<Bytes>,
    /// What is reserved for its copy.
    pub room: Bytes,
    pub result: Result<proto::FillResponse, Failure>,
}

pub enum Failure {
    Export(AgentError),
    Prepare(AgentError),
    Fill(AgentError),
}

pub(super) fn copy_ref(the_move: &Move, volume: &MovedVolume, location: &CopyLocation) -> Option<CopyRef> {
    Some(requests::copy_ref(&volume.id, &location.into(), &the_move.uid))
}

/// The copy at the destination, if it is this move's.
pub(super) fn own_copy<'a>(state: &'a ClusterState, the_move: &Move, volume: &MovedVolume) -> Option<&'a AgentVolume> {
    let copy = state.agents.volume_at(&volume.id, &(&volume.destination).into())?;
    (copy.moves.last() == Some(&the_move.uid)).then_some(copy)
}

/// Ends the move's right to read the source.
pub fn revocations(the_move: &Move) -> impl Iterator<Item = proto::ExportRequest> {
    the_move.status.volumes.iter().map(|volume| proto::ExportRequest {
        copy: copy_ref(the_move, volume, &volume.source),
        pv_uid: volume.persistent_volume_uid.to_string(),
        revoke: true,
    })
}

impl Transfer {
    /// Fails, with the cause and the remedy, unless both pools are ready.
    pub(super) fn new(
        state: &ClusterState,
        the_move: &Move,
        volume: &MovedVolume,
        (pv, claim): (&Pv, &Claim),
        needs: &Needs,
        pass: Pass,
    ) -> Result<Self, String> {
        let source_location = (&volume.source).into();
        state.agents.ready_pool(&source_location)?;
        let destination = state.agents.ready_pool(&(&volume.destination).into())?;
        let source = state.agents.volume_at(&volume.id, &source_location).ok_or("the volume is not in its pool")?;
        let room = plan::least_size(state, pv, claim).max(needs.get(&volume.id).copied().unwrap_or_default());
        let prepare = own_copy(state, the_move, volume).is_none().then(|| proto::PrepareCopyRequest {
            copy: copy_ref(the_move, volume, &volume.destination),
            volume: Some(proto::PrepareRequest {
                claim: Some(claim.reference.to_proto()),
                layout: destination.layout,
                block: pv.block,
                fs_type: if pv.is_xfs { "xfs" } else { source.fs_type() }.into(),
                cleanup: cleanup::effective(state, pv).ok().map(|cleanup| cleanup.to_proto(false)),
                ..Default::default()
            }),
            source_generation: source.generation,
            source_moves: source.moves.iter().map(ToString::to_string).collect(),
            sector_bytes: 0,
        });
        let limit = the_move.spec.bandwidth_limit().unwrap_or_default();
        Ok(Self {
            volume: volume.clone(),
            export: proto::ExportRequest {
                copy: copy_ref(the_move, volume, &volume.source),
                pv_uid: volume.persistent_volume_uid.to_string(),
                revoke: false,
            },
            prepare,
            fill: proto::FillRequest {
                copy: copy_ref(the_move, volume, &volume.destination),
                pass: pass.into(),
                room_bytes: room.0,
                bytes_per_second: limit.0.div_ceil(the_move.status.volumes.len() as u64),
                ..Default::default()
            },
            source_address: state.agents.address(&volume.source.node).ok_or("the source's agent has no address")?,
        })
    }

    pub fn room(&self) -> Bytes {
        Bytes(self.fill.room_bytes)
    }

    pub fn after_exporting(
        &self,
        export: proto::ExportResponse,
    ) -> (Option<proto::PrepareCopyRequest>, proto::FillRequest) {
        let room_bytes = self.fill.room_bytes.max(export.content_bytes.unwrap_or(0));
        let mut prepare = self.prepare.clone();
        if let Some(proto::PrepareCopyRequest { volume: Some(volume), sector_bytes, .. }) = &mut prepare {
            volume.size_bytes = room_bytes;
            *sector_bytes = export.sector_bytes;
        }
        let source_address = SocketAddr::new(self.source_address, export.port.try_into().unwrap_or(0)).to_string();
        (prepare, proto::FillRequest { source_address, token: export.token, room_bytes, ..self.fill.clone() })
    }
}

impl Report {
    /// The volume's size stands in for a measurement that is missing, or that the pass has proved wrong.
    pub(super) fn estimated_content(&self) -> Bytes {
        let done = self.result.as_ref().map_or(0, |fill| fill.done_bytes);
        self.content.filter(|content| content.percent(110).0 >= done).unwrap_or(self.room)
    }

    /// Why the destination cannot take the copy, if that is the problem.
    pub(super) fn refusal(&self) -> Option<&str> {
        use crate::errors::AgentErrorKind::{NoSpace, OperationFailed};
        match &self.result {
            Ok(fill) if fill.is_disk_full => Some("its disk has filled up: free some space"),
            Err(Failure::Fill(error)) if error.kind == NoSpace => Some(&error.message),
            Err(Failure::Prepare(error)) if matches!(error.kind, NoSpace | OperationFailed) => Some(&error.message),
            _ => None,
        }
    }

    /// Why the call or the latest pass has failed.
    pub(super) fn problem(&self) -> Option<String> {
        let problem = match &self.result {
            // The next pass gets the room that this one has asked for.
            Ok(fill) if fill.problem.is_empty() || fill.needed_bytes > self.room.0 => return None,
            Ok(fill) => fill.problem.clone(),
            Err(Failure::Export(error) | Failure::Prepare(error) | Failure::Fill(error)) => error.to_string(),
        };
        Some(format!("the copy of the claim {} fails: {problem}", self.volume.claim))
    }

    pub(super) fn note_needs(&self, needs: &mut Needs) {
        let needed = self.result.as_ref().map_or(0, |fill| fill.needed_bytes);
        let known = needs.entry(self.volume.id.clone()).or_default();
        *known = Bytes(needed).max(self.content.unwrap_or_default()).max(*known);
    }
}
