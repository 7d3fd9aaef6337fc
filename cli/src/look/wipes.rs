//! `wipes`.

use std::{collections::BTreeMap, time::Duration};

use berth_shared::{
    proto::{CleanPhase, Volume, VolumeState},
    text,
};
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;
use tokio::time::sleep;

use crate::{
    Finding,
    cluster::Cluster,
    options::Only,
    output::{self, Cell, Row, bar, cell, size},
    picture::Picture,
};

const BAR: &str =
    "{prefix}  {bar:24} {binary_bytes}/{binary_total_bytes}  {binary_bytes_per_sec}  {eta} left  {wide_msg}";
const SPINNER: &str = "{prefix}  {spinner} {wide_msg}";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WipeRow {
    node: String,
    volume: String,
    namespace: String,
    claim: String,
    phase: String,
    wiped_bytes: u64,
    total_bytes: u64,
    removed_entries: u64,
    seconds_left: Option<u64>,
    detail: String,
}

impl WipeRow {
    fn new(node: &str, volume: &Volume) -> Option<Self> {
        let (wipe, claim) = (volume.wipe.clone().unwrap_or_default(), volume.claim.clone().unwrap_or_default());
        (volume.state() == VolumeState::Wiping).then(|| Self {
            node: node.into(),
            volume: volume.id.clone(),
            namespace: claim.namespace,
            claim: claim.name,
            phase: format!(
                "{:?}",
                if wipe.phase() == CleanPhase::Unspecified { CleanPhase::Waiting } else { wipe.phase() }
            ),
            wiped_bytes: wipe.wiped_bytes,
            total_bytes: wipe.total_bytes,
            removed_entries: wipe.removed_entries,
            seconds_left: wipe.seconds_left,
            detail: wipe.detail,
        })
    }
}

impl Row for WipeRow {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        let left =
            self.seconds_left.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)).to_string());
        vec![
            ("NODE", cell(&self.node)),
            ("VOLUME", cell(&self.volume)),
            ("+NAMESPACE", cell(&self.namespace)),
            ("CLAIM", cell(&self.claim)),
            ("PHASE", cell(&self.phase).red_if(self.phase == "Failed")),
            (
                "PROGRESS",
                if self.total_bytes > 0 {
                    bar(self.wiped_bytes, self.total_bytes).coloured(None)
                } else {
                    cell(format!("{} files", self.removed_entries))
                },
            ),
            ("+TOTAL", size(self.total_bytes)),
            ("LEFT", cell(left.unwrap_or_default())),
            ("DETAIL", cell(&self.detail)),
        ]
    }
}

pub async fn run(cluster: &Cluster, only: &Only, watch: bool) -> anyhow::Result<Finding> {
    let picture = Picture::take(cluster, only).await?;
    let mut rows: Vec<_> = picture.volumes().filter_map(|(node, volume)| WipeRow::new(node, volume)).collect();
    let draws = watch && cluster.options.output.is_none() && console::user_attended();
    let (screen, mut bars) = (MultiProgress::with_draw_target(ProgressDrawTarget::stdout()), BTreeMap::new());
    loop {
        if draws {
            draw(&screen, &mut bars, &rows)?;
        }
        if !draws || rows.is_empty() {
            output::list(cluster.options.output, &rows, "No wipes are under way.")?;
        }
        if !watch || rows.is_empty() {
            return Ok(picture.completeness());
        }
        sleep(Duration::from_secs(1)).await;
        let mut nodes: Vec<_> = rows.drain(..).map(|row| row.node).collect();
        nodes.dedup();
        for node in &nodes {
            rows.extend(
                picture.inventory(cluster, node).await?.volumes.iter().filter_map(|volume| WipeRow::new(node, volume)),
            );
        }
    }
}

fn draw(screen: &MultiProgress, bars: &mut BTreeMap<String, ProgressBar>, rows: &[WipeRow]) -> anyhow::Result<()> {
    let name = |row: &WipeRow| text::printable(&format!("{} {}", row.node, row.volume), 200);
    for (name, _) in bars
        .extract_if(.., |shown, _| rows.iter().all(|row| name(row) != *shown))
        .inspect(|(_, bar)| bar.finish_and_clear())
    {
        screen.println(format!("{name}  done"))?;
    }
    for row in rows {
        let bar = bars.entry(name(row)).or_insert_with(|| screen.add(ProgressBar::no_length().with_prefix(name(row))));
        bar.set_style(ProgressStyle::with_template(if row.total_bytes > 0 { BAR } else { SPINNER })?);
        if bar.length() != Some(row.total_bytes) {
            bar.set_length(row.total_bytes);
            bar.set_position(row.wiped_bytes);
            bar.reset_eta();
        }
        bar.set_position(row.wiped_bytes);
        let files =
            (row.total_bytes == 0 && row.detail.is_empty()).then(|| format!("{} files removed", row.removed_entries));
        bar.set_message(files.unwrap_or_else(|| text::printable(&row.detail, 500)));
        bar.tick();
    }
    Ok(())
}
