//! The model's tokens as llguidance sees them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::derivre::ExprRef;
use llguidance::derivre::raw::ExprSet;
use llguidance::toktrie::{InferenceCapabilities, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use super::deadline::Deadline;
use crate::Tokenizer;

/// Sets of tokens that are allowed together, without a walk of the trie, wherever all such text is. Without `<`,
/// they also serve in text that a tag ends.
const SLICES: [&str; 4] = [
    r"[\x20\x0A\x0D\x09]+",
    r#"[^"\\<\x00-\x1F\x7F]{1,10}"#,
    r#"[^"\\<\x00-\x1F\x7F]{1,30}"#,
    r#"[^"\\<\x00-\x1F\x7F]+"#,
];

/// Only this much of a dictated text goes through the tokenizer, since all of it is tokenized again at every step and
/// only its first token is used.
const USUAL_TOKENS_BYTES: usize = 512;
/// What one run of about 2,000 optional parts costs in [`check_optional_runs`].
const MAX_RUNS_COST: usize = 1 << 21;
/// The most work for one mask, each a few tenths of a second. To run out ends a reply that has begun, so they are ten
/// times llguidance's own.
pub const MASK_FUEL: u64 = 2_000_000;
const MASK_ITEMS: usize = 500_000;
/// Far more than the largest grammars within the other limits take, even on a busy machine.
const COMPILING_TIME: Duration = Duration::from_secs(30);

pub struct Vocabulary {
    factory: ParserFactory,
    pub deadline: Deadline,
    pub tokenizer: Arc<Tokenizer>,
    pub eos: Vec<u32>,
    /// The mask of every token that does not end the output.
    pub all_but_eos: Vec<u32>,
    /// The tokens in which a tag of reasoning, or the line feeds after it, can end.
    pub boundary_tokens: Vec<u32>,
}

struct Tokens {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar dictates is forced in the tokens that the model is used to, unless the tokenizer changes
    /// it, by normalising, adding a space or finding a special token.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let (near, far) = bytes.split_at(bytes.len().min(USUAL_TOKENS_BYTES));
        let mut tokens = self.trie.tokenize_with_greedy_fallback(near, |text| {
            let spells_it =
                |tokens: &Vec<u32>| tokens.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes());
            let usual = self.tokenizer.encode(text, false).ok().filter(spells_it);
            usual.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        });
        tokens.extend(self.trie.greedy_tokenize(far));
        tokens
    }
}

impl Vocabulary {
    /// `size` is the model's, which is often not the tokenizer's.
    pub fn new(tokenizer: Arc<Tokenizer>, size: usize, eos: &[u32]) -> Result<Self> {
        let eos: Vec<u32> = eos.iter().copied().filter(|&id| (id as usize) < size).collect();
        ensure!(!eos.is_empty(), "the model has no EOS token to end its answer with");
        let word = |id: u32| match tokenizer.is_skippable(id) || eos.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.bytes(id)].concat(),
            false => tokenizer.bytes(id).to_vec(),
        };
        let words: Vec<Vec<u8>> = (0..size as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size as u32, eos[0]), &words).with_eos_tokens(&eos);

        let mut all_but_eos = vec![0; size.div_ceil(32)];
        (0..size as u32)
            .filter(|id| !eos.contains(id))
            .for_each(|id| set_allowed(&mut all_but_eos, id, true));
        let is_boundary = |&id: &u32| {
            let bytes = tokenizer.bytes(id);
            !eos.contains(&id) && (bytes.contains(&b'>') || bytes.contains(&b']') || bytes.starts_with(b"\n"))
        };
        let boundary_tokens = (0..size as u32).filter(is_boundary).collect();

        let tokens: TokEnv = Arc::new(Tokens { trie, tokenizer: tokenizer.clone() });
        let mut factory =
            ParserFactory::new(&tokens, InferenceCapabilities::default(), &SLICES.map(String::from))?;
        let limits = factory.quiet().limits_mut();
        // llguidance numbers symbols in 16 bits, and each optional property takes four items.
        (limits.max_grammar_size, limits.max_items_in_row) = (65_000, 10_000);
        (limits.step_lexer_fuel, limits.step_max_items) = (MASK_FUEL, MASK_ITEMS);
        limits.verbose_errors = false;
        Ok(Self {
            factory,
            deadline: Deadline::new(COMPILING_TIME),
            tokenizer,
            eos,
            all_but_eos,
            boundary_tokens,
        })
    }

    /// Tokens that spell exactly this text.
    pub fn spell(&self, text: &str) -> Vec<u32> {
        self.factory.tok_env().tokenize(text)
    }

    /// With `forces`, text that the grammar dictates comes in the tokens that the model is used to.
    pub fn matcher(&self, grammar: TopLevelGrammar, forces: bool) -> Result<Matcher> {
        let (factory, explained) = (&self.factory, |error| anyhow!(reason(&error)));
        let parts = GrammarInit::Serialized(grammar)
            .to_internal(Some(factory.tok_env().clone()), factory.limits().clone());
        let (rules, mut lexer) = parts.map_err(explained)?;
        lexer.no_forcing |= !forces;
        ensure!(lexer.can_rollback(), "stop= and max_tokens= are not supported");
        check_optional_runs(lexer.regex_builder.exprset())?;
        let parser = factory.create_parser_from_init_default(GrammarInit::Internal(rules, lexer));
        let mut matcher = Matcher::new(Ok(parser.map_err(explained)?)).into_cancellable();
        // Some faults show only now, and every choice then finds its first mask ready.
        matcher.compute_mask_or_eos().map_err(explained)?;
        Ok(matcher)
    }
}

/// Over a run like `a?a?a?`, one step of the lexer takes time and memory in the square of its length, and llguidance
/// looks at its limits only afterwards.
fn check_optional_runs(expressions: &ExprSet) -> Result<()> {
    // An expression comes after its parts, and none has the number 0.
    let (mut runs, mut cost) = (vec![0usize], 0);
    for expression in (1..expressions.len() as u32).map(ExprRef::new) {
        let parts = expressions.get_args(expression);
        let is_optional =
            [&expression].into_iter().chain(parts.first()).any(|&one| expressions.is_nullable(one));
        let longest = parts.iter().filter_map(|part| runs.get(part.as_usize())).max();
        let run = longest.filter(|_| is_optional).map_or(0, |longest| longest + 1);
        cost += run;
        ensure!(cost <= MAX_RUNS_COST, "it has too many optional parts in a row");
        runs.push(run);
    }
    Ok(())
}

pub fn set_allowed(mask: &mut [u32], id: u32, allowed: bool) {
    if let Some(word) = mask.get_mut(id as usize / 32) {
        *word = *word & !(1 << (id % 32)) | u32::from(allowed) << (id % 32);
    }
}

/// llguidance's message, without the listing or backtrace that may follow it.
pub fn reason(error: &anyhow::Error) -> String {
    let message = error.to_string();
    let is_listing = |line: &str| {
        line.starts_with("<non-verbose")
            || line.trim_start().starts_with("0: ")
            || line.get(4..7) == Some(" | ")
    };
    let lines = message.lines().take_while(|line| !is_listing(line)).map(str::trim);
    lines.collect::<Vec<_>>().join(" ").replace("NoExtensionBias", "no token can continue the answer")
}
