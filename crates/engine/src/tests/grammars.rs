//! A grammar that depends on all of the output, and what comes of one that breaks.

use std::sync::Condvar;

use super::scripted::digest;
use super::*;
use crate::CacheGroup::Full;
use crate::constraint::allows;

/// Some places are free, and the others ban about a quarter of the tokens.
pub fn mask_after(output: &[u32]) -> Option<Mask> {
    let bits = digest(output);
    (output.len() % 7 > 1).then(|| vec![(bits | bits >> 9 | 4) as u32, (bits >> 32 | bits >> 23) as u32])
}

#[derive(Clone, Debug, Default)]
pub struct Picky {
    output: Vec<u32>,
    /// After two tokens it panics if this is true, and gives an error if it is false.
    panics: Option<bool>,
}

impl Grammar for Picky {
    fn start(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

impl Constraint for Picky {
    fn mask(&mut self) -> Result<Option<Mask>, String> {
        match self.panics.filter(|_| self.output.len() == 2) {
            Some(true) => panic!("a bug in a matcher"),
            Some(false) => Err("too hard".into()),
            None => Ok(mask_after(&self.output)),
        }
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        assert!(mask_after(&self.output).is_none_or(|mask| allows(&mask, token)));
        self.output.push(token);
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.output.truncate(self.output.len() - tokens);
        Ok(())
    }
}

#[test]
fn a_grammar_that_breaks_fails_its_own_request_alone() {
    for overlap in [false, true] {
        let mut bench = Bench::new(EngineConfig { overlap, ..CONFIG }, &[Full], 100);
        let mut clients = [Some(true), Some(false), None].map(|panics| {
            bench.submit(RequestSpec {
                grammar: Some(Arc::new(Picky { panics, ..Picky::default() })),
                ..spec(0..5, 9)
            })
        });
        bench.finish();
        let events = clients.each_mut().map(|client| client.drain().remove(0));
        let failed = |message: &str| EventKind::Failed(Failure::Constraint(message.into()));
        assert_eq!(
            [&events[0][3..], &events[1][3..]],
            [[failed("its matcher has crashed")], [failed("too hard")]]
        );
        assert!(matches!(events[2][9], EventKind::Advanced { finish: Some(Finish::Length), .. }));
    }
}

/// Like [`Picky`], but its third mask waits for a gate, which cancelling opens too.
#[derive(Clone, Debug, Default)]
struct Gated {
    picky: Picky,
    is_open: Arc<(Mutex<bool>, Condvar)>,
}

impl Gated {
    fn open(&self) {
        *self.is_open.0.lock().unwrap() = true;
        self.is_open.1.notify_all();
    }
}

impl Grammar for Gated {
    fn start(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

impl Constraint for Gated {
    fn mask(&mut self) -> Result<Option<Mask>, String> {
        let is_shut = |is_open: &mut bool| self.picky.output.len() == 2 && !*is_open;
        drop(self.is_open.1.wait_while(self.is_open.0.lock().unwrap(), is_shut));
        self.picky.mask()
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.picky.advance(token)
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.picky.roll_back(tokens)
    }

    fn canceller(&self) -> Option<Cancel> {
        let gate = self.clone();
        Some(Box::new(move || gate.open()))
    }
}

fn guided(grammar: impl Grammar + 'static, n: usize) -> RequestSpec {
    let sampling = Sampling { seed: Some(1), ..Sampling::default() };
    RequestSpec { grammar: Some(Arc::new(grammar)), n, sampling, ..spec(0..30, 100) }
}

fn outputs(client: &mut Client) -> Vec<(Vec<u32>, Option<Finish>)> {
    client.drain().iter().map(|events| output(events)).collect()
}

const DRAFTER: Speculation = Speculation { method: Method::Drafter, tokens: 3, costs: None };

/// A bench whose steps do not wait long for masks.
fn impatient(config: EngineConfig, groups: &[CacheGroup]) -> Bench {
    let mut bench = Bench::new(config, groups, 400);
    let limits = &mut bench.engine.masker.limits;
    (limits.patience, limits.patience_alone) = (Duration::from_millis(5), Duration::from_millis(5));
    bench
}

#[test]
fn a_mask_that_hangs_holds_up_no_other_sequence_and_changes_no_output() {
    let lookup = Speculation { method: Method::Ngram { shortest: 1, longest: 3 }, tokens: 3, costs: None };
    for (overlap, speculation, groups) in [
        (false, None, &[Full][..]),
        (true, None, &HYBRID),
        (true, Some(lookup), &HYBRID),
        (true, Some(DRAFTER), &HYBRID),
    ] {
        let mut bench = impatient(EngineConfig { overlap, speculation, max_num_seqs: 32, ..CONFIG }, groups);
        // More choices than a step has threads.
        let gate = Gated::default();
        let (mut slow, mut other) =
            (bench.submit(guided(gate.clone(), 10)), bench.submit(guided(Picky::default(), 10)));
        assert!((0..100_000).any(|_| bench.step() && other.events.is_closed()));
        gate.open();
        bench.finish();
        let expected = outputs(&mut other);
        assert!(expected.iter().all(|(tokens, _)| tokens.len() == 100) && outputs(&mut slow) == expected);
    }
}

#[test]
fn rounds_overlap_beside_a_grammar_even_if_its_mask_hangs() {
    for hangs in [false, true] {
        let config = EngineConfig { overlap: true, speculation: Some(DRAFTER), ..CONFIG };
        let mut bench = if hangs { impatient(config, &HYBRID) } else { Bench::new(config, &HYBRID, 400) };
        let gate = Gated::default();
        if !hangs {
            gate.open();
        }
        let (_guided, free) = (bench.submit(guided(gate.clone(), 1)), bench.submit(spec(0..30, 100)));
        let steps = (1..).find(|_| bench.step() && free.events.is_closed()).unwrap();
        // The scripted model refuses some, and those near a reply's end wait.
        let overlapped = bench.overlapped_rounds.load(Ordering::Relaxed);
        assert!(2 * overlapped > steps, "{overlapped} of {steps}");
        gate.open();
        bench.finish();
    }
}

#[test]
fn a_mask_is_cancelled_when_it_takes_too_long_or_its_request_ends() {
    for times_out in [true, false] {
        let (mut bench, gate) = (impatient(CONFIG, &[Full]), Gated::default());
        let (mut client, mut tokens) = (bench.submit(guided(gate.clone(), 1)), 0);
        while tokens < 2 {
            bench.step();
            tokens += outputs(&mut client)[0].0.len();
        }
        bench.step();
        match times_out {
            true => bench.engine.masker.limits.timeout = Duration::from_millis(1),
            false => bench.engine.obey(Command::Abort(client.key, 0..1)).unwrap(),
        }
        bench.finish();
        let failed = EventKind::Failed(Failure::Constraint("one token's mask takes over 1ms".into()));
        assert_eq!((client.drain()[0].contains(&failed), *gate.is_open.0.lock().unwrap()), (times_out, true));
    }
}
