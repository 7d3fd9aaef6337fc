//! `completion`: print a completion script for a shell.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{options::Options, outcome::Outcome, output};

pub fn run(shell: Shell) -> anyhow::Result<Outcome> {
    // `generate` panics if a write fails, so it does not write to standard output itself.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Options::command(), "kubectl-berth", &mut script);
    output::print_unescaped(&String::from_utf8_lossy(&script))?;
    Ok(Outcome::Success)
}
