//! Fields that would change the answer in ways that are not built, and so must not be ignored.

use sconce_engine::Invalid;
use serde_json::Value;

use crate::error::unsupported;
use crate::json::Fields;

pub fn refuse_unbuilt(fields: &Fields) -> Result<(), Invalid> {
    type IsHarmless = fn(&Value) -> bool;
    const STRUCTURED: &str = "structured output";
    let never: IsHarmless = |_| false;
    let unbuilt: [(&str, &str, IsHarmless); 13] = [
        ("response_format", STRUCTURED, |format| format["type"] == "text"),
        ("structured_outputs", STRUCTURED, never),
        ("guided_json", STRUCTURED, never),
        ("guided_regex", STRUCTURED, never),
        ("guided_choice", STRUCTURED, never),
        ("guided_grammar", STRUCTURED, never),
        ("structural_tag", STRUCTURED, never),
        ("use_beam_search", "beam search", |flag| flag == false),
        ("thinking_token_budget", "a limit on reasoning", |budget| budget.as_f64() == Some(-1.0)),
        ("suffix", "filling in the middle", |suffix| suffix == ""),
        ("prompt_embeds", "embeddings as input", never),
        ("mm_processor_kwargs", "media settings", never),
        ("media_io_kwargs", "media settings", never),
    ];
    match unbuilt
        .into_iter()
        .find(|(name, _, is_harmless)| fields.get(name).is_some_and(|value| !is_harmless(value)))
    {
        Some((name, what, _)) => Err(unsupported(name, what)),
        None => Ok(()),
    }
}
