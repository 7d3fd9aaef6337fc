//! A LocalVolumeMove.

use std::time::Duration;

use berth_api::{CopyLocation, MovePhase, MoveProgress};
use berth_core::objects::Move;
use serde::Serialize;

use crate::output::{Cell, Row};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveRow {
    name: String,
    namespace: String,
    /// All claims that move together.
    claims: Vec<String>,
    phase: MovePhase,
    /// The reason of the condition `Waiting`, while that is true.
    waits_for: Option<String>,
    source: Option<CopyLocation>,
    destination: Option<CopyLocation>,
    progress: Option<MoveProgress>,
    expected_pause: Option<String>,
    message: String,
    #[serde(skip)]
    needs_admin: bool,
}

impl MoveRow {
    pub fn new(the_move: &Move) -> Self {
        let Move { spec, status, .. } = the_move;
        let first = status.volumes.first();
        let others = status.volumes.iter().skip(1).map(|volume| volume.claim.clone());
        Self {
            name: the_move.name.clone(),
            namespace: spec.claim.namespace.clone(),
            claims: std::iter::once(spec.claim.name.clone()).chain(others).collect(),
            phase: status.phase,
            waits_for: status.waits_for().map(|reason| reason.to_string()),
            source: first.map(|volume| volume.source.clone()),
            destination: first.map(|volume| volume.destination.clone()),
            progress: status.progress.clone(),
            expected_pause: status.expected_pause.clone(),
            message: status.message.clone(),
            needs_admin: status.phase == MovePhase::Failed
                || status.waits_for().is_some_and(|reason| !reason.is_intended()),
        }
    }
}

impl Row for MoveRow {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        let node = |end: &Option<CopyLocation>| end.as_ref().map_or_else(Cell::empty, |end| Cell::text(&end.node));
        let pool = |end: &Option<CopyLocation>| end.as_ref().map_or_else(Cell::empty, |end| Cell::text(&end.pool));
        let progress = self.progress.as_ref().filter(|_| !self.phase.is_final());
        let left =
            progress.and_then(|progress| progress.seconds_left).map(|left| Duration::from_secs(left.unsigned_abs()));
        vec![
            ("MOVE", Cell::text(&self.name)),
            ("NAMESPACE", Cell::text(&self.namespace)),
            ("CLAIMS", Cell::text(self.claims.join(","))),
            ("PHASE", Cell::text(self.phase).red_if(self.needs_admin)),
            ("FROM", node(&self.source)),
            ("+FROM POOL", pool(&self.source)),
            ("TO", node(&self.destination)),
            ("+TO POOL", pool(&self.destination)),
            (
                "PROGRESS",
                progress.map_or_else(Cell::empty, |pass| Cell::bar(pass.percent.unsigned_abs(), 100).coloured(None)),
            ),
            ("+RATE", Cell::size(progress.map(|pass| pass.bytes_per_second.unsigned_abs()))),
            ("LEFT", left.map_or_else(Cell::empty, |left| Cell::text(humantime::format_duration(left)))),
            ("PAUSE", Cell::text(self.expected_pause.as_deref().unwrap_or_default())),
            ("MESSAGE", Cell::text(&self.message)),
        ]
    }
}
