//! The way in: from any dialect's request to one that the engine can take.

use std::sync::Arc;
use std::time::Instant;

use sconce_engine::{
    Charge, Event, Events, Failure, Invalid, Limits, Refused, Replicas, Request, RequestSpec,
};

use crate::plan::{Plan, Planner};
use crate::prompts::{Built, PromptBuilder};
use crate::tools::custom::as_callable;
use crate::{
    Attachment, BeamSearch, ChatTemplate, Conversation, Defaults, Fetched, Generation, ImageRules, Input,
    Message, Modality, Pace, Parsers, Pooler, Prepared, Processor, Recorder, TextRequest, Tokenizer,
    ToolFormat,
};

const MAX_BAD_WORDS: usize = 128;
const MAX_BAD_WORD_BYTES: usize = 1024;

/// The memory of one choice: its sequence in the engine, its pipeline, and its place in the reply.
const CHOICE_BYTES: usize = 2 << 10;

pub struct Frontend {
    engines: Replicas,
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    defaults: Defaults,
    planner: Planner,
    images: Option<ImageRules>,
    pooler: Option<Pooler>,
}

impl Frontend {
    pub fn new(
        engines: impl Into<Replicas>,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        mut defaults: Defaults,
        parsers: Parsers,
        images: Option<ImageRules>,
    ) -> Self {
        let engines: Replicas = engines.into();
        let vocab_size = engines.first().limits().vocab_size;
        // A tokenizer adds the special tokens that it lacks, and the model may have no row for them.
        let last_tokens = [template.eos_token(), parsers.tools.and_then(ToolFormat::last_token)];
        let eos = last_tokens.into_iter().filter_map(|token| tokenizer.id(token?));
        defaults.eos_token_ids.extend(eos.filter(|&id| (id as usize) < vocab_size));
        let (tokenizer, eos) = (Arc::new(tokenizer), defaults.eos_token_ids.clone());
        let planner = Planner::new(parsers, tokenizer.clone(), vocab_size, eos);
        Self { engines, tokenizer, template, defaults, planner, images, pooler: None }
    }

    /// With a pooler, the model serves embeddings or scores, and generates no text.
    pub fn with_pooler(self, pooler: Option<Pooler>) -> Self {
        Self { pooler, ..self }
    }

    pub fn pooler(&self) -> Option<&Pooler> {
        self.pooler.as_ref()
    }

    pub fn engines(&self) -> &Replicas {
        &self.engines
    }

    pub fn limits(&self) -> &Limits {
        self.engines.first().limits()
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

    /// Whether every prompt ends in the tag that opens reasoning.
    pub fn opens_reasoning(&self, prompts: &[Vec<u32>]) -> bool {
        self.planner.left_open(prompts) == Some(true)
    }

    /// The model's rules for images and videos, with a request's own `processor` if it has one.
    pub fn image_rules(&self, processor: Option<Processor>) -> Option<ImageRules> {
        self.images.map(|rules| ImageRules { processor: processor.unwrap_or(rules.processor), ..rules })
    }

    /// The files to fetch for a chat. Those that the model cannot be shown are replaced by notes.
    pub fn attachments(&self, chat: &mut Conversation) -> Result<Vec<Attachment>, Invalid> {
        chat.attachments(self.image_rules(chat.processor))
    }

    /// The images or videos of a chat that has been rendered elsewhere.
    pub fn rendered_attachments(
        &self,
        modality: Modality,
        urls: Vec<String>,
        processor: Option<Processor>,
    ) -> Result<Vec<Attachment>, Invalid> {
        modality.check_count(urls.len(), self.images)?;
        let video = self.image_rules(processor).and_then(|rules| rules.processor.videos).unwrap_or_default();
        Ok(urls
            .into_iter()
            .map(|url| Attachment { url: url.into(), modality, is_required: true, video })
            .collect())
    }

    /// Renders, tokenizes, decodes, compiles and validates. This can take a while, so keep it off the async threads.
    /// `files` are those of a chat's [`Self::attachments`].
    pub fn prepare(
        &self,
        request: TextRequest,
        files: &[Fetched],
        memory: &Charge,
    ) -> Result<Prepared, Refused> {
        if self.pooler.is_some() {
            let message = "This model generates no text. It is served for embeddings or scores: see /docs for those routes";
            return Err(Invalid::worded("model", message.into()).into());
        }
        self.prepare_any(request, files, memory)
    }

    /// [`Self::prepare`] for a model that pools, as well as for one that generates.
    pub(crate) fn prepare_any(
        &self,
        request: TextRequest,
        files: &[Fetched],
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
        let count = if let Input::Prompts(prompts) = &input { prompts.len() } else { 1 };
        self.limits().check_choices(count, spec.n)?;
        spec.stopping.max_tokens = self.defaults.output_limit(max_tokens, self.limits().max_model_len);
        memory.grow(count * spec.n * CHOICE_BYTES)?;

        let builder = PromptBuilder { frontend: self, add_special_tokens, truncation, max_tokens, memory };
        let (mut texts, mut media_urls) = (Vec::new(), Vec::new());
        let mut add = |spec: &mut RequestSpec, built: Built| {
            (spec.images, spec.stable_prefixes) = (built.images, built.stable_prefixes);
            spec.prompts.push(built.tokens);
            texts.push(built.text);
        };
        let (start, tools) = match input {
            Input::Prompts(prompts) => {
                for prompt in prompts {
                    add(&mut spec, builder.plain(prompt)?);
                }
                // A plain prompt has to open the tag itself.
                (self.planner.start(&spec.prompts, self.opens_reasoning(&spec.prompts)), None)
            }
            Input::Rendered(chat) => {
                add(&mut spec, builder.rendered(chat.tokens, chat.processor, files)?);
                (self.planner.start(&spec.prompts, chat.begins_reasoning), Some(chat.tools))
            }
            Input::Chat(chat) => {
                let (chat, built) = builder.chat(*chat, files)?;
                add(&mut spec, built);
                let media = chat.messages.iter().flat_map(Message::media);
                media_urls.extend(media.map(|(modality, url)| (modality, url.clone())));
                let start = self.planner.start_of_chat(&spec.prompts, &chat, &self.template);
                (start, Some(chat.tools.into_iter().flatten().chain(chat.unlisted_tools).collect()))
            }
        };
        let tools = tools.map(|tools| Vec::from_iter(tools.iter().map(as_callable)));
        let tools = tools.as_deref();
        let running =
            (spec.prompts.len() * spec.n).min(self.engines.first().max_num_seqs() * self.engines.count());
        let (compiling_bytes, matcher_bytes) =
            self.planner.grammar_bytes(&guidance, tools.unwrap_or_default(), running);
        if matcher_bytes > 0 && self.planner.is_overrun() {
            return Err(Refused::Busy("Other requests' grammars are still compiling. Try again later"));
        }
        memory.grow(matcher_bytes)?;
        let loan = memory.borrow(compiling_bytes)?;
        let Plan { grammar, reading } = self.planner.plan(&guidance, tools, start, output)?;
        drop(loan);
        spec.grammar = grammar;
        spec.stopping.eos_token_ids.clone_from(&self.defaults.eos_token_ids);
        spec.sampling.bad_words = self.spell_bad_words(&bad_words)?;
        Ok(Prepared {
            request: Request::new(spec, self.limits())?,
            media_urls,
            texts,
            start,
            reading,
            memory: memory.clone(),
        })
    }

    /// The text of one prompt: as it came, or else as its tokens spell it.
    pub fn prompt_text(&self, prepared: &Prepared, prompt: usize) -> Result<String, Invalid> {
        prepared.texts[prompt]
            .clone()
            .map_or_else(|| self.tokenizer.decode(&prepared.request.prompts[prompt]), Ok)
    }

    /// The tokens of each word, both at the start of a text and after a space.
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

    /// Starts generating, on the `wanted` replica or else the best, whose index `recorder` gets. Latencies count from
    /// `arrived`. A beam search has ended when this returns.
    pub async fn generate(
        &self,
        prepared: Prepared,
        beams: Option<BeamSearch>,
        pace: Pace,
        (wanted, recorder): (Option<usize>, impl FnOnce(usize) -> Arc<dyn Recorder>),
        arrived: Instant,
    ) -> Result<Generation, Failure> {
        let request = Arc::new(prepared.request);
        let engine = self.engines.route(&request, wanted);
        let events = match beams {
            Some(beams) => Events::recorded(beams.run(&engine, &request).await?),
            None => engine.submit(request.clone()),
        };
        Ok(Generation::new(
            events,
            request,
            self.tokenizer.clone(),
            prepared.reading,
            pace,
            recorder(engine.index()),
            arrived,
        ))
    }

    /// Runs tokens that were generated elsewhere through this request's pipeline. The events' choices must be the
    /// request's.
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
