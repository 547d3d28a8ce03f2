//! Sizes the memory of a model's activations, by running it once on blanks.

use candle_core::{Result, Tensor};
use sconce_ops::{Backend, CacheShape, Stage, Trace};

use crate::causal_lm::CausalLm;
use crate::layers::Step;
use crate::vision::{Image, VisionTower};

/// Runs every forward pass that a server would: the language model's stages on `main`, and a vision tower on `encoder`.
pub fn trace(lm: &CausalLm, cache: &CacheShape, [main, encoder]: [&Trace; 2]) -> Result<()> {
    for stage in lm.stages() {
        main.run(cache, 1, |inputs| lm.forward(stage, &mut Step::new(main, inputs, &[])))?;
    }
    if let Some(tower) = lm.vision.as_deref() {
        let features = [(0, trace_tower(tower, [main, encoder])?)];
        main.run(cache, 1, |inputs| lm.forward(Stage::Main, &mut Step::new(main, inputs, &features)))?;
    }
    Ok(())
}

/// Returns the features of an image of one token.
fn trace_tower(tower: &dyn VisionTower, [main, encoder]: [&Trace; 2]) -> Result<Tensor> {
    let pixels = vec![0; 3 * tower.patching().token_side().pow(2)];
    let (image, mut features) = (Image { start: 0, grid: (1, 1), pixels: &pixels }, Vec::new());
    let patches =
        encoder.run(&tower.cache_shape(encoder.precision()), tower.patching().per_token(), |inputs| {
            let step = &mut Step::new(encoder, inputs, &[]);
            let stream = tower.embed(step, &image)?;
            let stream = tower.forward(step, stream, 0..tower.depth())?;
            for index in 0..tower.deepstack_depths().len() {
                features.push(main.download(&tower.merge_deepstack(main, index, &stream)?)?);
            }
            tower.finish(step, stream)
        })?;
    features.push(main.download(&tower.merge(main, &patches)?)?);
    Tensor::cat(&features, 1)
}
