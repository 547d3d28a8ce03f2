//! Resolves `--speculative-config` against what drafts cost.

use sconce_engine::{Costs, Method, Speculation};

use crate::args::Drafting;

pub fn speculation(drafting: &Drafting, costs: Costs) -> Speculation {
    let Drafting { method, tokens, backs_off, ref ignored } = *drafting;
    let source = match method {
        Method::Mtp => "the MTP head".into(),
        Method::Ngram { shortest, .. } => format!("earlier matches of {shortest} tokens or more"),
    };
    let when = if backs_off { "where they are likely to pay" } else { "whether or not they pay" };
    tracing::info!("Speculative decoding: up to {tokens} drafts a step from {source}, {when}");
    if !ignored.is_empty() {
        tracing::info!("These keys of --speculative-config have no effect: {ignored:?}");
    }
    Speculation { method, tokens, costs: backs_off.then_some(costs) }
}
