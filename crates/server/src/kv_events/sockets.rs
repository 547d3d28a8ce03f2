//! One replica's ZeroMQ sockets: a PUB for its batches, and a ROUTER that replays the latest of them.

use std::collections::VecDeque;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Bytes;
use futures_util::StreamExt;
use tokio::sync::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};
use zeromq::{PubSocket, RouterSocket, Socket, SocketEvent, SocketRecv, SocketSend, ZmqMessage};

use super::KvEventsConfig;
use super::wire::Batch;

const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);
/// The time for a peer to take a connection, or one message of a replay.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// The sequence number that ends a replay: -1.
const END: [u8; 8] = [0xff; 8];

pub struct Sockets {
    config: KvEventsConfig,
    /// `None` until a publisher that does not bind has connected.
    publisher: Mutex<Option<PubSocket>>,
    replayer: Option<Mutex<RouterSocket>>,
    /// The batches that can be replayed, each with its sequence number.
    latest: Mutex<VecDeque<(u64, Bytes)>>,
}

async fn bind<S: Socket>(endpoint: &str) -> Result<S> {
    // A server that was killed has left its socket's file behind.
    if let Some(file) = endpoint.strip_prefix("ipc://")
        && std::fs::metadata(file).is_ok_and(|file| file.file_type().is_socket())
        && UnixStream::connect(file).is_err()
    {
        std::fs::remove_file(file)?;
    }
    let mut socket = S::new();
    let bound = socket.bind(&endpoint.replace("://*:", "://0.0.0.0:")).await;
    bound.map(|_| socket).with_context(|| format!("--kv-events-config: cannot listen on {endpoint}"))
}

fn message(first: Bytes, rest: impl IntoIterator<Item = Bytes>) -> ZmqMessage {
    let mut message = ZmqMessage::from(first);
    rest.into_iter().for_each(|frame| message.push_back(frame));
    message
}

impl Sockets {
    pub async fn open(config: KvEventsConfig) -> Result<Self> {
        let publisher = if config.binds() { Some(bind(&config.endpoint).await?) } else { None };
        let replayer = match &config.replay_endpoint {
            Some(endpoint) => Some(Mutex::new(bind(endpoint).await?)),
            None => None,
        };
        Ok(Self { config, publisher: publisher.into(), replayer, latest: Mutex::default() })
    }

    pub async fn serve(self, replica: usize, batches: UnboundedReceiver<Batch>) {
        tokio::select! {
            () = self.publish(replica, batches) => {}
            () = self.stay_connected(), if !self.config.binds() => {}
            Some(()) = self.replay() => {}
        }
    }

    fn topic(&self) -> Bytes {
        self.config.topic.clone().into()
    }

    async fn publish(&self, replica: usize, mut batches: UnboundedReceiver<Batch>) {
        for number in 0u64.. {
            let Some(batch) = batches.recv().await else { return };
            let payload = match batch.encode(replica, self.config.integer_hashes) {
                Ok(payload) => Bytes::from(payload),
                Err(error) => return tracing::error!("Cannot publish KV cache events: {error}"),
            };
            if self.replayer.is_some() {
                let mut latest = self.latest.lock().await;
                latest.push_back((number, payload.clone()));
                let excess = latest.len().saturating_sub(self.config.buffer_steps);
                latest.drain(..excess);
            }
            if let Some(socket) = &mut *self.publisher.lock().await {
                // It never waits: a subscriber whose queue is full misses the batch, and sees the gap in the numbers.
                let _ =
                    socket.send(message(self.topic(), [number.to_be_bytes().to_vec().into(), payload])).await;
            }
        }
    }

    /// The subscriber may start later than the server, and may restart.
    async fn stay_connected(&self) {
        loop {
            let mut socket = PubSocket::new();
            let mut changes = socket.monitor();
            if let Ok(Ok(())) = timeout(PEER_TIMEOUT, socket.connect(&self.config.endpoint)).await {
                *self.publisher.lock().await = Some(socket);
                while changes
                    .next()
                    .await
                    .is_some_and(|change| !matches!(change, SocketEvent::Disconnected(_)))
                {}
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    async fn replay(&self) -> Option<()> {
        let mut socket = self.replayer.as_ref()?.lock().await;
        loop {
            let frames = socket.recv().await.ok()?.into_vec();
            let (peer, first) = match (&frames[..], frames.last().map(|number| number[..].try_into())) {
                ([peer, _, _], Some(Ok(number))) => (peer, u64::from_be_bytes(number)),
                _ => {
                    tracing::warn!(
                        "A request for a replay of KV cache events is not an empty frame and an 8-byte number"
                    );
                    continue;
                }
            };
            let missed = Vec::from_iter(
                self.latest.lock().await.iter().filter(|(number, _)| *number >= first).cloned(),
            );
            let missed =
                missed.into_iter().map(|(number, payload)| (self.topic(), number.to_be_bytes(), payload));
            for (topic, number, payload) in missed.chain([(Bytes::new(), END, Bytes::new())]) {
                let reply = message(peer.clone(), [Bytes::new(), topic, number.to_vec().into(), payload]);
                if !matches!(timeout(PEER_TIMEOUT, socket.send(reply)).await, Ok(Ok(()))) {
                    break;
                }
            }
        }
    }
}
