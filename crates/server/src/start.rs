//! What a dialect knows of a request before it runs.

use std::time::Instant;

use sconce_chat::{BeamSearch, Pace};

/// The APIs that metrics and the memory budget tell apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Chat,
    Responses,
    Other,
}

pub struct Start {
    pub id: String,
    pub dialect: Dialect,
    pub pace: Pace,
    pub beams: Option<BeamSearch>,
    pub arrived: Instant,
}

impl Start {
    pub fn whole(id: String, arrived: Instant) -> Self {
        Self { id, dialect: Dialect::Other, pace: Pace::Whole, beams: None, arrived }
    }

    /// Whether tokens stay in memory until the reply has ended.
    pub fn keeps_tokens(&self) -> bool {
        self.pace == Pace::Whole || self.dialect == Dialect::Responses || self.beams.is_some()
    }
}
