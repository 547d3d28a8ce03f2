//! Images are encoded in slices between the steps.

use super::scripted::SLICES;
use super::*;

/// A prompt of 100 tokens with an image of 32 at each of these places, whose pixels have this value.
fn pictured(images: &[(usize, u8)]) -> RequestSpec {
    let image = |&(start, value)| MediaItem::new(start, (4, 8), [value].into());
    RequestSpec { images: images.iter().map(image).collect(), ..spec(0..100, 2) }
}

#[test]
fn other_requests_start_and_decode_while_an_image_is_encoded() {
    let mut bench = Bench::new(CONFIG, &[CacheGroup::Full], 64);
    let (mut seeing, mut plain) = (bench.submit(pictured(&[(10, 1)])), bench.submit(spec([7], 50)));
    for _ in 0..SLICES {
        bench.step();
        assert_eq!(output(&plain.drain()[0]).0.len(), 1);
        assert!(output(&seeing.drain()[0]).0.is_empty());
    }
    bench.step();
    assert_eq!(output(&seeing.drain()[0]).0.len(), 1);
}

#[test]
fn choices_share_their_image_s_pages() {
    let mut bench = Bench::new(CONFIG, &[CacheGroup::Full], 64);
    let mut client = bench.submit(RequestSpec { n: 3, ..pictured(&[(10, 1)]) });
    bench.finish();
    assert_eq!(scheduled(&mut client), [0, 96, 96]);
}

#[test]
fn requests_end_though_the_model_keeps_only_one_image() {
    for (max_num_batched_tokens, overlap, blocks) in [(7, false, 64), (48, true, 12), (256, true, 64)] {
        let mut bench = Bench::new(
            EngineConfig { max_num_batched_tokens, overlap, ..CONFIG },
            &[CacheGroup::Full],
            blocks,
        );
        let mut clients =
            [1, 3, 5].map(|value| bench.submit(pictured(&[(0, value), (32, value + 1), (68, 9)])));
        bench.finish();
        assert!(clients.iter_mut().all(|client| output(&client.drain()[0]).1 == Some(Finish::Length)));
    }
}

#[test]
fn a_snapshot_is_held_while_its_sequence_waits_for_an_image() {
    let mut bench = Bench::new(CONFIG, &HYBRID, 24);
    cached_tokens(&mut bench, spec(0..70, 1));
    let mut seeing = bench.submit(pictured(&[(64, 1)]));
    for stem in 1..SLICES as u32 {
        let _evicting = bench.submit(spec(stem..stem + 100, 1));
        bench.step();
    }
    bench.finish();
    assert_eq!(scheduled(&mut seeing), [64]);
}
