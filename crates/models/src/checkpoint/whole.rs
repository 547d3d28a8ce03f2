//! Keeps a whole tensor in memory while its rows are read, for layouts that spread each row over all of it.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

/// The tensor's elements and the number of rows that are yet to be read. It is empty before the first and after the last.
#[derive(Default)]
pub struct WholeTensor<T>(Mutex<Option<(Arc<Vec<T>>, usize)>>);

impl<T> WholeTensor<T> {
    /// The elements, for a caller that reads `rows` of the `all_rows`. Calls `read` unless they are in memory.
    pub fn get(
        &self,
        rows: usize,
        all_rows: usize,
        read: impl FnOnce() -> io::Result<Vec<T>>,
    ) -> io::Result<Arc<Vec<T>>> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (elements, unread) = match kept.take() {
            Some(kept) => kept,
            None => (Arc::new(read()?), all_rows),
        };
        *kept = (unread > rows).then(|| (elements.clone(), unread - rows));
        Ok(elements)
    }
}
