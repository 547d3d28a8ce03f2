//! The LoRA adapters that requests can name, and the routes that load and unload them.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::extract::State;
use axum::http::StatusCode;
use sconce_engine::Adapter;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;

const MAX_NAME_BYTES: usize = 256;

/// Why an adapter cannot be loaded.
pub enum Unloadable {
    NotFound(anyhow::Error),
    Invalid(anyhow::Error),
}

/// Reads the weights in a folder or under a hub id, in the form that the engine's executor takes.
pub type ReadAdapter = Box<dyn Fn(&str) -> Result<Box<dyn Any + Send + Sync>, Unloadable> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Loaded {
    pub adapter: Arc<Adapter>,
    pub path: String,
    /// The name that `/v1/models` gives its base model, if not the usual one.
    pub parent: Option<String>,
}

/// The loaded adapters, all in host memory. A request keeps its adapter, even if that is unloaded or replaced meanwhile.
pub struct Adapters {
    read: ReadAdapter,
    base_names: Vec<String>,
    /// Whether clients may load and unload them.
    may_change: bool,
    loaded: Mutex<Vec<Loaded>>,
}

fn invalid(message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "InvalidUserInput", None, message)
}

fn not_found(message: String) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "NotFoundError", None, message)
}

impl Adapters {
    pub fn new(read: ReadAdapter, base_names: Vec<String>, may_change: bool) -> Self {
        Self { read, base_names, may_change, loaded: Mutex::default() }
    }

    pub(crate) fn loaded(&self) -> MutexGuard<'_, Vec<Loaded>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Loads an adapter that the command line names.
    pub fn add(&self, name: &str, path: &str, parent: Option<String>) -> anyhow::Result<()> {
        self.load(name, path, parent, false).map_err(|error| anyhow::anyhow!("{}", error.message()))
    }

    fn load(
        &self,
        name: &str,
        path: &str,
        parent: Option<String>,
        may_replace: bool,
    ) -> Result<(), ApiError> {
        // A metric joins the names by commas.
        if !(1..=MAX_NAME_BYTES).contains(&name.len())
            || name.contains(|next: char| next == ',' || next.is_control())
            || path.is_empty()
        {
            return Err(invalid(format!(
                "A LoRA adapter needs a path, and a name of 1 to {MAX_NAME_BYTES} bytes on one line, without commas"
            )));
        }
        let place = |loaded: &[Loaded]| match loaded.iter().position(|other| other.adapter.name == name) {
            _ if self.base_names.iter().any(|base| base == name) => {
                Err(invalid(format!("{name:?} is a name of the base model")))
            }
            Some(_) if !may_replace => Err(invalid(format!(
                "The LoRA adapter '{name}' has already been loaded. To replace it, pass load_inplace"
            ))),
            place => Ok(place),
        };
        // The name is checked before the weights are read and again after, since the lock is not held meanwhile.
        place(&self.loaded())?;
        let explained = |error: anyhow::Error| {
            format!("The LoRA adapter '{name}' cannot be loaded from {path:?}: {error:#}")
        };
        let weights = (self.read)(path).map_err(|error| match error {
            Unloadable::NotFound(error) => not_found(explained(error)),
            Unloadable::Invalid(error) => invalid(explained(error)),
        })?;
        let new = Loaded { adapter: Adapter::new(name.into(), weights).into(), path: path.into(), parent };
        let mut loaded = self.loaded();
        match place(&loaded)? {
            Some(place) => loaded[place] = new,
            None => loaded.push(new),
        }
        tracing::info!("Loaded the LoRA adapter {name:?} from {path:?}");
        Ok(())
    }
}

fn changeable(app: &App) -> Result<&Adapters, ApiError> {
    let message =
        "Adapters can be changed only on a server with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1";
    app.config
        .adapters
        .as_ref()
        .filter(|adapters| adapters.may_change)
        .ok_or_else(|| not_found(message.into()))
}

#[derive(Deserialize, ToSchema)]
struct LoadRequest {
    lora_name: String,
    /// A folder on the server, or a hub id.
    lora_path: String,
    /// Replaces an adapter of the same name.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct UnloadRequest {
    lora_name: String,
}

/// Loads a LoRA adapter, which requests can then name as their `model`.
#[utoipa::path(post, path = "/v1/load_lora_adapter", request_body = LoadRequest, responses((status = 200, description = "OK", body = String)))]
pub async fn load_lora_adapter(State(app): State<Arc<App>>, body: JsonBody) -> Result<String, ApiError> {
    changeable(&app)?;
    let LoadRequest { lora_name, lora_path, load_inplace } = app.read(body).await?;
    let load = move |app: &App| {
        changeable(app)?.load(&lora_name, &lora_path, None, load_inplace == Some(true))?;
        Ok(format!("Success: LoRA adapter '{lora_name}' added successfully."))
    };
    app.blocking(load).await
}

/// Forgets a LoRA adapter. Requests that have begun with it go on.
#[utoipa::path(post, path = "/v1/unload_lora_adapter", request_body = UnloadRequest, responses((status = 200, description = "OK", body = String)))]
pub async fn unload_lora_adapter(State(app): State<Arc<App>>, body: JsonBody) -> Result<String, ApiError> {
    let adapters = changeable(&app)?;
    let UnloadRequest { lora_name } = app.read(body).await?;
    let removed = adapters.loaded().extract_if(.., |loaded| loaded.adapter.name == lora_name).next();
    removed.ok_or_else(|| not_found(format!("The LoRA adapter '{lora_name}' cannot be found.")))?;
    tracing::info!("Unloaded the LoRA adapter {lora_name:?}");
    Ok(format!("Success: LoRA adapter '{lora_name}' removed successfully."))
}
