//! A body's way to the engine: parse it, wait for its images and documents, and prepare it.
//! Only the wait is on the async threads.

use std::ops::ControlFlow;
use std::sync::Arc;

use sconce_chat::{Attachment, Fetched, File};
use sconce_engine::Charge;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::json::Fields;

/// Limits how many requests decode files at once.
/// Decoding takes a core, and may wait for memory on a thread that others need.
static DECODING_TURNS: Semaphore = Semaphore::const_new(4);

type Finish<T> = Box<dyn FnOnce(&App, &[Fetched], &Charge) -> Result<T, ApiError> + Send>;

/// The rest of a request's preparation, which waits for the files of its attachments.
pub struct Pending<T> {
    attachments: Vec<Attachment>,
    finish: Finish<T>,
}

impl<T: Send + 'static> Pending<T> {
    pub fn new(
        attachments: Vec<Attachment>,
        finish: impl FnOnce(&App, &[Fetched], &Charge) -> Result<T, ApiError> + Send + 'static,
    ) -> Self {
        Self { attachments, finish: Box::new(finish) }
    }

    pub fn without_files(finish: impl FnOnce(&App, &Charge) -> Result<T, ApiError> + Send + 'static) -> Self {
        Self::new(Vec::new(), |app, _, memory| finish(app, memory))
    }

    pub fn then<U: Send + 'static>(
        self,
        next: impl FnOnce(&App, T) -> Result<U, ApiError> + Send + 'static,
    ) -> Pending<U> {
        Pending::new(self.attachments, move |app, files, memory| {
            next(app, (self.finish)(app, files, memory)?)
        })
    }

    /// Hands an error to the next step as a value, in place of failing.
    pub fn with_result(self) -> Pending<Result<T, ApiError>> {
        Pending::new(self.attachments, move |app, files, memory| Ok((self.finish)(app, files, memory)))
    }

    pub fn all(parts: Vec<Self>) -> Pending<Vec<T>> {
        Pending::new(
            parts.iter().flat_map(|part| &part.attachments).cloned().collect(),
            |app, mut files, memory| {
                let finish = |part: Self| {
                    (part.finish)(app, files.split_off(..part.attachments.len()).unwrap_or_default(), memory)
                };
                parts.into_iter().map(finish).collect()
            },
        )
    }
}

impl App {
    /// Reads a body that needs no more than parsing.
    pub async fn read<T: DeserializeOwned + Send + 'static>(
        self: &Arc<Self>,
        body: JsonBody,
    ) -> Result<T, ApiError> {
        self.blocking(move |_| body.parse()?.take()).await
    }

    /// Parses a body, has `translate` convert it, fetches the files that it names, and finishes its preparation.
    pub async fn intake<T: Send + 'static>(
        self: &Arc<Self>,
        body: JsonBody,
        translate: impl FnOnce(&Self, Fields) -> Result<Pending<T>, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if body.began_in_shutdown {
            return Err(ApiError::unavailable("The server is shutting down. Try another, or again later"));
        }
        let memory = body.memory.clone();
        // Without attachments, all is done in one visit to a blocking thread.
        let first = self.blocking(move |app| {
            let (fields, temporary_bytes) = body.parse_charged()?;
            let progress = match translate(app, fields)? {
                Pending { attachments, finish } if attachments.is_empty() => {
                    ControlFlow::Break(finish(app, &[], &body.memory)?)
                }
                pending => ControlFlow::Continue(pending),
            };
            Ok((progress, temporary_bytes))
        });
        let (progress, mut temporary_bytes) = first.await?;
        let done = match progress {
            ControlFlow::Break(done) => done,
            ControlFlow::Continue(Pending { attachments, finish }) => {
                let files = self.fetcher.fetch(attachments, &memory).await?;
                temporary_bytes += files.iter().flatten().map(File::capacity).sum::<usize>();
                let turn = DECODING_TURNS.acquire().await;
                let memory = memory.clone();
                let last = self.blocking(move |app| {
                    // The work goes on if the client hangs up, and so must keep its turn.
                    let _turn = turn;
                    finish(app, &files, &memory)
                });
                last.await?
            }
        };
        memory.shrink(temporary_bytes);
        Ok(done)
    }
}
