//! Collects what a parser finds, under the rules that all formats share.

use super::{CallDelta, Offer};

#[derive(Default)]
pub struct Sink {
    pub text: String,
    pub calls: Vec<CallDelta>,
    /// White space, which is dropped if a call follows.
    blank: String,
    /// How many calls have begun, and how many of those that are shown are complete.
    begun: usize,
    ended: usize,
    /// Only the first call is shown.
    single: bool,
    forced: bool,
}

impl Sink {
    pub fn new(offer: &Offer) -> Self {
        Self { single: !offer.parallel, forced: offer.forced, ..Self::default() }
    }

    /// Text after the first call is dropped.
    pub fn text(&mut self, text: &str) {
        if self.begun > 0 || self.forced {
            return;
        }
        let visible = text.trim_end();
        if !visible.is_empty() {
            self.text.extend([&std::mem::take(&mut self.blank), visible]);
        }
        self.blank += &text[visible.len()..];
    }

    pub fn begin(&mut self, name: &str) {
        self.blank.clear();
        self.begun += 1;
        if self.shows_call() {
            self.calls.push(CallDelta {
                index: self.begun - 1,
                name: Some(name.into()),
                ..CallDelta::default()
            });
        }
    }

    /// Adds JSON text to the arguments of the latest call.
    pub fn arguments(&mut self, json: &str) {
        if json.is_empty() || !self.shows_call() {
            return;
        }
        match self.calls.last_mut() {
            Some(call) => call.arguments += json,
            None => self.calls.push(CallDelta {
                index: self.begun - 1,
                arguments: json.into(),
                ..CallDelta::default()
            }),
        }
    }

    /// Adds text to the JSON string that is open in the arguments.
    pub fn escaped(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        self.arguments(&quoted[1..quoted.len() - 1]);
    }

    pub fn key(&mut self, key: &str) {
        self.arguments(&format!("{}: ", serde_json::Value::from(key)));
    }

    /// The call's arguments are complete.
    pub fn end(&mut self) {
        self.ended += usize::from(self.shows_call());
    }

    /// Returns whether there are calls, and all of them are complete.
    pub fn finish(&mut self) -> bool {
        self.text += &std::mem::take(&mut self.blank);
        self.begun > 0 && self.ended == if self.single { 1 } else { self.begun }
    }

    fn shows_call(&self) -> bool {
        !self.single || self.begun == 1
    }
}
