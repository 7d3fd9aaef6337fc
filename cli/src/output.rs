//! Tables, JSON and YAML. Whatever comes from the cluster is escaped before it reaches a terminal.

use std::io::{self, Write};

use berth_shared::{bytes::Bytes, text};
use console::{Color, Style, measure_text_width};
use serde::Serialize;

use crate::options::Format;

/// The reader of standard output has gone.
#[derive(Debug, thiserror::Error)]
#[error("the output is closed")]
pub struct Closed;

pub fn raw(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        written => Ok(written?),
    }
}

pub fn say(line: impl AsRef<str>) -> anyhow::Result<()> {
    raw(&format!("{}\n", text::printable(line.as_ref(), 4096)))
}

/// To standard error.
pub fn remark(line: impl AsRef<str>) {
    eprintln!("{}", text::printable(line.as_ref(), 4096));
}

pub struct Cell {
    text: String,
    colour: Option<Color>,
}

pub fn cell(text: impl ToString) -> Cell {
    let text = text::printable(&text.to_string(), 2048);
    Cell { text: if text.is_empty() { "-".into() } else { text }, colour: None }
}

pub fn size(bytes: impl Into<Option<u64>>) -> Cell {
    cell(bytes.into().map(|bytes| Bytes(bytes).to_string()).unwrap_or_default())
}

pub fn yes_or_no(holds: bool) -> Cell {
    cell(if holds { "yes" } else { "no" })
}

pub fn bar(part: u64, whole: u64) -> Cell {
    let Some(percent) = (u128::from(part) * 100).checked_div(whole.into()) else { return cell("") };
    let filled = usize::try_from(percent.div_ceil(10)).unwrap_or(10).min(10);
    cell(format!("[{:.<10}] {percent:>3}%", "#".repeat(filled))).coloured((percent >= 90).then_some(Color::Yellow))
}

impl Cell {
    pub fn coloured(self, colour: Option<Color>) -> Self {
        Self { colour, ..self }
    }

    pub fn red_if(self, is_bad: bool) -> Self {
        self.coloured(is_bad.then_some(Color::Red))
    }
}

/// Its fields are the plugin's JSON, and so part of Berth's contract.
pub trait Row: Serialize {
    /// With their headings. One that begins with `+` is for `-o wide`.
    fn cells(&self) -> Vec<(&'static str, Cell)>;
}

/// Returns false, and prints nothing, unless the format is JSON or YAML.
pub fn for_programs(format: Option<Format>, value: &impl Serialize) -> anyhow::Result<bool> {
    match format {
        Some(Format::Json) => raw(&format!("{}\n", serde_json::to_string_pretty(value)?))?,
        Some(Format::Yaml) => raw(&serde_saphyr::to_string(value)?)?,
        Some(Format::Wide) | None => return Ok(false),
    }
    Ok(true)
}

pub fn list(format: Option<Format>, items: &[impl Row], if_none: &str) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct List<'a, T> {
        items: &'a [T],
    }
    match for_programs(format, &List { items })? {
        true => Ok(()),
        false if items.is_empty() => {
            remark(if_none);
            Ok(())
        }
        false => table(format, items),
    }
}

pub fn table(format: Option<Format>, rows: &[impl Row]) -> anyhow::Result<()> {
    let is_shown = |(heading, _): &(&str, Cell)| format == Some(Format::Wide) || !heading.starts_with('+');
    let headings = rows.iter().take(1).map(|row| {
        row.cells().into_iter().filter(is_shown).map(|(heading, _)| cell(heading.trim_start_matches('+'))).collect()
    });
    let body = rows.iter().map(|row| row.cells().into_iter().filter(is_shown).map(|(_, cell)| cell).collect());
    let lines: Vec<Vec<Cell>> = headings.chain(body).collect();
    let mut widths = vec![0; lines.first().map_or(0, Vec::len)];
    for line in &lines {
        widths.iter_mut().zip(line).for_each(|(widest, cell)| *widest = measure_text_width(&cell.text).max(*widest));
    }
    lines.iter().try_for_each(|line| {
        let padded = line.iter().zip(&widths).map(|(Cell { text, colour }, width)| {
            let style = colour.map_or_else(Style::new, |colour| Style::new().fg(colour));
            format!("{}{}", style.apply_to(text), " ".repeat(width + 3 - measure_text_width(text)))
        });
        raw(&format!("{}\n", padded.collect::<String>().trim_end()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_never_longer_than_full_and_shows_any_use() {
        let bars = [(0, 10), (1, 100), (30, 10), (1, 0)].map(|(part, whole)| bar(part, whole).text);
        assert_eq!(bars, ["[..........]   0%", "[#.........]   1%", "[##########] 300%", "-"]);
    }
}
