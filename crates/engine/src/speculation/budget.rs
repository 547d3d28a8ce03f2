//! Which drafts pay: those that add a greater share to a step's tokens than to its time.

/// In units of the time that it takes to read the weights once.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// The arithmetic of one row, which hides behind that reading while rows are few.
    pub arithmetic: f32,
    /// What each row adds regardless, such as writing a recurrent state.
    pub row: f32,
    /// One pass of the drafter, for all sequences.
    pub pass: f32,
}

impl Costs {
    fn of_rows(&self, rows: usize) -> f32 {
        (self.arithmetic * rows as f32).hypot(1.0) + self.row * rows as f32
    }

    /// How many drafts each sequence gets, within its `room`. `acceptance_rate(sequence, draft)` is the probability
    /// that a draft is right if those before it are.
    pub(super) fn share_out(
        &self,
        room: Vec<usize>,
        acceptance_rate: impl Fn(usize, usize) -> f32,
    ) -> Vec<usize> {
        let (mut counts, mut rows, mut tokens) = (vec![0; room.len()], room.len(), room.len() as f32);
        let (plain_rate, mut deepest) = (tokens / self.of_rows(rows), 0);
        // The sequences that have all drafts so far, with the probability that all of those are accepted.
        let mut open: Vec<(usize, f32)> = (0..room.len()).map(|sequence| (sequence, 1.0)).collect();
        for depth in 1..=room.iter().copied().max().unwrap_or(0) {
            open.retain(|&(sequence, _)| room[sequence] >= depth);
            open.iter_mut().for_each(|(sequence, gain)| *gain *= acceptance_rate(*sequence, depth - 1));
            open.sort_by(|a, b| b.1.total_cmp(&a.1));
            open.retain(|&(sequence, gain)| {
                let pays = (tokens + gain) / self.of_rows(rows + 1) > tokens / self.of_rows(rows);
                if pays {
                    (counts[sequence], rows, tokens) = (depth, rows + 1, tokens + gain);
                }
                pays
            });
            // The depth that was asked for stands for as long as the whole beats a plain step.
            if tokens / (self.of_rows(rows) + self.pass * depth as f32) > plain_rate {
                deepest = depth;
            }
        }
        counts.into_iter().map(|count| count.min(deepest)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: Costs = Costs { arithmetic: 0.01, row: 0.006, pass: 0.06 };

    #[test]
    fn drafts_shrink_as_the_acceptance_rate_falls_and_the_batch_grows() {
        let drafts = |sequences, acceptance_rate| {
            COSTS.share_out(vec![3; sequences], |_, _| acceptance_rate).iter().sum::<usize>()
        };
        assert_eq!([0.7, 0.15, 0.05].map(|acceptance_rate| drafts(1, acceptance_rate)), [3, 2, 0]);
        assert_eq!([8, 32, 256].map(|sequences| drafts(sequences, 0.7) / sequences), [3, 2, 0]);
    }

    #[test]
    fn what_is_chosen_is_never_expected_to_be_slower() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let costs =
                Costs { arithmetic: rng.f32().powi(4), row: rng.f32().powi(4), pass: rng.f32() / 2.0 };
            let (room, acceptance_rate): (Vec<_>, Vec<_>) =
                (0..rng.usize(1..40)).map(|_| (rng.usize(..6), rng.f32())).unzip();
            let counts = costs.share_out(room.clone(), |sequence, _| acceptance_rate[sequence]);
            assert!(counts.iter().zip(&room).all(|(count, room)| count <= room));
            let expected = |(&count, acceptance_rate): (&usize, &f32)| {
                (0..=count as i32).map(|j| acceptance_rate.powi(j)).sum::<f32>()
            };
            let tokens: f32 = counts.iter().zip(&acceptance_rate).map(expected).sum();
            let passes = costs.pass * *counts.iter().max().unwrap() as f32;
            let time = costs.of_rows(room.len() + counts.iter().sum::<usize>()) + passes;
            assert!(tokens / time >= 0.9999 * room.len() as f32 / costs.of_rows(room.len()));
        }
    }
}
