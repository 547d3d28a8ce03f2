//! Beam search. Each step is an engine request for one token after each beam. The beams share their cached pages, so
//! a step computes little else.

use std::sync::Arc;
use std::time::Instant;

use sconce_engine::{
    Engine, Event, EventKind, Failure, Finish, Invalid, Request, Search, Token, TokenLogprobs,
};

const MAX_WIDTH: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct BeamSearch {
    length_penalty: f32,
}

#[derive(Clone, Default)]
struct Beam {
    output: Vec<u32>,
    /// The index of the beam's last token in the [`Trail`].
    last: Option<usize>,
    logprob: f32,
    finish: Option<Finish>,
}

/// The scores of every token that a beam has had, each with the index of the token before it.
type Trail = Vec<(Option<usize>, TokenLogprobs)>;

impl Beam {
    /// The events of a choice that has written this beam.
    fn events(&self, choice: usize, trail: &Trail, with_scores: bool) -> Vec<Event> {
        let places = Vec::from_iter(std::iter::successors(self.last, |&place| trail[place].0));
        let token = |(&id, place): (&u32, usize)| {
            Some(Token { id, scores: with_scores.then(|| trail[place].1.clone()) })
        };
        let mut tokens = Vec::from_iter(self.output.iter().zip(places.into_iter().rev()).map(token));
        // An abort comes without a token.
        if self.finish == Some(Finish::Abort) {
            tokens.push(None);
        }
        let count = tokens.len();
        let event = |(length, token): (usize, Option<Token>)| {
            let kind = EventKind::Advanced { token, finish: self.finish.filter(|_| length == count) };
            Event { choice, at: Instant::now(), kind }
        };
        (1..).zip(tokens).map(event).collect()
    }
}

impl BeamSearch {
    /// The request's `n` is the beam width.
    pub fn new(request: &Request, length_penalty: f32) -> Result<Self, Invalid> {
        let problem = match request {
            _ if request.n > MAX_WIDTH => format!("takes an n of at most {MAX_WIDTH}"),
            _ if request.grammar.is_some() => "cannot follow a constraint or a thinking budget".into(),
            _ if request.prompt_logprobs.is_some() => "cannot score the prompt".into(),
            _ if request.stopping.max_tokens == 0 => "needs a max_tokens of at least 1".into(),
            _ if !length_penalty.is_finite() => "needs a finite length_penalty".into(),
            _ => return Ok(Self { length_penalty }),
        };
        Err(Invalid::new("use_beam_search", problem))
    }

    /// The events that the request would have had, with each prompt's best sequences as its choices.
    pub(crate) async fn run(self, engine: &Engine, request: &Arc<Request>) -> Result<Vec<Event>, Failure> {
        let (mut events, search) = (Vec::new(), Search::new(request.clone()));
        for first in (0..request.choices()).step_by(request.n) {
            let mut trail = Trail::new();
            let beams = self.search(engine, request, &search, first, &mut trail).await?;
            for (choice, beam) in (first..first + request.n).zip(beams.iter().cycle()) {
                events.extend(beam.events(choice, &trail, request.sampling.logprobs.is_some()));
            }
        }
        Ok(events)
    }

    /// The best beams after the prompt of `choice`, best first.
    async fn search(
        self,
        engine: &Engine,
        request: &Request,
        search: &Arc<Search>,
        choice: usize,
        trail: &mut Trail,
    ) -> Result<Vec<Beam>, Failure> {
        let (prompt, stopping) = (request.prompt_of(choice), &request.stopping);
        let top = request.sampling.logprobs.as_ref().map_or(0, |logprobs| logprobs.top);
        // As in vLLM, the length includes the prompt but not the end of text.
        let merit = |beam: &Beam| {
            let length = prompt.len() + beam.output.len() - usize::from(beam.finish == Some(Finish::Eos));
            beam.logprob / (length as f32).powf(self.length_penalty)
        };
        let keep_best = |beams: &mut Vec<Beam>| {
            beams.sort_by(|a, b| merit(b).total_cmp(&merit(a)));
            beams.truncate(request.n);
        };
        let finish_by = |id: u32| {
            if !stopping.ignore_eos && stopping.eos_token_ids.contains(&id) {
                Some(Finish::Eos)
            } else {
                stopping.stop_token_ids.binary_search(&id).is_ok().then_some(Finish::StopToken(id))
            }
        };
        let (mut beams, mut ended) = (vec![Beam::default()], Vec::new());
        while beams.first().is_some_and(|beam| beam.output.len() < request.max_tokens_of(choice)) {
            let outputs = beams.iter().map(|beam| &beam.output[..]);
            let step = search.step(choice / request.n, outputs, top.max(2 * request.n), engine.limits());
            let step = step.map_err(|invalid| Failure::Constraint(invalid.message))?;
            let Some(candidates) = candidates(engine, step).await? else {
                return Ok(beams
                    .into_iter()
                    .map(|beam| Beam { finish: Some(Finish::Abort), ..beam })
                    .collect());
            };
            request.charge_tokens(request.n)?;
            // Each is a beam with one of its best tokens, and the logprob of both together.
            let mut extensions = Vec::new();
            for (beam, best) in beams.iter().zip(&candidates) {
                let ranks = 0..best.len().min(2 * request.n);
                extensions.extend(ranks.map(|rank| (beam.logprob + best[rank].1, beam, &best[..], rank)));
            }
            extensions.sort_by(|a, b| b.0.total_cmp(&a.0));
            let mut longer = Vec::new();
            for (total, beam, best, rank) in extensions {
                let (id, logprob) = best[rank];
                let finish = finish_by(id);
                if finish.is_none() && longer.len() >= request.n {
                    continue;
                }
                let output = [&beam.output[..], &[id]].concat();
                let extended = Beam { output, last: Some(trail.len()), logprob: total, finish };
                let alternatives = best.iter().copied().take(top).collect();
                trail.push((beam.last, TokenLogprobs { logprob, rank: rank as u32 + 1, alternatives }));
                if finish.is_some() { ended.push(extended) } else { longer.push(extended) }
            }
            beams = longer;
            keep_best(&mut ended);
        }
        ended.extend(beams.into_iter().map(|beam| Beam { finish: Some(Finish::Length), ..beam }));
        keep_best(&mut ended);
        Ok(ended)
    }
}

/// The best tokens after each beam of a step, best first. `None` if the search has been aborted.
async fn candidates(engine: &Engine, step: Request) -> Result<Option<Vec<Vec<(u32, f32)>>>, Failure> {
    let (mut candidates, mut due) = (vec![Vec::new(); step.choices()], step.choices());
    let mut events = engine.submit(step.into());
    while due > 0 {
        let Event { choice, kind, .. } = events.next().await.ok_or(Failure::EngineStopped)?;
        match kind {
            EventKind::Advanced { token: Some(Token { scores: Some(scores), .. }), .. } => {
                (candidates[choice], due) = (scores.alternatives, due - 1);
            }
            EventKind::Advanced { .. } => return Ok(None),
            EventKind::Failed(failure) => return Err(failure),
            _ => {}
        }
    }
    Ok(Some(candidates))
}
