//! Drafts from a whole model of any family, whose layers share the cache with those of the model that they draft for.

use anyhow::{Result, ensure};
use candle_nn::VarBuilder;
use sconce_ops::Activation;

use crate::causal_lm::{CausalLm, Drafter};
use crate::config::{self, Config};
use crate::families;
use crate::layers::Step;
use crate::loader::{HEAD, Loader};

struct DraftModel(CausalLm);

impl Drafter for DraftModel {
    fn tapped_layers(&self) -> Option<&[usize]> {
        Some(&[])
    }

    fn follow(&self, step: &mut Step, _states: Vec<Activation>) -> candle_core::Result<()> {
        step.without_features(|step| self.0.hidden_states(step, false, &[])).map(drop)
    }

    fn draft(&self, step: &mut Step) -> candle_core::Result<Activation> {
        Ok(self.0.hidden_states(step, true, &[])?.0)
    }
}

pub fn add(config: &Config, lm: CausalLm, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let config = &config::text_model(config);
    let (_, build) = families::find(config)?;
    let draft = build(config, vb, cx)?;
    let [own, wanted] = [&draft, &lm].map(|lm| lm.embed_tokens.shape.0);
    ensure!(
        own == wanted,
        "its vocab_size is {own}, and the model's is {wanted}. Use one with the same vocabulary"
    );
    // A tied head may be stored too.
    cx.pass_over(vb.pp(HEAD).prefix());
    let (head, overflows_f16) = (draft.lm_head.clone(), lm.overflows_f16 || draft.overflows_f16);
    CausalLm { overflows_f16, ..lm }.with_drafter(DraftModel(draft), head, cx)
}
