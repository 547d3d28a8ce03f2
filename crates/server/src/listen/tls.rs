//! TLS, from `--ssl-certfile` and the other `--ssl-` flags.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

#[derive(Clone)]
pub struct Tls(pub(super) TlsAcceptor);

impl Tls {
    /// `clients` are the authorities for clients' certificates, and whether a client must have one.
    pub fn new(chain: &Path, key: &Path, clients: Option<(&Path, bool)>) -> Result<Self> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = match clients {
            None => WebPkiClientVerifier::no_client_auth(),
            Some((authorities, required)) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(authorities)?);
                let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                if required { builder } else { builder.allow_unauthenticated() }
                    .build()
                    .context("--ssl-ca-certs")?
            }
        };
        let secret = PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("cannot read an unencrypted PEM key from {}", key.display()))?;
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config =
            builder.with_client_cert_verifier(verifier).with_single_cert(certificates(chain)?, secret);
        Ok(Self(Arc::new(config.context("--ssl-keyfile and --ssl-certfile do not make a pair")?).into()))
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(!certificates.is_empty(), "{} has no PEM certificate", file.display());
    Ok(certificates)
}
