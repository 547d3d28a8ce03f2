//! Reads `--kv-events-config`, and gives each replica its own endpoints.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// ZeroMQ's default, and the only length of a subscriber's queue that the library has.
const HIGH_WATER_MARK: usize = 100_000;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct KvEventsConfig {
    enable_kv_cache_events: bool,
    publisher: Option<String>,
    pub(super) endpoint: String,
    pub(super) replay_endpoint: Option<String>,
    pub(super) buffer_steps: usize,
    hwm: usize,
    max_queue_size: usize,
    pub(super) topic: String,
    #[serde(skip)]
    pub(super) integer_hashes: bool,
}

impl Default for KvEventsConfig {
    fn default() -> Self {
        Self {
            enable_kv_cache_events: false,
            publisher: None,
            endpoint: "tcp://*:5557".into(),
            replay_endpoint: None,
            buffer_steps: 10_000,
            hwm: HIGH_WATER_MARK,
            max_queue_size: HIGH_WATER_MARK,
            topic: String::new(),
            integer_hashes: true,
        }
    }
}

impl KvEventsConfig {
    /// `None` if it asks for no events.
    pub fn read(settings: serde_json::Value, integer_hashes: bool) -> Result<Option<Self>> {
        let config: Self = serde_path_to_error::deserialize(settings)?;
        let publisher = config.publisher.as_deref().unwrap_or("zmq");
        ensure!(
            ["zmq", "null"].contains(&publisher),
            "the publisher {publisher:?} is not supported. Use zmq"
        );
        if !config.enable_kv_cache_events || publisher == "null" {
            tracing::info!(
                "--kv-events-config publishes nothing without enable_kv_cache_events and the publisher zmq"
            );
            return Ok(None);
        }
        if [config.hwm, config.max_queue_size] != [HIGH_WATER_MARK; 2] {
            tracing::info!(
                "hwm and max_queue_size have no effect: a subscriber may fall {HIGH_WATER_MARK} batches behind"
            );
        }
        let config = Self { publisher: Some("zmq".into()), integer_hashes, ..config };
        config.of_replica(0).map(Some)
    }

    pub(crate) fn of_replica(&self, replica: usize) -> Result<Self> {
        let replay_endpoint =
            self.replay_endpoint.as_ref().map(|endpoint| offset(endpoint, replica)).transpose()?;
        Ok(Self { endpoint: offset(&self.endpoint, replica)?, replay_endpoint, ..self.clone() })
    }

    /// Whether the publisher binds its endpoint. If not, it connects to a subscriber that does.
    pub(super) fn binds(&self) -> bool {
        ["*", "::", "ipc://"].iter().any(|sign| self.endpoint.contains(sign))
    }
}

fn offset(endpoint: &str, replica: usize) -> Result<String> {
    match (endpoint.split_once("://"), endpoint.rsplit_once(':')) {
        (Some(("tcp", _)), Some((host, port))) => {
            let port = port.parse::<u16>().ok().and_then(|port| port.checked_add(replica.try_into().ok()?));
            Ok(format!(
                "{host}:{}",
                port.with_context(|| format!("{endpoint:?} has no port for engine {replica}"))?
            ))
        }
        (Some(("ipc", _)), _) if replica == 0 => Ok(endpoint.into()),
        (Some(("ipc", _)), _) => Ok(format!("{endpoint}_dp{replica}")),
        _ => bail!("the endpoint {endpoint:?} is neither tcp://HOST:PORT nor ipc://FILE"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_replica_has_its_own_endpoints() {
        let settings = json!({ "enable_kv_cache_events": true, "replay_endpoint": "ipc:///run/replay" });
        let third = KvEventsConfig::read(settings, true).unwrap().unwrap().of_replica(2).unwrap();
        assert_eq!(
            (&*third.endpoint, third.replay_endpoint.as_deref()),
            ("tcp://*:5559", Some("ipc:///run/replay_dp2"))
        );
        assert!(third.binds());
    }

    #[test]
    fn bad_settings_are_refused_by_name() {
        for (key, value, phrase) in [
            ("endpoint", json!("tcp://host"), "has no port"),
            ("endpoint", json!("inproc://events"), "neither tcp"),
            ("publisher", json!("kafka"), "\"kafka\" is not supported"),
            ("buffer_steps", json!(-1), "buffer_steps"),
            ("topics", json!("a"), "unknown field `topics`"),
        ] {
            let error = KvEventsConfig::read(json!({ "enable_kv_cache_events": true, key: value }), true)
                .unwrap_err();
            assert!(error.to_string().contains(phrase), "{error}");
        }
    }
}
