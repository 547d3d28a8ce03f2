//! Images in prompts: their results depend on their pixels, and on nothing else.

use sconce_models::testing::{IMAGE_TOKEN, VIDEO_TOKEN, seeing, with_tower};

use super::*;

pub fn seeing_checkpoint() -> TempDir {
    let mut changes = with_tower();
    changes["mtp_num_hidden_layers"] = 1.into();
    checkpoint("Qwen3_5", changes)
}

/// A prompt with images of these grids, whose pixels come from `seed`, and text before, between and after them.
pub fn pictured(seed: u64, grids: &[(usize, usize)], max_tokens: usize) -> RequestSpec {
    pictured_for("Qwen3_5", 1, seed, grids, max_tokens)
}

/// With two `frames`, each is a pair of a video's.
pub fn pictured_for(
    family: &str,
    frames: usize,
    seed: u64,
    grids: &[(usize, usize)],
    max_tokens: usize,
) -> RequestSpec {
    let (side, token) =
        (if family == "Gemma4" { 48 } else { 32 }, if frames == 2 { VIDEO_TOKEN } else { IMAGE_TOKEN });
    let (mut rng, mut prompt, mut images) =
        (fastrand::Rng::with_seed(seed), random_tokens(1, 21), Vec::new());
    for &grid in grids {
        let pixels = (0..grid.0 * grid.1 * frames * 3 * side * side).map(|_| rng.u8(..)).collect();
        images.push(MediaItem::new(prompt.len(), grid, pixels));
        prompt.extend(vec![token; grid.0 * grid.1].into_iter().chain(random_tokens(2, 18)));
    }
    let logprobs = Some(Logprobs { top: 2, token_ids: None, mode: LogprobsMode::default() });
    RequestSpec {
        images,
        ..spec(prompt, max_tokens, Sampling { temperature: 0.0, logprobs, ..Sampling::default() })
    }
}

fn engine(folder: &Path, config: EngineConfig, blocks: usize) -> Engine {
    start(load_with(folder, options(config), cpu(2), (Precision::F32, blocks)).unwrap(), config)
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

    let speculation = Some(Speculation { method: Method::Drafter, tokens: 3, costs: None });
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
fn so_they_are_where_images_attend_both_ways_or_reach_into_later_layers() {
    for (family, grids) in [
        ("Gemma3", [(3, 3); 2]),
        ("Gemma4", [(5, 7), (2, 1)]),
        ("Qwen3VL", [(5, 7), (2, 1)]),
        ("Qwen3VLMoe", [(4, 4); 2]),
    ] {
        let folder = checkpoint(family, seeing(family));
        let mut specs = [1, 2, 1].map(|seed| pictured_for(family, 1, seed, &grids, 9));
        // Its cached pages end within the first image of the others.
        specs[2].prompts[0].truncate(specs[2].images[0].tokens().end + 1);
        specs[2].images.truncate(1);
        let expected = exact(&generate(&engine(folder.path(), CONFIG, 400), &specs));
        assert_ne!(expected[0], expected[1]);
        for max_num_batched_tokens in [1, 13] {
            let config =
                EngineConfig { prefix_caching: true, overlap: true, max_num_batched_tokens, ..CONFIG };
            let engine = engine(folder.path(), config, 400);
            assert_eq!(exact(&generate(&engine, &specs[2..])), expected[2..], "{family}");
            for _ in 0..2 {
                let replies = generate(&engine, &specs);
                assert!(exact(&replies) == expected && replies[0].cached_tokens >= 16, "{family} {config:?}");
            }
        }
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
