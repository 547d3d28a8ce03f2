//! Finds stop strings in text that arrives in pieces.

use super::OutputRules;

#[derive(Default)]
pub struct StopScanner {
    /// The end of the text, in which a stop string may yet begin.
    held: String,
}

impl StopScanner {
    /// Returns the text that is now safe to show, and the stop string that ends it, if one does. While not
    /// `armed`, matches are passed over.
    pub fn push<'a>(
        &mut self,
        piece: &str,
        rules: &'a OutputRules,
        armed: bool,
    ) -> (String, Option<&'a str>) {
        let seen = self.held.len();
        self.held.push_str(piece);
        let matches =
            rules.stop.iter().filter(|stop| armed && stop.len() <= self.held.len()).filter_map(|stop| {
                let from = self.held.ceil_char_boundary((seen + 1).saturating_sub(stop.len()));
                Some((from + self.held[from..].find(stop.as_str())? + stop.len(), stop.as_str()))
            });
        if let Some((end, stop)) = matches.min_by_key(|&(end, _)| end) {
            self.held.truncate(if rules.include_stop { end } else { end - stop.len() });
            return (self.finish(), Some(stop));
        }
        let longest = rules.stop.iter().map(String::len).max().unwrap_or(0);
        let safe = self.held.floor_char_boundary((self.held.len() + 1).saturating_sub(longest));
        (self.held.drain(..safe).collect(), None)
    }

    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(stop: &[&str], include_stop: bool) -> OutputRules {
        OutputRules {
            stop: stop.iter().map(|&stop| stop.into()).collect(),
            include_stop,
            skip_special_tokens: true,
        }
    }

    #[test]
    fn the_match_that_ends_first_wins_wherever_the_text_is_cut() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let mut word =
                |most| (0..rng.usize(1..most)).map(|_| ['a', 'é', '世'][rng.usize(..3)]).collect::<String>();
            let (pieces, stops) = ([0; 5].map(|_| word(4)), [word(7), word(5)]);
            let (text, rules) = (pieces.concat(), rules(&[&stops[0], &stops[1]], rng.bool()));
            let first = (0..=text.len()).filter(|&end| text.is_char_boundary(end)).find_map(|end| {
                Some((end, stops.iter().find(|stop| text[..end].ends_with(*stop))?.as_str()))
            });
            let kept = first
                .map_or(text.len(), |(end, stop)| if rules.include_stop { end } else { end - stop.len() });

            let (mut scanner, mut shown) = (StopScanner::default(), String::new());
            let stop = pieces.iter().find_map(|piece| {
                let (text, stop) = scanner.push(piece, &rules, true);
                shown += &text;
                stop
            });
            assert_eq!((&*(shown + &scanner.finish()), stop), (&text[..kept], first.map(|(_, stop)| stop)));
        }
    }

    #[test]
    fn a_match_that_ended_before_arming_does_not_count() {
        let (mut scanner, rules) = (StopScanner::default(), rules(&["ab", "xxxxx"], false));
        assert_eq!(scanner.push("aba", &rules, false), (String::new(), None));
        assert_eq!(scanner.push("bc", &rules, true), ("ab".into(), Some("ab")));
    }
}
