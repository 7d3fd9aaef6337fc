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
    intent: Option<(Notice, Instant)>,
    said: Option<(Notice, Instant)>,
    interjected: Option<Instant>,
}

impl Voice {
    pub fn intend(&mut self, notice: Notice, now: Instant) {
        self.intent = Some((notice, self.intent.take().map_or(now, |(_, since)| since)));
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
        (Some(notice.clone()), BETWEEN_REPEATS)
    }
}

/// Figures such as free space drift without being news.
fn is_repeat(said: &Notice, new: &Notice) -> bool {
    let words = |notice: &Notice| notice.message.replace(|c: char| c.is_ascii_digit() || c == '.', "");
    (&said.about, said.reason) == (&new.about, new.reason) && words(said) == words(new)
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
            (60, "1.5Gi left"),
            (61, "no agent"),
            (62, "no pool"),
            (1900, "no agent"),
        ];
        assert_eq!(script.map(|(seconds, message)| says(seconds, message)), [false, true, false, true, false, true]);
    }

    #[test]
    fn the_same_words_about_another_object_are_news() {
        let notice = |name| Notice {
            about: crate::model::Node::reference(name),
            reason: Reason::VolumeLost,
            message: "gone".into(),
        };
        assert!(is_repeat(&notice("a"), &notice("a")) && !is_repeat(&notice("a"), &notice("b")));
    }
}
