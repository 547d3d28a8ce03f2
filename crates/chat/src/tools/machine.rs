//! What each tool format's parser implements.

use super::Offer;
use super::cursor::{Cursor, Wait};
use super::sink::Sink;

pub trait Machine: Send + Sync {
    /// Moves the cursor or changes state. If it has to wait, it changes nothing but the cursor, which is put back.
    fn step(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait>;
    /// The model has ended its answer, and all of it has been read.
    fn end(&mut self, sink: &mut Sink);
}
