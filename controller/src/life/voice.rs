//! When to say why a volume waits: not for a hiccup, not at every retry, and again before the Event expires.

use std::time::{Duration, Instant};

use crate::events::Notice;

const HICCUP: Duration = Duration::from_secs(1);
const BETWEEN_NEWS: Duration = Duration::from_secs(10);
/// The API server keeps an Event for an hour by default.
const BETWEEN_REPEATS: Duration = Duration::from_secs(1800);

#[derive(Default)]
pub struct Voice {
    /// What there is to say, and since when there has been something.
    intent: Option<(Statement, Instant)>,
    said: Option<(Statement, Instant)>,
    interjected: Option<Instant>,
}

#[derive(Clone)]
struct Statement {
    notice: Notice,
    /// Without figures, such as free space, which drift without being news.
    cause: String,
}

impl Voice {
    pub fn intend(&mut self, notice: Notice, now: Instant) {
        let cause = notice.message.clone();
        self.intend_because(notice, &cause, now);
    }

    /// Likewise for a notice that is news only if `cause` has changed.
    pub fn intend_because(&mut self, notice: Notice, cause: &str, now: Instant) {
        let statement = Statement { notice, cause: without_figures(cause) };
        self.intent = Some((statement, self.intent.take().map_or(now, |(_, since)| since)));
    }

    /// Whether a step that may recur, such as handing a claim back, is worth an Event this time.
    pub fn interject(&mut self, now: Instant) -> bool {
        self.interjected.take_if(|at| *at + BETWEEN_REPEATS <= now);
        *self.interjected.get_or_insert(now) == now
    }

    /// What to say now, and how long until it is worth asking again.
    pub fn due(&mut self, now: Instant) -> (Option<Notice>, Duration) {
        let Some((notice, since)) = &self.intent else { return (None, BETWEEN_REPEATS) };
        let at = match &self.said {
            None => *since + HICCUP,
            Some((said, at)) if is_repeat(said, notice) => *at + BETWEEN_REPEATS,
            Some((_, at)) => *at + BETWEEN_NEWS,
        };
        if at > now {
            return (None, at - now);
        }
        self.said = Some((notice.clone(), now));
        (Some(notice.notice.clone()), BETWEEN_REPEATS)
    }
}

/// Drops each number, with the unit of a size.
fn without_figures(text: &str) -> String {
    let mut parts = text.split(|c: char| c.is_ascii_digit() || c == '.');
    let first = parts.next().unwrap_or_default();
    let units = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let rest = parts.map(|part| units.iter().find_map(|unit| part.strip_prefix(unit)).unwrap_or(part));
    [first].into_iter().chain(rest).collect()
}

fn is_repeat(said: &Statement, new: &Statement) -> bool {
    (&said.notice.about, said.notice.reason, &said.cause) == (&new.notice.about, new.notice.reason, &new.cause)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::Reason;

    #[test]
    fn a_wait_is_told_soon_then_when_it_changes_then_before_its_event_expires() {
        let (mut voice, start) = (Voice::default(), Instant::now());
        let mut says = |seconds, message: &str| {
            let now = start + Duration::from_secs(seconds);
            voice.intend(
                Notice { about: Default::default(), reason: Reason::ProvisioningFailed, message: message.into() },
                now,
            );
            voice.due(now).0.is_some()
        };
        let script = [
            (0, "1Gi left"),
            (1, "1Gi left"),
            (60, "999.5Mi left"),
            (61, "no agent"),
            (62, "no pool"),
            (1900, "no agent"),
        ];
        assert_eq!(script.map(|(seconds, message)| says(seconds, message)), [false, true, false, true, false, true]);
    }

    #[test]
    fn the_same_words_about_another_object_are_news() {
        let notice = |name| Statement {
            notice: Notice {
                about: crate::model::Node::reference(name),
                reason: Reason::VolumeLost,
                message: "gone".into(),
            },
            cause: "gone".into(),
        };
        assert!(is_repeat(&notice("a"), &notice("a")) && !is_repeat(&notice("a"), &notice("b")));
    }
}
