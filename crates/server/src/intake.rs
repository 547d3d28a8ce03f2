//! A body's way to the engine: parse it, wait for its images, and prepare it. Only the wait is on the async threads.

use std::ops::ControlFlow;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::json::Fields;

/// A large picture takes a gigabyte while it is decoded.
static DECODING_TURNS: Semaphore = Semaphore::const_new(4);

type Finish<T> = Box<dyn FnOnce(&App, &[Vec<u8>]) -> Result<T, ApiError> + Send>;

/// What is left to do once the files of some URLs are there.
pub struct Pending<T> {
    urls: Vec<Arc<str>>,
    finish: Finish<T>,
}

impl<T: Send + 'static> Pending<T> {
    pub fn new(
        urls: Vec<Arc<str>>,
        finish: impl FnOnce(&App, &[Vec<u8>]) -> Result<T, ApiError> + Send + 'static,
    ) -> Self {
        Self { urls, finish: Box::new(finish) }
    }

    pub fn ready(value: T) -> Self {
        Self::new(Vec::new(), |_, _| Ok(value))
    }

    pub fn urls(&self) -> &[Arc<str>] {
        &self.urls
    }

    pub fn then<U: Send + 'static>(
        self,
        next: impl FnOnce(&App, T) -> Result<U, ApiError> + Send + 'static,
    ) -> Pending<U> {
        Pending::new(self.urls, move |app, files| next(app, (self.finish)(app, files)?))
    }

    pub fn all(parts: Vec<Self>) -> Pending<Vec<T>> {
        Pending::new(parts.iter().flat_map(Self::urls).cloned().collect(), |app, mut files| {
            let finish =
                |part: Self| (part.finish)(app, files.split_off(..part.urls.len()).unwrap_or_default());
            parts.into_iter().map(finish).collect()
        })
    }
}

impl App {
    /// For a body that needs no more than parsing.
    pub async fn read<T: DeserializeOwned + Send + 'static>(
        self: &Arc<Self>,
        body: JsonBody,
    ) -> Result<T, ApiError> {
        self.blocking(move |_| body.parse()?.take()).await
    }

    pub async fn intake<T: Send + 'static>(
        self: &Arc<Self>,
        body: JsonBody,
        translate: impl FnOnce(&Self, Fields) -> Result<Pending<T>, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if body.is_late {
            return Err(ApiError::unavailable("The server is shutting down. Try another, or again later"));
        }
        // Without images, all is done in one visit to a blocking thread.
        let first = self.blocking(move |app| match translate(app, body.parse()?)? {
            Pending { urls, finish } if urls.is_empty() => finish(app, &[]).map(ControlFlow::Break),
            pending => Ok(ControlFlow::Continue(pending)),
        });
        let Pending { urls, finish } = match first.await? {
            ControlFlow::Break(done) => return Ok(done),
            ControlFlow::Continue(pending) => pending,
        };
        let files = self.fetcher.fetch(urls).await?;
        let turn = DECODING_TURNS.acquire().await;
        self.blocking(move |app| {
            // The work goes on if the client hangs up, and so must keep its turn.
            let _turn = turn;
            finish(app, &files)
        })
        .await
    }
}
