//! Images in prompts: their results depend on their pixels, and on nothing else.

use sconce_models::testing::{IMAGE_TOKEN, with_tower};

use super::*;

const TOKEN_SIDE: usize = 32;

pub fn seeing_checkpoint() -> TempDir {
    let mut changes = with_tower();
    changes["mtp_num_hidden_layers"] = 1.into();
    checkpoint("Qwen3_5", changes)
}

/// A prompt with images of these grids, whose pixels come from `seed`, and text before, between and after them.
pub fn pictured(seed: u64, grids: &[(usize, usize)], max_tokens: usize) -> RequestSpec {
    let (mut rng, mut prompt, mut images) =
        (fastrand::Rng::with_seed(seed), random_tokens(1, 21), Vec::new());
    for &grid in grids {
        let pixels = (0..grid.0 * grid.1 * 3 * TOKEN_SIDE * TOKEN_SIDE).map(|_| rng.u8(..)).collect();
        images.push(MediaItem::new(prompt.len(), grid, pixels));
        prompt.extend(vec![IMAGE_TOKEN; grid.0 * grid.1].into_iter().chain(random_tokens(2, 18)));
    }
    let logprobs = Some(Logprobs { top: 2, token_ids: None, mode: LogprobsMode::default() });
    RequestSpec {
        images,
        ..spec(prompt, max_tokens, Sampling { temperature: 0.0, logprobs, ..Sampling::default() })
    }
}

fn engine(folder: &Path, config: EngineConfig, blocks: usize) -> Engine {
    let (model, shards) = open(folder, options(config)).unwrap();
    start(Runner::load(model, &shards, cpu(2), Precision::F32, blocks).unwrap(), config)
}

#[test]
fn results_are_bit_identical_chunked_batched_cached_and_drafted() {
    let folder = seeing_checkpoint();
    let specs = [
        pictured(1, &[(5, 7), (3, 1)], 20),
        pictured(2, &[(5, 7), (3, 1)], 20),
        pictured(1, &[(7, 5), (3, 1)], 20),
        pictured(1, &[], 20),
    ];
    let alone = engine(folder.path(), CONFIG, 400);
    let expected =
        exact(&Vec::from_iter(specs.iter().flat_map(|spec| generate(&alone, std::slice::from_ref(spec)))));
    assert!(expected[0] != expected[1] && expected[0] != expected[2]);

    let speculation = Some(Speculation { method: Method::Mtp, tokens: 3, costs: None });
    for (speculation, max_num_batched_tokens) in [(None, 1), (None, 13), (speculation, 32)] {
        let config = EngineConfig {
            prefix_caching: true,
            overlap: true,
            speculation,
            max_num_batched_tokens,
            ..CONFIG
        };
        let engine = engine(folder.path(), config, 2000);
        assert_eq!(exact(&generate(&engine, &specs)), expected, "{config:?}");
        let again = generate(&engine, &specs);
        assert_eq!(exact(&again), expected, "{config:?}");
        assert_eq!(Vec::from_iter(again.iter().map(|reply| reply.cached_tokens)), [80, 80, 80, 16]);
    }
}

#[test]
fn an_image_must_lie_within_the_prompt_and_the_plan() {
    let refusal = |spec: RequestSpec| Request::new(spec, &LIMITS).unwrap_err().message;
    assert!(refusal(pictured(1, &[(5, 13)], 1)).contains("takes 65 tokens"));
    for start in [22, 46, usize::MAX] {
        let mut spec = pictured(1, &[(2, 2), (5, 4)], 1);
        spec.prompts[0].truncate(65);
        spec.images[1].start = start;
        assert!(refusal(spec).contains("image 2 overlaps"), "{start}");
    }
}
