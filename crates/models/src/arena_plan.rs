//! Sizes the memory of a model's activations, by running it once on blanks.

use candle_core::Result;
use sconce_ops::{Backend, CacheShape, Trace};

use crate::causal_lm::CausalLm;
use crate::layers::Step;
use crate::vision::{Image, VisionTower};

/// Runs all that a server would: each stage on the first trace, and a vision tower on the second.
pub fn trace(lm: &CausalLm, cache: &CacheShape, [main, encoder]: [&Trace; 2]) -> Result<()> {
    for stage in lm.stages() {
        main.run(cache, 1, |inputs| lm.forward(stage, &mut Step::new(main, inputs, &[])))?;
    }
    lm.vision.as_deref().map_or(Ok(()), |tower| trace_tower(tower, [main, encoder]))
}

fn trace_tower(tower: &dyn VisionTower, [main, encoder]: [&Trace; 2]) -> Result<()> {
    let pixels = vec![0; 3 * tower.token_side().pow(2)];
    let image = Image { start: 0, grid: (1, 1), pixels: &pixels };
    let patches =
        encoder.run(&tower.cache_shape(encoder.precision()), tower.patches_per_token(), |inputs| {
            let step = &mut Step::new(encoder, inputs, &[]);
            let stream = tower.embed(step, &image)?;
            let stream = tower.forward(step, stream, 0..tower.depth())?;
            tower.finish(step, stream)
        })?;
    tower.merge(main, &patches).map(drop)
}
