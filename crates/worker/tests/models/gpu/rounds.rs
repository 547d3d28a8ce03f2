//! Rounds of drafts on a GPU.

use std::collections::BTreeSet;

use super::*;
use crate::drafts::Restless;

#[test]
fn a_drafter_needs_no_recurrent_layer() {
    let folder = checkpoint(
        "Qwen3_5",
        json!({ "mtp_num_hidden_layers": 1, "full_attention_interval": 1, "num_hidden_layers": 1 }),
    );
    agrees_with_the_cpu(folder.path(), Setup { config: drafting(Method::Drafter, 2), ..PLAIN });
}

#[test]
fn drafts_from_the_head_and_from_lookups() {
    let lookup = Method::Ngram { shortest: 1, longest: 4 };
    for (family, method, tokens, graphs) in [
        ("Qwen3_5", Method::Drafter, 3, true),
        ("Qwen3_5", Method::Drafter, 2, false),
        ("Gemma3", lookup, 13, true),
    ] {
        let config = EngineConfig { overlap: true, prefix_caching: true, ..drafting(method, tokens) };
        let folder = checkpoint(family, json!({ "mtp_num_hidden_layers": 1 }));
        agrees_with_the_cpu(folder.path(), Setup { graphs, config, ..PLAIN });
    }
}

#[test]
fn overlapped_rounds_give_the_bits_of_plain_steps_in_windows_across_snapshots_and_with_a_grammar() {
    let sliding = json!({ "sliding_window": 24 });
    for (family, changes, tokens) in
        [("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }), 3), ("Gemma3", sliding, 5)]
    {
        let folder = checkpoint(family, changes);
        let sampling = |temperature, seed| Sampling {
            temperature,
            // The drafter knows nothing of them, so without them more of its drafts hold.
            frequency_penalty: if temperature > 0.0 { 0.5 } else { 0.0 },
            repetition_penalty: if temperature > 0.0 { 1.05 } else { 1.0 },
            seed: Some(seed),
            logprobs: Some(Logprobs::default()),
            ..Sampling::default()
        };
        let mut requests = [(3, 0.0), (7, 0.0), (14, 0.3), (29, 1.5)].map(|(length, temperature)| {
            spec(random_tokens(length, length as usize), 60, sampling(temperature, length))
        });
        // It ends first, so that the others have rounds without it too.
        (requests[1].grammar, requests[1].stopping.max_tokens) =
            (Some(Arc::new(Restless::default()) as _), 30);
        let run = |config| {
            let drafts_for_itself = family == "Gemma3";
            let setup = Setup {
                precision: Precision::Bf16,
                paths: Paths::batch_invariant,
                drafts_for_itself,
                config,
                ..PLAIN
            };
            let (engine, _, tally) = on_gpu(folder.path(), &setup);
            let replies = generate(&engine, &requests);
            // The next turn starts from the reply's last page.
            let turn = requests[0].prompts[0]
                .iter()
                .copied()
                .chain(replies[0].choices[0].iter().map(|token| token.id));
            let next = generate(&engine, &[spec(turn.collect(), 2, sampling(0.0, 0))]);
            ((exact(&replies), exact(&next)), next[0].cached_tokens, tally.take(&engine))
        };
        let (plain, ..) = run(PLAIN.config);
        let config =
            EngineConfig { overlap: true, prefix_caching: true, ..drafting(Method::Drafter, tokens) };
        let (drafted, cached_tokens, steps) = run(config);
        assert!(drafted == plain && cached_tokens == 48, "{family}: {cached_tokens}");
        let accepted = BTreeSet::from_iter(steps.iter().map(|step| step.1));
        assert!(accepted.len() > 3, "{family}: {steps:?}");
    }
}

#[test]
fn overlapped_rounds_split_a_long_context() {
    let folder = checkpoint("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }));
    let config = EngineConfig { overlap: true, ..drafting(Method::Drafter, 3) };
    let requests = [spec(random_tokens(2, 245), 50, greedy())];
    same_logprobs_as_the_cpu(folder.path(), Setup { config, ..PLAIN }, &requests);
}

#[test]
fn a_round_of_drafts_is_all_graphs() {
    let folder = checkpoint("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }));
    let (engine, graph_use, tally) =
        on_gpu(folder.path(), &Setup { config: drafting(Method::Drafter, 3), ..PLAIN });
    generate(&engine, &[spec(vec![1, 2], 30, greedy())]);
    let (rounds, steps) = (tally.take(&engine).iter().filter(|step| step.0 == 3).count(), graph_use.take());
    assert!(steps.keys().all(|(_, graph)| graph.is_some()));
    assert_eq!((steps[&(4, Some(4))], steps[&(1, Some(1))] >= 3 * rounds as u64), (rounds as u64, true));
}
