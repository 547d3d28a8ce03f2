//! Where the server listens.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net as unix;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixSocket};

const BACKLOG: u32 = 4096;

/// Bound but not listening. An address in use is found before the model loads, while probes still see it closed.
pub enum Socket {
    Tcp(TcpSocket, SocketAddr),
    Unix(UnixSocket, SocketFile),
}

/// A Unix socket's file, which is removed when this is dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If this fails, the next start removes the file.
        _ = std::fs::remove_file(&self.0);
    }
}

impl Socket {
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs().into_iter().flatten();
        let address = addresses
            .min_by_key(SocketAddr::is_ipv6)
            .with_context(|| format!("--host {host:?} is no known address"))?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address).map_err(|error| explain(&error, address))?;
        let address = socket.local_addr()?;
        Ok(Self::Tcp(socket, address))
    }

    /// Fails where [`Self::bind_file`] would, as far as can be told without making a file.
    pub fn check_file(path: &Path) -> Result<()> {
        let check = || {
            unix::SocketAddr::from_pathname(path)?;
            ensure!(path.symlink_metadata().is_err() || is_abandoned(path), "it is in use, or is no socket");
            let folder = std::path::absolute(path)?.parent().and_then(|folder| folder.metadata().ok());
            ensure!(folder.is_some_and(|folder| folder.is_dir()), "its folder does not exist");
            Ok(())
        };
        check().with_context(|| format!("cannot listen on --uds {}", path.display()))
    }

    pub fn bind_file(path: &Path) -> Result<Self> {
        Self::check_file(path)?;
        if is_abandoned(path) {
            std::fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(path).with_context(|| format!("cannot listen on --uds {}", path.display()))?;
        Ok(Self::Unix(socket, SocketFile(path.into())))
    }

    pub fn address(&self) -> String {
        match self {
            Self::Tcp(_, address) => address.to_string(),
            Self::Unix(_, file) => format!("unix:{}", file.0.display()),
        }
    }

    pub(super) fn listen(self) -> Result<Listener> {
        Ok(match self {
            Self::Tcp(socket, address) => {
                Listener::Tcp(socket.listen(BACKLOG).map_err(|error| explain(&error, address))?)
            }
            Self::Unix(socket, file) => Listener::Unix { listener: socket.listen(BACKLOG)?, _file: file },
        })
    }
}

/// Whether the file is a socket on which nobody listens, as a server that was killed leaves behind.
fn is_abandoned(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket())
        && unix::UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

fn explain(error: &io::Error, address: SocketAddr) -> anyhow::Error {
    match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is already in use. Stop what listens there, or choose another --port")
        }
        _ => anyhow!("cannot listen on {address}: {error}. Check --host and --port"),
    }
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub enum Listener {
    Tcp(TcpListener),
    Unix { listener: UnixListener, _file: SocketFile },
}

impl Listener {
    /// Also returns the peer's name. A peer that vanishes in silence is noticed in about `client_timeout`.
    pub async fn accept(&self, client_timeout: Duration) -> io::Result<(Box<dyn Stream>, String)> {
        match self {
            Self::Unix { listener, .. } => Ok((Box::new(listener.accept().await?.0), "unix".into())),
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                let [idle, interval] = [2, 16].map(|share| {
                    (client_timeout / share).clamp(Duration::from_secs(1), Duration::from_secs(3600))
                });
                // Each token is a small write, which must not wait for the next. It fails if the peer has left.
                _ = stream.set_nodelay(true).and(
                    SockRef::from(&stream)
                        .set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval)),
                );
                Ok((Box::new(stream), peer.to_string()))
            }
        }
    }
}
