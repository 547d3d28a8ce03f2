//! Decides, for one request, what constrains its output and how that output is read.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use sconce_engine::{Grammar, Invalid};
use serde_json::Value;

use crate::grammar::{Calls, GrammarState, Vocabulary, compile};
use crate::output::Reading;
use crate::reasoning::{Phase, Split, Start};
use crate::tools::{Offer, name_of};
use crate::{
    ChatTemplate, Conversation, Format, OutputRules, Parsers, ReasoningFormat, StrictLevel, Structure,
    Tokenizer, ToolChoice, ToolUse,
};

/// Enough of a prompt's end to hold a tag that is spelled in bytes, and the white space after it.
const TAIL_TOKENS: usize = 32;

/// The memory of a matcher beside its copy of the grammar, which is about as large as the grammar's source.
const MATCHER_BYTES: usize = 64 << 10;
/// The memory that compiling takes for each byte of source.
const COMPILING_BYTES_PER_BYTE: usize = 100;
/// A larger source is refused before it is compiled, so no more is charged.
const LARGEST_SOURCE_BYTES: usize = 2 << 20;

/// What a request wants of its output's form.
#[derive(Clone, Debug, Default)]
pub struct Guidance {
    pub structure: Option<Structure>,
    pub tools: Option<ToolUse>,
    /// Reasoning is ended after so many tokens.
    pub thinking_budget: Option<usize>,
}

pub struct Planner {
    pub parsers: Parsers,
    tokenizer: Arc<Tokenizer>,
    vocab_size: usize,
    eos: Vec<u32>,
    /// Built for the first request that needs it, which spares the others its time and memory.
    vocabulary: OnceLock<Result<Arc<Vocabulary>, String>>,
}

pub struct Plan {
    pub grammar: Option<Arc<dyn Grammar>>,
    pub reading: Reading,
}

impl Planner {
    pub fn new(parsers: Parsers, tokenizer: Arc<Tokenizer>, vocab_size: usize, eos: Vec<u32>) -> Self {
        Self { parsers, tokenizer, vocab_size, eos, vocabulary: OnceLock::new() }
    }

    /// `Some(true)` if every prompt ends just inside reasoning, and `Some(false)` if every one ends just after it.
    pub fn left_open(&self, prompts: &[Vec<u32>]) -> Option<bool> {
        let format = self.parsers.reasoning?;
        let open = |prompt: &Vec<u32>| {
            let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
            let bytes = Vec::from_iter(tail.iter().flat_map(|&id| self.tokenizer.bytes(id)).copied());
            format.left_open(&String::from_utf8_lossy(&bytes))
        };
        prompts.iter().map(open).reduce(|all, next| all.filter(|_| all == next)).flatten()
    }

    /// How output begins, where it is known whether the model `reasons` after these prompts.
    pub fn start(&self, prompts: &[Vec<u32>], reasons: bool) -> Start {
        match self.parsers.reasoning.filter(|_| reasons) {
            None => Start::Answer,
            Some(format) if format.is_optional() && self.left_open(prompts) != Some(true) => Start::Either,
            Some(_) => Start::Reasoning,
        }
    }

    /// How a chat's output begins. The prompt's end decides, then a continued message, and then `enable_thinking`.
    pub fn start_of_chat(&self, prompts: &[Vec<u32>], chat: &Conversation, template: &ChatTemplate) -> Start {
        let Some(format) = self.parsers.reasoning else { return Start::Answer };
        if let Some(is_open) = self.left_open(prompts) {
            return self.start(prompts, is_open);
        }
        if let Some(continued) = chat.messages.last().filter(|_| chat.continue_final_message) {
            let (text, tags) = (continued.text(), format.tags());
            return if text.rfind(tags.open) > text.rfind(tags.close) {
                Start::Reasoning
            } else {
                Start::Answer
            };
        }
        let thinking = template.variable(chat, "enable_thinking").and_then(Value::as_bool);
        let reasons = match format {
            ReasoningFormat::Qwen3 => thinking.unwrap_or(true),
            ReasoningFormat::Gemma4 => thinking.unwrap_or(false),
            _ => true,
        };
        self.start(prompts, reasons)
    }

    /// `tools` is `None` if the input is no chat, and then the output is not parsed.
    pub fn plan(
        &self,
        guidance: &Guidance,
        tools: Option<&[Value]>,
        start: Start,
        mut rules: OutputRules,
    ) -> Result<Plan, Invalid> {
        let (parsers, is_chat) = (&self.parsers, tools.is_some());
        let offer =
            guidance.tools.as_ref().map(|usage| self.offer(usage, tools.unwrap_or_default())).transpose()?;
        let is_forced = offer.as_ref().is_some_and(|(offer, _)| offer.forced);
        let calls = offer.as_ref().filter(|(offer, _)| offer.constrained).map(|(offer, tools)| Calls {
            offer,
            tools: tools.clone(),
            follow_all_schemas: is_forced || parsers.strict_level == StrictLevel::Parameter,
            style: &parsers.json_style,
        });
        // Forced calls leave no answer that a structure could govern.
        let structure = guidance.structure.as_ref().filter(|_| !is_forced);
        let is_constrained = structure.is_some() || calls.is_some();

        let format = parsers.reasoning.unwrap_or(ReasoningFormat::Qwen3);
        let is_harmony = format == ReasoningFormat::Harmony;
        // With thinking off, a model whose reasoning is optional still writes an empty one now and then.
        let may_open = format.is_optional() && is_chat && structure.is_none() && !is_forced;
        let start = if start == Start::Answer && may_open { Start::Either } else { start };
        let reasons = start != Start::Answer;
        let waits_for_answer = reasons && !(parsers.constrain_reasoning && structure.is_some());
        let can_limit_reasoning = parsers.reasoning.is_some() && (waits_for_answer || !reasons);
        if guidance.thinking_budget.is_some() && !can_limit_reasoning {
            let problem = "needs a server with a --reasoning-parser, and without enable_in_reasoning";
            return Err(Invalid::new("thinking_token_budget", problem));
        }
        let budget = guidance.thinking_budget.filter(|_| reasons);

        let param = match structure {
            Some(structure) => structure.param,
            None if is_constrained => "tools",
            None => "thinking_token_budget",
        };
        let vocabulary = (is_constrained || budget.is_some()).then(|| self.vocabulary(param)).transpose()?;
        let mut call_ends_it =
            reasons && offer.is_some() && !is_harmony && format != ReasoningFormat::DeepseekR1;
        let mut matcher = None;
        if let Some(vocabulary) = vocabulary.as_ref().filter(|_| is_constrained) {
            let mut compiled =
                compile(vocabulary, structure, calls.as_ref(), waits_for_answer && is_harmony)?;
            // A call can end reasoning only if the grammar lets the answer begin with one.
            let call = vocabulary.spell(format.tags().call);
            call_ends_it &= compiled.validate_tokens(&call).is_ok_and(|valid| valid == call.len());
            matcher = Some(compiled);
        }

        let phase = match start == Start::Either || is_harmony {
            true => Phase::Opening { open: 0, call_ends_it },
            false => Phase::reasoning(call_ends_it),
        };
        let grammar = vocabulary.map(|vocabulary| -> Arc<dyn Grammar> {
            let phase = if waits_for_answer { phase } else { Phase::Answer };
            Arc::new(GrammarState::new(vocabulary, matcher, format, phase, budget, rules.skip_special_tokens))
        });
        let split = Split { format, phase, is_constrained: is_constrained && waits_for_answer };
        let reasoning = (reasons && is_chat).then_some(split);
        let offer = offer.map(|(offer, _)| Arc::new(offer));
        let shows_tags = grammar.is_some() || reasoning.is_some() || offer.is_some();
        // Stop strings could only break a forced call.
        if is_forced {
            rules.stop.clear();
        }
        Ok(Plan { grammar, reading: Reading { rules, reasoning, offer, shows_tags } })
    }

    /// The memory that a request's grammar takes while it is compiled, and from then on: a matcher for each choice
    /// that is `running`, and the one that they are cloned from.
    pub fn grammar_bytes(&self, guidance: &Guidance, tools: &[Value], running: usize) -> (usize, usize) {
        let answer = guidance.structure.as_ref().map(|structure| match &structure.format {
            Format::JsonSchema(json) | Format::StructuralTag(json) => json.to_string().len(),
            Format::Regex(text) | Format::Grammar(text) => text.len(),
            Format::Choice(choices) => choices.iter().map(String::len).sum(),
        });
        let calls = guidance.tools.as_ref().filter(|usage| self.constrains_calls(usage, tools));
        let calls =
            calls.map(|_| tools.iter().map(|tool| tool["function"]["parameters"].to_string().len()).sum());
        let source =
            answer.into_iter().chain(calls).reduce(|a, b| a + b).map(|bytes| bytes.min(LARGEST_SOURCE_BYTES));
        source.map_or((0, 0), |bytes| {
            (bytes * COMPILING_BYTES_PER_BYTE, (running + 1) * (MATCHER_BYTES + bytes))
        })
    }

    /// Whether so many grammars are still compiling past their time that another has to wait.
    pub fn is_overrun(&self) -> bool {
        matches!(self.vocabulary.get(), Some(Ok(vocabulary)) if vocabulary.deadline.is_overrun())
    }

    fn constrains_calls(&self, usage: &ToolUse, tools: &[Value]) -> bool {
        usage.choice != ToolChoice::Auto
            || self.parsers.strict_level != StrictLevel::Auto
            || tools.iter().any(|tool| tool["function"]["strict"] == true)
    }

    /// Checks `tool_choice` against the tools. Returns the parser's offer, and the tools that may be called.
    fn offer<'a>(&self, usage: &ToolUse, tools: &'a [Value]) -> Result<(Offer, Vec<&'a Value>), Invalid> {
        const UNKNOWN_FUNCTION: &str = "names a function that is not among the tools";
        let refused = |problem: &str| Err(Invalid::new("tool_choice", problem));
        // Of two tools with one name, a parser could not tell which is called.
        let mut names = HashSet::new();
        let mut callable: Vec<&Value> = tools.iter().filter(|tool| names.insert(name_of(tool))).collect();
        match &usage.choice {
            _ if tools.is_empty() => return refused("needs tools, unless it is \"none\""),
            choice if !choice.is_forced() && self.parsers.refuse_auto_choice => {
                return refused("cannot be \"auto\" on a server with --no-enable-auto-tool-choice");
            }
            ToolChoice::Named(name) => callable.retain(|tool| name_of(tool) == Some(name.as_str())),
            ToolChoice::Among { names, .. } => {
                callable.retain(|tool| name_of(tool).is_some_and(|name| names.contains(name)));
                if callable.len() < names.len() {
                    return refused(UNKNOWN_FUNCTION);
                }
            }
            ToolChoice::Auto | ToolChoice::Required => {}
        }
        if callable.is_empty() {
            return refused(UNKNOWN_FUNCTION);
        }
        let Some(format) = self.parsers.tools else {
            return refused(
                "must be \"none\" when there are tools: this server has no --tool-call-parser, and its chat template \
                 writes calls in no known format",
            );
        };
        let constrained = self.constrains_calls(usage, tools);
        Ok((Offer::new(format, callable.iter().copied(), usage, constrained), callable))
    }

    fn vocabulary(&self, param: &'static str) -> Result<Arc<Vocabulary>, Invalid> {
        let build = || {
            let vocabulary = Vocabulary::new(self.tokenizer.clone(), self.vocab_size, &self.eos);
            vocabulary.map(Arc::new).map_err(|error| format!("cannot be enforced: {error:#}"))
        };
        self.vocabulary.get_or_init(build).clone().map_err(|problem| Invalid::new(param, problem))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Message;
    use crate::testing::*;

    #[test]
    fn the_end_of_the_prompt_tells_whether_output_begins_as_reasoning() {
        let parsers = Parsers { reasoning: Some(ReasoningFormat::Qwen3), ..Parsers::default() };
        let planner = Planner::new(parsers, tokenizer(Tags::Spelled), VOCAB_SIZE, EOS.into());
        let tokens = |text: &str| planner.tokenizer.encode(text, false).unwrap();
        for (name, thinking, continued, expected) in [
            ("Qwen3.8-27B", true, None, true),
            ("Qwen3.8-27B", false, None, false),
            ("Qwen3-8B", true, None, true),
            ("Qwen3-8B", false, None, false),
            ("Qwen2.5-7B-Instruct", false, None, false),
            ("Qwen3-8B", true, Some("It is"), false),
            ("Qwen3-8B", true, Some("<think>\nHm"), true),
        ] {
            let question = [Message::new("user", "What is <think>?")];
            let chat = Conversation {
                messages: question
                    .into_iter()
                    .chain(continued.map(|text| Message::new("assistant", text)))
                    .collect(),
                variables: serde_json::from_value(json!({ "enable_thinking": thinking })).unwrap(),
                add_generation_prompt: continued.is_none(),
                continue_final_message: continued.is_some(),
                ..Conversation::default()
            };
            let template = release(name);
            let prompts = [tokens(&template.render(&chat).unwrap())];
            assert_eq!(
                planner.start_of_chat(&prompts, &chat, &template) == Start::Reasoning,
                expected,
                "{name} {continued:?}"
            );
        }
        let plain =
            ["a<think>\n", "<think>a", "a"].map(|prompt| planner.left_open(&[tokens(prompt)]) == Some(true));
        assert_eq!(plain, [true, false, false]);
    }
}
