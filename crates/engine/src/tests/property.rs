//! Random arrivals, aborts, preemptions, offloading and drafts change no request's output and leak no block.

use fastrand::Rng;

use super::grammars::{Picky, mask_after};
use super::scripted::{digest, next_token, scores};
use super::*;
use crate::CacheGroup::{Full, State, Window};
use crate::params::uniform;

const LAYOUTS: [&[CacheGroup]; 8] = [
    &[Full],
    &[Full],
    &[Window(20)],
    &[Window(2), Window(49)],
    &[Window(33), Full],
    &[Full, State(3)],
    &[Full, State(1)],
    &[Window(33), State(2)],
];

fn random_spec(rng: &mut Rng) -> RequestSpec {
    // A few long stems, so that beginnings are shared and forked.
    let prompt = |rng: &mut Rng| {
        let stem = rng.u32(..3);
        let mut tokens: Vec<u32> =
            (0..rng.u32(1..120)).map(|at| (at * [7, 1, 1][stem as usize] + stem) % VOCABULARY).collect();
        tokens.extend((0..rng.usize(..3) * rng.usize(..20)).map(|_| rng.u32(..VOCABULARY)));
        tokens
    };
    RequestSpec {
        adapter: None,
        pooling: None,
        name: String::new(),
        images: Vec::new(),
        prompts: (0..[1, 1, 2][rng.usize(..3)]).map(|_| prompt(rng)).collect(),
        n: [1, 1, 4][rng.usize(..3)],
        sampling: Sampling {
            seed: Some(rng.u64(..3)),
            bad_words: if rng.u8(..8) == 0 { vec![vec![1]] } else { Vec::new() },
            ..Sampling::default()
        },
        stopping: Stopping {
            max_tokens: [0, 1, 30, 160][rng.usize(..4)],
            eos_token_ids: vec![0],
            ignore_eos: rng.bool(),
            ..Stopping::default()
        },
        grammar: (rng.u8(..4) == 0).then(|| Arc::new(Picky::default()) as _),
        prompt_logprobs: (rng.u8(..4) == 0).then_some(0),
        priority: rng.i64(-1..2),
        cache_salt: (rng.u8(..6) == 0).then(|| "salt".into()),
        stable_prefixes: [0; 2].map(|_| rng.bool().then(|| rng.usize(..200))),
    }
}

/// A choice's events, worked out with no engine, and with each prompt score as an event of its own.
fn expected(request: &Request, choice: usize) -> Vec<EventKind> {
    let (mut tokens, mut events) = (request.prompt_of(choice).to_vec(), Vec::new());
    if request.prompt_logprobs.is_some() && choice.is_multiple_of(request.n) {
        let score = |at: usize| EventKind::PromptScores(vec![scores(digest(&tokens[..at]), tokens[at])]);
        events.extend((1..tokens.len()).map(score));
    }
    let room = request.stopping.max_tokens.min(LIMITS.max_model_len - tokens.len());
    if room == 0 {
        events.push(EventKind::Advanced { token: None, finish: Some(Finish::Length) });
    }
    for position in 0..room {
        let id = next_token(
            digest(&tokens),
            tokens[tokens.len() - 1],
            uniform(request.sampling.seed.unwrap(), choice % request.n, position),
            request.grammar.as_ref().and_then(|_| mask_after(&tokens[tokens.len() - position..])).as_deref(),
        );
        if request.sampling.bad_words.contains(&vec![id]) {
            events.push(EventKind::Failed(Failure::AllTokensBanned));
            break;
        }
        let eos = id == 0 && !request.stopping.ignore_eos;
        let finish = if eos { Some(Finish::Eos) } else { (position + 1 == room).then_some(Finish::Length) };
        events.push(EventKind::Advanced { token: Some(Token { id, scores: None }), finish });
        tokens.push(id);
        if eos {
            break;
        }
    }
    events
}

fn results(events: Vec<EventKind>) -> Vec<EventKind> {
    let split = |event| match event {
        EventKind::Scheduled { .. } | EventKind::Preempted => Vec::new(),
        EventKind::PromptScores(scores) => {
            scores.into_iter().map(|one| EventKind::PromptScores(vec![one])).collect()
        }
        other => vec![other],
    };
    events.into_iter().flat_map(split).collect()
}

#[test]
fn every_request_ends_with_its_own_output_and_no_block_leaks() {
    let (mut preemptions, mut hits, mut accepted, mut rejected, mut restored) = (0, 0, 0, 0, 0);
    let mut overlapped_rounds = 0;
    for seed in 0..1600 {
        let rng = &mut Rng::with_seed(seed);
        let layout = CacheLayout { groups: LAYOUTS[rng.usize(..LAYOUTS.len())].to_vec(), blocks: 0 };
        let overlaps_rounds = seed >= 1200;
        let speculation = (rng.bool() || overlaps_rounds).then(|| Speculation {
            method: match rng.bool() && layout.state_blocks() > 0 || overlaps_rounds {
                true => Method::Drafter,
                false => Method::Ngram { shortest: rng.usize(1..3), longest: 3 },
            },
            tokens: [1, 3, MAX_DRAFTS][rng.usize(..3)],
            costs: rng.bool().then_some(Costs { arithmetic: 0.2, row: 0.02, pass: 0.1 }),
        });
        let config = EngineConfig {
            speculation,
            max_num_seqs: [1, 3, 16, 16][rng.usize(..4)],
            max_num_batched_tokens: [1, 7, 32, 256][rng.usize(..4)],
            prefix_caching: rng.u8(..3) > 0,
            seed,
            overlap: rng.bool() || overlaps_rounds,
            ..CONFIG
        };
        let min = layout.blocks_for(LIMITS.max_model_len, config.max_num_batched_tokens);
        let host_blocks = if config.prefix_caching { [0, 0, 2, 15, 80, 500][rng.usize(..6)] } else { 0 };
        let mut bench = Bench::with_host_blocks(
            config,
            &layout.groups,
            [min + [0, 3, 12, 100][rng.usize(..4)], host_blocks],
        );

        // Then a mask is late if its thread is.
        if seed % 4 == 0 {
            let limits = &mut bench.engine.masker.limits;
            (limits.patience, limits.patience_alone) = (Duration::ZERO, Duration::ZERO);
        }

        let mut clients: Vec<(Client, Vec<bool>)> = Vec::new();
        for _ in 0..120 {
            if rng.u8(..10) == 0 {
                let client = bench.submit(random_spec(rng));
                let aborted = vec![false; client.request.choices()];
                clients.push((client, aborted));
            }
            if rng.u8(..30) == 0
                && let Some((client, aborted)) = rng.choice(clients.iter_mut())
            {
                let choices = rng.usize(..aborted.len())..aborted.len();
                aborted[choices.clone()].fill(true);
                bench.engine.obey(Command::Abort(client.key, choices)).unwrap();
            }
            bench.step();
        }
        let record = bench.finish();
        overlapped_rounds += bench.overlapped_rounds.load(Ordering::Relaxed);
        (accepted, rejected) = (accepted + record.accepted, rejected + record.drafted - record.accepted);
        for step in record.steps {
            preemptions += step.preemptions;
            restored += step.offload.map_or(0, |offload| offload.loaded_blocks);
            hits += step.prefix_lookups.iter().filter(|(_, found)| *found > 0).count();
        }

        for (mut client, aborted) in clients {
            assert!(client.events.is_closed(), "seed {seed}: a sequence lingers");
            for (choice, events) in client.drain().into_iter().enumerate() {
                let (got, expected) = (results(events), expected(&client.request, choice));
                let right = if aborted[choice] { expected.starts_with(&got) } else { got == expected };
                assert!(right, "seed {seed}, choice {choice} of {:?}", client.key);
            }
            // The events tell exactly what a request will find.
            if layout.groups == [Full] {
                let prompt = &client.request.prompts[0];
                let known = bench.record.lock().unwrap().mirror.cached_tokens(prompt);
                assert_eq!(cached_tokens(&mut bench, spec(prompt.clone(), 1)), known, "seed {seed}");
            }
        }
    }
    assert!(preemptions > 300 && hits > 300, "only {preemptions} preemptions and {hits} hits were exercised");
    assert!(overlapped_rounds > 3000, "only {overlapped_rounds} rounds have overlapped");
    assert!(restored > 3000, "only {restored} blocks have come back from host memory");
    assert!(accepted > 10_000 && rejected > 10_000, "only {accepted} and {rejected} drafts were exercised");
}
