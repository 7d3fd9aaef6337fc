//! `--dry-run`, `--yes`, and the question before a change that can lose data.

use std::io::{self, IsTerminal};

use anyhow::ensure;

use crate::{options::ChangeOptions, output};

/// For a change that loses no data. Returns false, and says so, in a dry run.
pub fn unless_dry_run(options: ChangeOptions) -> bool {
    if options.dry_run {
        output::eprint_line("This was a dry run: nothing was changed.");
    }
    !options.dry_run
}

/// For a change that can lose data. Returns false in a dry run, and fails if the user declines.
pub fn ask(options: ChangeOptions, question: &str) -> anyhow::Result<bool> {
    if !unless_dry_run(options) {
        return Ok(false);
    }
    if !options.yes {
        ensure!(io::stdin().is_terminal(), "nothing was changed, since there is no terminal to ask on: give --yes");
        eprint!("{question} [y/N] ");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "declined: nothing was changed");
    }
    Ok(true)
}
