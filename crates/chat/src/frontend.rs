//! The way in: from any dialect's request to one that the engine can take.

use std::sync::Arc;
use std::time::Instant;

use sconce_engine::{Charge, Engine, Event, Events, Failure, Invalid, Limits, Refused, Request};

use crate::images::{self, Placed};
use crate::plan::{Plan, Planner};
use crate::{
    BeamSearch, ChatTemplate, Conversation, Defaults, Generation, ImageRules, Input, Message, Pace, Parsers,
    PixelBounds, Prepared, Prompt, Recorder, TextRequest, Tokenizer,
};

const MAX_BAD_WORDS: usize = 128;
const MAX_BAD_WORD_BYTES: usize = 1024;

/// Tokenizing takes this much memory for each byte of text, and for each token.
const TOKENIZING_BYTES: (usize, usize) = (64, 336);
/// A text that is checked against a limit is tokenized only so many times that far.
const TOKENS_READ_PER_TOKEN: usize = 8;
/// A prompt's token is in the request, and in the engine with the hash of its page.
const PROMPT_TOKEN_BYTES: usize = 12;
/// While it is decoded and turned upright, a picture is there twice in RGB.
const DECODING_BYTES_PER_PIXEL: usize = 6;
/// A sequence in the engine, its pipeline, and its place in the reply.
const CHOICE_BYTES: usize = 2 << 10;

pub struct Frontend {
    engine: Engine,
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    defaults: Defaults,
    planner: Planner,
    images: Option<ImageRules>,
}

impl Frontend {
    pub fn new(
        engine: Engine,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        mut defaults: Defaults,
        parsers: Parsers,
        images: Option<ImageRules>,
    ) -> Self {
        // A tokenizer adds the special tokens that it lacks, and the model may have no row for them.
        let eos = template.eos_token().and_then(|token| tokenizer.id(token));
        defaults.eos_token_ids.extend(eos.filter(|&id| (id as usize) < engine.limits().vocab_size));
        let (tokenizer, eos) = (Arc::new(tokenizer), defaults.eos_token_ids.clone());
        let planner = Planner::new(parsers, tokenizer.clone(), engine.limits().vocab_size, eos);
        Self { engine, tokenizer, template, defaults, planner, images }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn limits(&self) -> &Limits {
        self.engine.limits()
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    pub fn defaults(&self) -> &Defaults {
        &self.defaults
    }

    pub fn parsers(&self) -> &Parsers {
        &self.planner.parsers
    }

    /// Whether each of these ends in the tag that opens reasoning.
    pub fn opens_reasoning(&self, prompts: &[Vec<u32>]) -> bool {
        self.planner.begins_reasoning(prompts, None)
    }

    pub fn image_rules(&self) -> Option<ImageRules> {
        self.images
    }

    /// The URLs of the chat's images, unless it has more than a prompt may.
    pub fn image_urls(&self, chat: &Conversation) -> Result<Vec<Arc<str>>, Invalid> {
        self.check_image_count(chat.messages.iter().flat_map(Message::images).cloned().collect())
    }

    pub fn check_image_count(&self, urls: Vec<Arc<str>>) -> Result<Vec<Arc<str>>, Invalid> {
        let problem = match self.images {
            None if !urls.is_empty() => {
                "have an image, but this model takes none, or is served without them".into()
            }
            Some(ImageRules { per_prompt, .. }) if urls.len() > per_prompt => {
                format!("have {} images, but --limit-mm-per-prompt allows at most {per_prompt}", urls.len())
            }
            _ => return Ok(urls),
        };
        Err(Invalid::new("messages", problem))
    }

    /// A chat's tokens. One that is sure to have over `most` is refused as too long.
    pub fn tokenize(
        &self,
        chat: &Conversation,
        add_special_tokens: bool,
        files: &[Vec<u8>],
        most: usize,
        memory: &Charge,
    ) -> Result<Vec<u32>, Refused> {
        let mut tokens = self.encode(&self.template.render(chat)?, add_special_tokens, most, memory)?;
        self.place_images(chat.pixel_bounds, files, &mut tokens)?;
        Ok(tokens)
    }

    /// The same for a text.
    pub fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        most: usize,
        memory: &Charge,
    ) -> Result<Vec<u32>, Refused> {
        let tokens = text.len().min(most.saturating_mul(TOKENS_READ_PER_TOKEN));
        let _loan = memory.borrow(text.len() * TOKENIZING_BYTES.0 + tokens * TOKENIZING_BYTES.1)?;
        if most < text.len() {
            self.tokenizer.check_length(text, most)?;
        }
        Ok(self.tokenizer.encode(text, add_special_tokens)?)
    }

    fn place_images<'a>(
        &self,
        bounds: Option<PixelBounds>,
        files: &'a [Vec<u8>],
        tokens: &mut Vec<u32>,
    ) -> Result<Vec<Placed<'a>>, Invalid> {
        let Some(rules) = self.images.filter(|_| !files.is_empty()) else { return Ok(Vec::new()) };
        let bounds = bounds.unwrap_or(rules.bounds);
        ImageRules { bounds, ..rules }.place(files, tokens, self.limits())
    }

    /// Renders, tokenizes, decodes, compiles and validates. This can take a while, so keep it off the async threads.
    /// `files` are those of a chat's [`Self::image_urls`].
    pub fn prepare(
        &self,
        request: TextRequest,
        files: &[Vec<u8>],
        memory: &Charge,
    ) -> Result<Prepared, Refused> {
        let TextRequest {
            input,
            add_special_tokens,
            truncation,
            max_tokens,
            bad_words,
            guidance,
            output,
            mut spec,
        } = request;
        let max_len = self.limits().max_model_len;
        let mut rendered = None;
        let (prompts, conversation) = match input {
            Input::Chat(conversation) => {
                (vec![Prompt::Text(self.template.render(&conversation)?)], Some(conversation))
            }
            Input::Prompts(prompts) => (prompts, None),
            Input::Rendered(chat) => {
                let mut tokens = std::mem::take(&mut rendered.insert(chat).tokens);
                // As the template wrote them, so that each image is sure to get as many as it takes.
                let image_token = self.images.filter(|_| !files.is_empty()).map(|rules| rules.token);
                tokens.dedup_by(|a, b| a == b && Some(*a) == image_token);
                (vec![Prompt::Tokens(tokens)], None)
            }
        };
        let bounds = conversation
            .as_ref()
            .and_then(|chat| chat.pixel_bounds)
            .or(rendered.as_ref().and_then(|chat| chat.pixel_bounds));
        self.limits().check_choices(prompts.len(), spec.n)?;
        spec.stopping.max_tokens = self.defaults.output_limit(max_tokens, max_len);

        memory.grow(prompts.len() * spec.n * CHOICE_BYTES)?;

        let mut texts = Vec::new();
        for prompt in prompts {
            let (mut tokens, mut text) = match prompt {
                Prompt::Tokens(tokens) => (tokens, None),
                Prompt::Text(text) => {
                    let most = if truncation.is_none() { max_len } else { usize::MAX };
                    (self.encode(&text, add_special_tokens, most, memory)?, Some(text))
                }
            };
            let (written, placed) = (tokens.len(), self.place_images(bounds, files, &mut tokens)?);
            let mut kept = 0..tokens.len();
            if let Some(truncation) = truncation {
                kept = truncation.kept(tokens.len(), max_len.saturating_sub(max_tokens.unwrap_or(1)).max(1));
                text = text.filter(|_| kept.len() == tokens.len());
                tokens = tokens[kept.clone()].to_vec();
            }
            // Before the next prompt is tokenized in vain.
            self.limits().check_length(&tokens, spec.stopping.max_tokens)?;
            if let (Some(chat), Some(text), true) = (&conversation, &text, self.engine.takes_snapshots()) {
                let lasting = self.lasting_tokens(Conversation::clone(chat), text, written);
                spec.lasting_tokens = lasting.map(|count| Some(images::expanded(&placed, count?)));
            }
            let (pictures, seen): (Vec<_>, Vec<_>) = placed.iter().map(Placed::pixels).unzip();
            let text_bytes = text.as_ref().map_or(0, String::len);
            memory.grow(tokens.len() * PROMPT_TOKEN_BYTES + text_bytes + 3 * seen.iter().sum::<usize>())?;
            let largest = pictures.into_iter().chain(seen).max();
            let _loan = largest.map(|pixels| memory.borrow(pixels * DECODING_BYTES_PER_PIXEL)).transpose()?;
            spec.images.extend(images::decode(placed, kept)?);
            spec.prompts.push(tokens);
            texts.push(text);
        }

        let chat = conversation.as_deref();
        let (reasons, tools) = match &rendered {
            Some(chat) => {
                (chat.begins_reasoning && self.parsers().reasoning.is_some(), Some(&chat.tools[..]))
            }
            None => (
                self.planner.begins_reasoning(&spec.prompts, chat.map(|chat| (chat, &self.template))),
                chat.map(|chat| chat.tools.as_deref().unwrap_or_default()),
            ),
        };
        let running = (spec.prompts.len() * spec.n).min(self.engine.max_num_seqs());
        let (compiling, kept) = self.planner.grammar_bytes(&guidance, tools.unwrap_or_default(), running);
        if kept > 0 && self.planner.is_overrun() {
            return Err(Refused::Busy("Other requests' grammars are still compiling. Try again later"));
        }
        memory.grow(kept)?;
        let loan = memory.borrow(compiling)?;
        let Plan { grammar, reading } = self.planner.plan(&guidance, tools, reasons, output)?;
        drop(loan);
        spec.grammar = grammar;
        spec.stopping.eos_token_ids.clone_from(&self.defaults.eos_token_ids);
        spec.sampling.bad_words = self.spell_bad_words(&bad_words)?;
        Ok(Prepared { request: Request::new(spec, self.limits())?, texts, reading, memory: memory.clone() })
    }

    /// Of the `count` tokens of a chat's `text`, how many are left once the assistant has answered, and once the user
    /// has spoken again. Templates rewrite reasoning at both points, so the way to know is to render those turns.
    fn lasting_tokens(&self, mut conversation: Conversation, text: &str, count: usize) -> [Option<usize>; 2] {
        conversation.continue_final_message = false;
        // With reasoning, or an empty one would match the prompt of a chat that has thinking off.
        [("assistant", Some(".".into())), ("user", None)].map(|(role, reasoning)| {
            conversation.messages.push(Message {
                role: role.into(),
                parts: vec![".".into()],
                reasoning,
                ..Message::default()
            });
            let next = self.template.render(&conversation).ok()?;
            let alike = text.bytes().zip(next.bytes()).take_while(|(now, then)| now == then).count();
            let rewritten = self.tokenizer.encode(&text[text.floor_char_boundary(alike)..], false).ok()?;
            // The token before the change may merge with what comes after it.
            count.checked_sub(rewritten.len() + 1)
        })
    }

    /// The text of one prompt: as it came, or else as its tokens spell it.
    pub fn prompt_text(&self, prepared: &Prepared, prompt: usize) -> Result<String, Invalid> {
        prepared.texts[prompt]
            .clone()
            .map_or_else(|| self.tokenizer.decode(&prepared.request.prompts[prompt]), Ok)
    }

    /// Each word as it is spelled at the start of a text, and after a space.
    fn spell_bad_words(&self, words: &[String]) -> Result<Vec<Vec<u32>>, Invalid> {
        if words.len() > MAX_BAD_WORDS
            || words.iter().any(|word| word.is_empty() || word.len() > MAX_BAD_WORD_BYTES)
        {
            let problem =
                format!("may have {MAX_BAD_WORDS} words at most, each of 1 to {MAX_BAD_WORD_BYTES} bytes");
            return Err(Invalid::new("bad_words", problem));
        }
        let mut spellings = Vec::new();
        for word in words {
            let bare = Some(word.trim_start()).filter(|bare| !bare.is_empty()).unwrap_or(word);
            let (alone, spaced) =
                (self.tokenizer.encode(bare, false)?, self.tokenizer.encode(&format!(" {bare}"), false)?);
            // Where the space is a token of its own, the first spelling covers both.
            spellings.extend((!spaced.ends_with(&alone)).then_some(spaced));
            spellings.push(alone);
        }
        Ok(spellings)
    }

    /// Starts generating. Latencies count from `arrived`. A beam search has ended when this returns.
    pub async fn generate(
        &self,
        prepared: Prepared,
        beams: Option<BeamSearch>,
        pace: Pace,
        recorder: Arc<dyn Recorder>,
        arrived: Instant,
    ) -> Result<Generation, Failure> {
        let request = Arc::new(prepared.request);
        let events = match beams {
            Some(beams) => Events::recorded(beams.run(&self.engine, &request).await?),
            None => self.engine.submit(request.clone()),
        };
        Ok(Generation::new(
            events,
            request,
            self.tokenizer.clone(),
            prepared.reading,
            pace,
            recorder,
            arrived,
        ))
    }

    /// Reads tokens that were generated elsewhere, as if they were these. Their choices must be the request's.
    pub fn replay(&self, prepared: Prepared, events: Vec<Event>, pace: Pace) -> Generation {
        let (events, request) = (Events::recorded(events), Arc::new(prepared.request));
        Generation::new(
            events,
            request,
            self.tokenizer.clone(),
            prepared.reading,
            pace,
            Arc::new(()),
            Instant::now(),
        )
    }
}
