//! The benchmarks that `make bench` runs.

mod chart;
mod claims;
mod floor;
mod footprint;
mod placement;
mod run;
mod scale;

use clap::Parser;

#[derive(Parser)]
enum Part {
    /// Time StorageClasses in the current kubectl context, beside a provisioner that only writes the PV
    Claims(claims::Options),
    /// Berth's API requests, memory and idle load, on the test cluster
    Footprint,
    /// A controller with 1,000 agents, on a test cluster that has no nodes
    Scale,
    /// The placement function alone
    Placement,
}

pub fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied().unwrap_or(f64::NAN)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    berth_shared::tls::install_provider();
    match Part::parse() {
        Part::Claims(options) => claims::run(options).await,
        Part::Footprint => footprint::run().await,
        Part::Scale => scale::run().await,
        Part::Placement => placement::run(),
    }
}
