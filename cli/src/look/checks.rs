//! What a check has found.

use std::collections::BTreeMap;

use console::Color;
use serde::Serialize;

use crate::{
    Finding,
    options::Format,
    output::{self, Cell, Row, cell},
};

/// Without `-o wide`, one kind of problem gets so many lines.
const OF_A_KIND: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug, Serialize)]
pub enum Level {
    Problem,
    /// Worth knowing, and perhaps intended.
    Note,
}

#[derive(Clone, Serialize)]
pub struct Check {
    pub level: Level,
    pub check: String,
    pub subject: String,
    /// The cause and the remedy.
    pub message: String,
}

impl Check {
    pub fn new(level: Level, check: &str, subject: impl ToString, message: impl ToString) -> Self {
        Self { level, check: check.into(), subject: subject.to_string(), message: message.to_string() }
    }
}

impl Row for Check {
    fn cells(&self) -> Vec<(&'static str, Cell)> {
        let colour = if self.level == Level::Problem { Color::Red } else { Color::Yellow };
        let level = cell(format!("{:?}", self.level)).coloured(Some(colour));
        vec![
            ("LEVEL", level),
            ("+CHECK", cell(&self.check)),
            ("SUBJECT", cell(&self.subject)),
            ("MESSAGE", cell(&self.message)),
        ]
    }
}

pub fn finding(checks: &[Check]) -> Finding {
    if checks.iter().any(|check| check.level == Level::Problem) { Finding::Trouble } else { Finding::Fine }
}

/// The worst first, and few of each kind unless the format is wide.
pub fn show(format: Option<Format>, checks: &[Check]) -> anyhow::Result<()> {
    let (mut shown, mut counts) = (checks.to_vec(), BTreeMap::<_, usize>::new());
    shown.sort_by_key(|check| check.level);
    shown.retain(|check| {
        format.is_some() || *counts.entry(check.check.clone()).and_modify(|count| *count += 1).or_default() < OF_A_KIND
    });
    output::table(format, &shown)?;
    match checks.len() - shown.len() {
        0 => Ok(()),
        more => output::say(format!("{more} more of these kinds: -o wide shows them.")),
    }
}
