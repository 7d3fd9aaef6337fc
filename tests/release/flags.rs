//! The programs' commands, flags and environment variables, as `-h` shows them.

use std::collections::{BTreeMap, BTreeSet};

use support::golden::releases;

use crate::output;

/// In a golden file, before each command and its help.
const PROMPT: &str = "$ ";

#[derive(Default)]
struct Flag {
    short: Option<String>,
    takes_value: bool,
    is_required: bool,
    variable: Option<String>,
    default: Option<String>,
    /// Empty if it takes any.
    choices: BTreeSet<String>,
}

fn help(command: &str) -> String {
    let words = Vec::from_iter(command.split(' ').chain(["-h"]));
    output(words[0], &words[1..])
}

/// The help of a command and of all below it.
fn transcript(command: &str) -> String {
    let help = help(command);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let below = names.filter(|name| !["", "help"].contains(name)).map(|name| transcript(&format!("{command} {name}")));
    format!("\n{PROMPT}{command}\n{help}{}", String::from_iter(below))
}

/// Flags by their long names, and other arguments by their places.
fn parse(help: &str) -> BTreeMap<String, Flag> {
    let (usage, rest) = help.split_once("Usage: ").unwrap().1.split_once('\n').unwrap();
    let mut entries = Vec::<String>::new();
    for line in rest.lines() {
        let (indent, text) = (line.len() - line.trim_start().len(), line.trim_start());
        match entries.last_mut() {
            Some(entry) if indent > 6 => *entry += &format!("  {text}"),
            _ if text.starts_with(['-', '<', '[']) => entries.push(text.into()),
            _ => {}
        }
    }
    let mut places = 1..;
    let parse_entry = |entry: &String| {
        let head = Vec::from_iter(entry.split("  ").next().unwrap().split([' ', ',']));
        let note = |key: &str| Some(entry.split_once(&format!("[{key}: "))?.1.split_once(']')?.0.to_owned());
        let long = head.iter().find(|word| word.starts_with("--"));
        let flag = Flag {
            short: head.iter().find(|word| word.len() == 2 && word.starts_with('-')).map(ToString::to_string),
            takes_value: head.iter().any(|word| word.starts_with(['<', '['])),
            is_required: long.map_or(entry.starts_with('<'), |long| usage.split(' ').any(|word| word == *long)),
            variable: note("env"),
            // One with spaces is prose, which may be reworded.
            default: note("default").filter(|default| !default.contains(' ')),
            choices: note("possible values").iter().flat_map(|list| list.split(", ")).map(Into::into).collect(),
        };
        (long.map_or_else(|| format!("argument {}", places.next().unwrap()), ToString::to_string), flag)
    };
    entries.iter().map(parse_entry).collect()
}

fn change(old: Option<&Flag>, new: Option<&Flag>) -> Option<&'static str> {
    let Some(new) = new else { return Some("is gone") };
    let Some(old) = old else { return new.is_required.then_some("is new and required") };
    let changes = [
        (old.short.is_some() && old.short != new.short, "has lost its short form"),
        (old.takes_value != new.takes_value, "has changed whether it takes a value"),
        (new.is_required && !old.is_required, "has become required"),
        (old.variable.is_some() && old.variable != new.variable, "has lost its environment variable"),
        (old.default != new.default && !old.is_required, "has another default"),
        (
            !new.choices.is_empty() && (old.choices.is_empty() || !old.choices.is_subset(&new.choices)),
            "takes fewer values",
        ),
    ];
    changes.into_iter().find_map(|(has_changed, how)| has_changed.then_some(how))
}

#[test]
fn commands_and_flags_keep_their_names_variables_and_defaults() {
    for release in releases() {
        for program in ["berth-agent", "berth-controller", "kubectl-berth"] {
            let (file, mut breaks) = (format!("flags/{program}.txt"), Vec::new());
            let golden = release.file(&file, || transcript(program));
            assert!(golden.starts_with(&format!("\n{PROMPT}{program}\n")));
            for (command, old) in golden.split(&format!("\n{PROMPT}")).filter_map(|part| part.split_once('\n')) {
                let (old, new) = (parse(old), parse(&help(command)));
                assert!(old.contains_key("--help"), "the help of {command} is not understood");
                for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
                    breaks.extend(change(old.get(name), new.get(name)).map(|how| format!("{command}: {name} {how}")));
                }
            }
            release.assert_unbroken(&file, &breaks);
        }
    }
}

#[test]
fn the_spelling_that_the_help_does_not_show_still_works() {
    assert_eq!(help("kubectl-berth enroll"), help("kubectl-berth enrol"));
}
