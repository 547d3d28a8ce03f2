//! Accepts connections and serves them, until a signal or a fault of the engine ends the server.

mod drain;
mod socket;
mod tls;
mod unread;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Router;
use axum::http::{Request, Uri};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use sconce_chat::Frontend;
use sconce_engine::Control;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_io_timeout::TimeoutWriter;

pub use self::drain::{Drain, Hold};
pub use self::socket::Socket;
use self::socket::{Listener, Stream};
pub use self::tls::Tls;
use self::unread::RequestBody;
use crate::access::Peer;
use crate::app::App;
use crate::{Metrics, ServerConfig, routes};

/// Time for the clients in flight, and for a probe, to hear that the engine has failed.
const FAULT_GRACE: Duration = Duration::from_secs(2);
/// Time for the requests that a shutdown has aborted to say so.
const ABORT_GRACE: Duration = Duration::from_secs(2);
/// The pause after a failure to accept, which is mostly for lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves until a signal comes, or fails if the engine does.
pub async fn serve(
    socket: Socket,
    config: ServerConfig,
    frontend: Frontend,
    metrics: Arc<Metrics>,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    // The usual limit would stop at a thousand clients. If it cannot be raised, it stays.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    if let Some(interval) = config.stats_interval {
        tokio::spawn(metrics.clone().log_stats(interval));
    }
    if frontend.parsers().tools.is_some() {
        metrics.tools.start_at_zero();
    }
    let app = Arc::new(App::new(config, frontend, metrics)?);
    let (router, address, listener) = (routes::router(app.clone()), socket.address(), socket.listen()?);
    tracing::info!("Listening on {}://{address}", if app.config.tls.is_some() { "https" } else { "http" });
    tracing::info!("Application startup complete.");

    let (engine, connections) = (app.frontend.engines(), GracefulShutdown::new());
    let mut failed = pin!(async {
        engine.watch(app.config.step_timeout).await;
        sleep(FAULT_GRACE).await;
    });
    let drains = tokio::select! {
        () = accept(&listener, &connections, &app, &router) => false,
        () = &mut failed => false,
        () = signalled() => true,
    };
    if drains {
        tokio::select! {
            () = drain(listener, connections, &app, &router) => {}
            () = signalled() => {}
            () = failed => {}
        }
    }
    if let Some(tracer) = &app.tracer {
        tracer.flush().await;
    }
    ensure!(engine.is_alive(), "the engine has stopped; the log above says why");
    Ok(())
}

/// The port stays open while requests run, so that probes and routers hear a 503.
async fn drain(listener: Listener, connections: GracefulShutdown, app: &Arc<App>, router: &Router) {
    let shutdown_timeout = app.config.shutdown_timeout;
    app.drain.begin();
    tracing::info!(
        "Shutting down. Running requests have {shutdown_timeout:?} to finish, and a second signal stops at once"
    );
    let deadline = Instant::now() + shutdown_timeout;
    let finished = tokio::select! {
        () = accept(&listener, &connections, app, router) => false,
        finished = timeout_at(deadline, app.drain.finished()) => finished.is_ok(),
    };
    drop(listener);
    let closing = async {
        if !finished && let Ok(aborted) = app.control(Control::Abort(None)).await {
            tracing::warn!("Aborted {aborted} request(s) that have outlasted --shutdown-timeout");
        }
        connections.shutdown().await;
    };
    // Connections that are still open after this are cut off.
    _ = timeout_at(deadline + ABORT_GRACE, closing).await;
}

async fn accept(listener: &Listener, connections: &GracefulShutdown, app: &Arc<App>, router: &Router) {
    loop {
        match listener.accept(app.config.client_timeout).await {
            Ok((stream, peer)) => {
                let (peer, watcher) = (Peer(peer.into()), connections.watcher());
                tokio::spawn(serve_connection(stream, peer, app.clone(), router.clone(), watcher));
            }
            Err(error) => {
                tracing::warn!("Cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// `None` if the client has failed or stalled. Its request, if any, is then dropped.
async fn serve_connection(
    mut stream: Box<dyn Stream>,
    peer: Peer,
    app: Arc<App>,
    router: Router,
    watcher: Watcher,
) -> Option<()> {
    let config = &app.config;
    if let Some(Tls(acceptor)) = &config.tls {
        stream = Box::new(timeout(config.client_timeout, acceptor.accept(stream)).await.ok()?.ok()?);
    }
    let (mut stream, router) = (TimeoutWriter::new(stream), TowerToHyperService::new(router));
    stream.set_timeout(Some(config.client_timeout));
    let service = service_fn(|mut request: Request<_>| {
        request.extensions_mut().insert(peer.clone());
        if let Some(inner) = without_root(request.uri(), &config.root_path) {
            *request.uri_mut() = inner;
        }
        router.call(request.map(|body| RequestBody::new(body, config.client_timeout)))
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(config.keep_alive);
    let ended = watcher.watch(http.serve_connection(TokioIo::new(Box::pin(stream)), service)).await;
    // hyper has answered these itself.
    if let Some(error) = ended.as_ref().err().filter(|error| error.is_parse()) {
        tracing::warn!("{} has sent what is no HTTP/1.1 request: {error}", peer.0);
    }
    ended.ok()
}

/// Strips `--root-path` from a URI. `None` if the URI is not under it, as when a proxy has stripped it already.
fn without_root(uri: &Uri, root: &str) -> Option<Uri> {
    let rest = uri.path_and_query()?.as_str().strip_prefix(root)?;
    if root.is_empty() || !rest.starts_with('/') {
        return None;
    }
    rest.parse().ok()
}
