//! Keeps a connection usable after a reply that needed no body, such as a refusal.
//!
//! If such a body is dropped before it has all arrived, hyper closes the connection without saying so, and the client
//! loses the next request that it sends there.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::body::MAX_BYTES;

/// A request's body, which is thrown away in the background if no handler begins to read it.
pub struct RequestBody {
    body: Option<Incoming>,
    is_unread: bool,
    client_timeout: Duration,
}

impl RequestBody {
    pub fn new(body: Incoming, client_timeout: Duration) -> Self {
        Self { is_unread: !body.is_end_stream(), body: Some(body), client_timeout }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.is_unread = false;
        self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or_else(SizeHint::default, Body::size_hint)
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some((body, runtime)) = self.body.take_if(|_| self.is_unread).zip(Handle::try_current().ok()) {
            runtime.spawn(timeout(self.client_timeout, discard(body)));
        }
    }
}

async fn discard(mut body: Incoming) {
    let mut received = 0;
    while received <= MAX_BYTES
        && let Some(Ok(frame)) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await
    {
        received += frame.data_ref().map_or(0, Bytes::len);
    }
}
