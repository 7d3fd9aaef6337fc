//! The commands that change something. Each writes the annotations that an admin could, and waits for the result.

pub mod adopt;
pub mod disks;
pub mod nodes;

use std::io::{self, IsTerminal};

use anyhow::ensure;

use crate::{options::Care, output::remark};

impl Care {
    /// Whether to go on with something that loses nothing.
    pub fn goes_on(self) -> bool {
        if self.dry_run {
            remark("This was a dry run: nothing was changed.");
        }
        !self.dry_run
    }

    /// Whether to go on with something that can. A no is an error.
    pub fn confirm(self, question: &str) -> anyhow::Result<bool> {
        if !self.goes_on() {
            return Ok(false);
        }
        if !self.yes {
            ensure!(io::stdin().is_terminal(), "nothing was changed, since there is no terminal to ask on: give --yes");
            eprint!("{question} [y/N] ");
            let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
            ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "declined: nothing was changed");
        }
        Ok(true)
    }
}
