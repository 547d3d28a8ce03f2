//! Fields that would change the answer in ways that are not built, and so must not be ignored.

use sconce_engine::Invalid;
use serde_json::Value;

use crate::error::unsupported;
use crate::json::Fields;

pub fn refuse_unbuilt(fields: &Fields) -> Result<(), Invalid> {
    type IsHarmless = fn(&Value) -> bool;
    let never: IsHarmless = |_| false;
    let unbuilt: [(&str, &str, IsHarmless); 3] = [
        ("suffix", "filling in the middle", |suffix| suffix == ""),
        ("prompt_embeds", "embeddings as input", never),
        ("media_io_kwargs", "media settings", |settings| *settings == serde_json::json!({})),
    ];
    for (name, what, is_harmless) in unbuilt {
        if fields.get(name).is_some_and(|value| !is_harmless(value)) {
            return Err(unsupported(name, what));
        }
    }
    Ok(())
}
