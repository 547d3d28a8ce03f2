//! Which pages a browser may call the server from.

use anyhow::{Context, Result};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

#[derive(Clone)]
pub struct Cors(pub(crate) CorsLayer);

impl Cors {
    /// In each list, `*` allows anything. It is echoed, since browsers take no wildcard together with credentials.
    pub fn new(
        origins: &[String],
        methods: &[String],
        headers: &[String],
        credentials: bool,
    ) -> Result<Self> {
        let origins = Vec::from_iter(origins.iter().map(|origin| origin.trim_end_matches('/').to_owned()));
        let methods = Vec::from_iter(methods.iter().map(|method| method.to_uppercase()));
        let layer = CorsLayer::new()
            .allow_origin(
                listed(&origins, "--allowed-origins")?
                    .map_or(AllowOrigin::mirror_request(), AllowOrigin::list),
            )
            .allow_methods(
                listed(&methods, "--allowed-methods")?
                    .map_or(AllowMethods::mirror_request(), AllowMethods::list),
            )
            .allow_headers(
                listed(headers, "--allowed-headers")?
                    .map_or(AllowHeaders::mirror_request(), AllowHeaders::list),
            );
        Ok(Self(layer.allow_credentials(credentials)))
    }
}

/// `None` if the list has `*`.
fn listed<T: std::str::FromStr>(entries: &[String], flag: &str) -> Result<Option<Vec<T>>> {
    let parse = |entry: &String| entry.parse().ok().with_context(|| format!("{flag} cannot have {entry:?}"));
    entries.iter().all(|entry| entry != "*").then(|| entries.iter().map(parse).collect()).transpose()
}
