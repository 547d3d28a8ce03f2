//! Beam search, as one request for each step, with one token for each beam. Their shared pages spare them the rest.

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
    /// Its last token's place in the [`Trail`].
    last: Option<usize>,
    logprob: f32,
    finish: Option<Finish>,
}

/// The scores of every token that a beam has had, each with the place of the one before it.
type Trail = Vec<(Option<usize>, TokenLogprobs)>;

impl BeamSearch {
    /// The request's `n` is the width.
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
            let beams = self.search(engine, (request, &search), first, &mut trail).await?;
            for (choice, Beam { output, last, finish, .. }) in
                (first..first + request.n).zip(beams.iter().cycle())
            {
                let places = Vec::from_iter(std::iter::successors(*last, |&place| trail[place].0));
                let shown = |(&id, place): (&u32, usize)| {
                    Some(Token {
                        id,
                        scores: request.sampling.logprobs.as_ref().map(|_| trail[place].1.clone()),
                    })
                };
                let mut tokens = Vec::from_iter(output.iter().zip(places.into_iter().rev()).map(shown));
                tokens.extend((*finish == Some(Finish::Abort)).then_some(None));
                let count = tokens.len();
                events.extend((1..).zip(tokens).map(|(length, token)| {
                    let kind = EventKind::Advanced { token, finish: finish.filter(|_| length == count) };
                    Event { choice, at: Instant::now(), kind }
                }));
            }
        }
        Ok(events)
    }

    async fn search(
        self,
        engine: &Engine,
        (request, search): (&Request, &Arc<Search>),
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
            let mut steps = Vec::new();
            for (beam, best) in beams.iter().zip(&candidates) {
                let ranks = 0..best.len().min(2 * request.n);
                steps.extend(ranks.map(|rank| (beam.logprob + best[rank].1, beam, &best[..], rank)));
            }
            steps.sort_by(|a, b| b.0.total_cmp(&a.0));
            let mut longer = Vec::new();
            for (logprob, beam, best, rank) in steps {
                let id = best[rank].0;
                let finish =
                    (!stopping.ignore_eos && stopping.eos_token_ids.contains(&id)).then_some(Finish::Eos);
                let finish =
                    finish.or(stopping.stop_token_ids.binary_search(&id).ok().map(|_| Finish::StopToken(id)));
                if finish.is_some() || longer.len() < request.n {
                    let alternatives = best.iter().copied().take(top).collect();
                    let (output, last) = ([&beam.output[..], &[id]].concat(), Some(trail.len()));
                    trail.push((
                        beam.last,
                        TokenLogprobs { logprob: best[rank].1, rank: rank as u32 + 1, alternatives },
                    ));
                    if finish.is_some() { &mut ended } else { &mut longer }.push(Beam {
                        output,
                        last,
                        logprob,
                        finish,
                    });
                }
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
