//! Brings the hidden states that a step's spans want pooled to the host.

use candle_core::{DType, Result};
use sconce_engine::Span;
use sconce_models::CausalLm;
use sconce_ops::{Activation, Backend, Batch};

/// Adds the rows to be pooled to the batch's logits rows, and gives an encoder's rows their positions.
pub fn select(network: &CausalLm, spans: &[Span], batch: &mut Batch) {
    let mut first = 0;
    for span in spans {
        batch.logits_indices.extend(span.pooled.clone().map(|row| (first + row) as u32));
        first += span.rows();
        if let Some(positions) = network.positions {
            let is_second = |index| span.second_segment.is_some_and(|second| index >= second);
            batch.positions.extend(
                (span.start..span.start + span.rows()).map(|index| positions.of(index, is_second(index))),
            );
        }
    }
}

/// Each span's pooled rows, after the classifier if there is one. They are the rows of `hidden` from `first` on.
pub fn hidden_states(
    (network, backend): (&CausalLm, &dyn Backend),
    spans: &[Span],
    hidden: &Activation,
    first: usize,
) -> Result<Vec<(usize, Vec<f32>)>> {
    let count: usize = spans.iter().map(|span| span.pooled.len()).sum();
    if count == 0 {
        return Ok(Vec::new());
    }
    let rows = backend
        .download(&hidden.narrow(first..first + count)?)?
        .to_dtype(DType::F32)?
        .flatten_all()?
        .to_vec1()?;
    let rows = network.classifier.iter().try_fold(rows, |rows, dense| dense.forward(&rows))?;
    let (width, mut rest) = (rows.len() / count, &rows[..]);
    let pooled = spans.iter().enumerate().filter(|(_, span)| !span.pooled.is_empty());
    Ok(pooled
        .map(|(index, span)| (index, rest.split_off(..span.pooled.len() * width).unwrap_or_default().into()))
        .collect())
}
