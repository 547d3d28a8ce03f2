//! The flags that take the KV cache beyond the device.

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::Value;

use super::values::{Object, gibibytes, json_object};

#[derive(Args, Debug)]
#[command(next_help_heading = "KV cache offloading and events")]
pub struct KvCache {
    /// Host memory for a second tier of the prefix cache, for each replica
    #[arg(long, value_name = "GIB", default_value = "0", value_parser = gibibytes)]
    kv_offloading_size: usize,
    /// Only `native` is supported
    #[arg(long, value_name = "NAME", default_value = "native")]
    kv_offloading_backend: String,
    /// The long form of --kv-offloading-size: the kv_connector OffloadingConnector, with
    /// kv_connector_extra_config.cpu_bytes_to_use
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    kv_transfer_config: Option<Object>,
    /// With enable_kv_cache_events, publish over ZeroMQ what the prefix cache stores and removes
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub kv_events_config: Option<Object>,
}

impl KvCache {
    /// The size of the cache's tier in host memory, or 0. As in vLLM, `--kv-offloading-size` wins over the connector's.
    pub fn offload_bytes(&self) -> Result<usize> {
        let (size, backend) = (self.kv_offloading_size, &self.kv_offloading_backend);
        ensure!(
            size == 0 || backend == "native",
            "--kv-offloading-backend {backend:?} is not supported. Use native"
        );
        match &self.kv_transfer_config {
            Some(config) => connector_bytes(config, size).context("--kv-transfer-config"),
            None => Ok(size),
        }
    }
}

fn connector_bytes(config: &Object, size: usize) -> Result<usize> {
    let mut given = Object::from_iter(config.clone().into_iter().filter(|(_, value)| !value.is_null()));
    if let Some(Value::Object(extra)) = given.shift_remove("kv_connector_extra_config") {
        given.extend(extra);
    }
    ensure!(size > 0 || given.contains_key("kv_connector"), "it needs the kv_connector OffloadingConnector");
    for (key, only) in
        [("kv_connector", "OffloadingConnector"), ("kv_role", "kv_both"), ("spec_name", "CPUOffloadingSpec")]
    {
        let value = given.shift_remove(key).unwrap_or(only.into());
        ensure!(
            value == only,
            "the {key} {value} is not supported, only {only}, which keeps the cache in host memory"
        );
    }
    let bytes = given
        .shift_remove("cpu_bytes_to_use")
        .and_then(|bytes| bytes.as_f64().or_else(|| bytes.as_str()?.parse().ok()));
    if !given.is_empty() {
        tracing::info!(
            "These keys of --kv-transfer-config have no effect: {:?}",
            Vec::from_iter(given.keys())
        );
    }
    if size > 0 {
        return Ok(size);
    }
    let bytes = bytes.filter(|&bytes| bytes >= 1.0).map(|bytes| bytes as usize);
    bytes.context("it needs a number above 0 in kv_connector_extra_config.cpu_bytes_to_use")
}

#[cfg(test)]
mod tests {
    fn bytes(flags: &str) -> Result<usize, String> {
        let (args, _) = crate::args::parse_serve(&format!("m {flags}")).unwrap();
        args.kv_cache.offload_bytes().map_err(|error| format!("{error:#}"))
    }

    const CONNECTOR: &str =
        r#"--kv-transfer-config {"kv_connector":"OffloadingConnector","kv_role":"kv_both"}"#;

    #[test]
    fn each_spelling_gives_the_size() {
        let extra = "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use";
        assert_eq!(bytes("--kv-offloading-size 1.5"), Ok(3 << 29));
        assert_eq!(bytes(&format!("{CONNECTOR} {extra} 5e9")), Ok(5_000_000_000));
        assert_eq!(bytes(&format!("{CONNECTOR} {extra} 7 --kv-offloading-size 1")), Ok(1 << 30));
        assert_eq!(
            bytes("--kv-transfer-config None --kv-offloading-size= --kv-offloading-backend lmcache"),
            Ok(0)
        );
    }

    #[test]
    fn other_connectors_are_refused_by_name() {
        for (flags, phrase) in [
            (CONNECTOR, "cpu_bytes_to_use"),
            ("--kv-transfer-config.kv_connector NixlConnector", "\"NixlConnector\" is not supported"),
            (
                "--kv-offloading-size 1 --kv-transfer-config.kv_role kv_producer",
                "\"kv_producer\" is not supported",
            ),
            ("--kv-offloading-size 1 --kv-offloading-backend lmcache", "\"lmcache\" is not supported"),
        ] {
            assert!(bytes(flags).unwrap_err().contains(phrase), "{flags}");
        }
    }
}
