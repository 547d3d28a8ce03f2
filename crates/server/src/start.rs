//! What a dialect knows of a request before it runs.

use std::time::Instant;

use sconce_chat::{BeamSearch, Pace};

use crate::metrics::Dialect;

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
