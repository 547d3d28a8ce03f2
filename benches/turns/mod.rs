//! What the benchmarks of the real server share: its command line, and measuring two things in turns.

use std::process::Command;

use crate::harness::command;

pub const ROUNDS: usize = 9;

/// The server's command, with the model and the flags that follow `--`, if any, and then these flags.
pub fn served(flags: &str) -> Command {
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    let model = words.next().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    command(model, &words.chain([flags.into()]).collect::<Vec<_>>().join(" "))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn heading([first, second]: [&str; 2]) {
    println!("Output tokens a second, as medians of {ROUNDS} rounds");
    println!("{:24} {first:>11} {second:>11} {:>6}  range of the ratio", "", "ratio");
}

/// Prints one row. `rate(0)` measures the first of the two things, and `rate(1)` the second.
pub fn compare(label: &str, rate: impl Fn(usize) -> f64) {
    let round = |index: usize| {
        let mut rates = [0.0; 2];
        [index % 2, 1 - index % 2].into_iter().for_each(|kind| rates[kind] = rate(kind));
        rates
    };
    // The first round fills the caches.
    let rounds = (0..=ROUNDS).map(round).collect::<Vec<_>>().split_off(1);
    let [first, second] = [0, 1].map(|kind| median(rounds.iter().map(|round| round[kind])));
    let ratios = || rounds.iter().map(|[first, second]| second / first);
    let (least, most) = (ratios().fold(f64::MAX, f64::min), ratios().fold(0.0, f64::max));
    println!("{label:24} {first:>11.1} {second:>11.1} {:>6.3}  {least:.3} to {most:.3}", median(ratios()));
}
