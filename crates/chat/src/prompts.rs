//! Makes a prompt's tokens and images from a text or a chat.

use std::borrow::Cow;

use sconce_engine::{Charge, Invalid, Loan, MediaItem, OverBudget, Refused};

use crate::attachments::Attached;
use crate::images::{self, DECODING_BYTES_PER_PIXEL, Placed};
use crate::truncation::drop_oldest;
use crate::{Conversation, Fetched, File, Frontend, ImageRules, Message, Processor, Prompt, Truncation};

/// The memory that tokenizing takes, for each byte of text and for each token.
const TOKENIZING_BYTES_PER_BYTE: usize = 64;
const TOKENIZING_BYTES_PER_TOKEN: usize = 336;
/// A text that is checked against a limit of tokens is tokenized up to about this many times the limit.
const TOKENS_READ_PER_TOKEN: usize = 8;
/// The memory of a prompt's token: it is in the request, and in the engine with its share of a page's hash.
const PROMPT_TOKEN_BYTES: usize = 12;

pub(crate) struct Built {
    pub tokens: Vec<u32>,
    /// The prompt's text, if it came as text and was not truncated.
    pub text: Option<String>,
    pub images: Vec<MediaItem>,
    pub stable_prefixes: [Option<usize>; 2],
}

pub(crate) struct PromptBuilder<'a> {
    pub frontend: &'a Frontend,
    pub add_special_tokens: bool,
    pub truncation: Option<Truncation>,
    /// The request's own `max_tokens`, before any default.
    pub max_tokens: Option<usize>,
    pub memory: &'a Charge,
}

impl PromptBuilder<'_> {
    pub fn plain(&self, prompt: Prompt) -> Result<Built, Refused> {
        self.build(prompt, None, None, &[])
    }

    pub fn rendered(
        &self,
        mut tokens: Vec<u32>,
        processor: Option<Processor>,
        files: &[Fetched],
    ) -> Result<Built, Refused> {
        // Collapse each run of image tokens to the one that a template writes, so that it is expanded to the right
        // length.
        if let Some(rules) = self.frontend.image_rules(None).filter(|_| !files.is_empty()) {
            tokens
                .dedup_by(|a, b| a == b && [Some(rules.image_token), rules.video_token].contains(&Some(*a)));
        }
        self.build(Prompt::Tokens(tokens), None, processor, &Vec::from_iter(files.iter().flatten()))
    }

    /// Also returns the chat as the model gets it, after truncation and with notes for unusable files.
    pub fn chat(&self, chat: Conversation, files: &[Fetched]) -> Result<(Conversation, Built), Refused> {
        self.frontend.retrying_without_broken_images(Attached::new(chat, files), self.memory, |whole| {
            let shortened =
                matches!(self.truncation, Some(Truncation::Messages)).then(|| self.shortened(whole));
            let Attached { chat, media } = shortened.as_ref().unwrap_or(whole);
            let text = self.frontend.template().render(chat)?;
            Ok((chat.clone(), self.build(Prompt::Text(text), Some(chat), chat.processor, media)?))
        })
    }

    /// Drops the oldest messages to leave room for the output: `max_tokens` up to half of the context, or an eighth
    /// of the context by default.
    fn shortened<'a>(&self, whole: &Attached<'a>) -> Attached<'a> {
        let max_len = self.frontend.limits().max_model_len;
        let room = max_len - self.max_tokens.unwrap_or(max_len / 8).min(max_len / 2);
        drop_oldest(whole.clone(), max_len / 2, |chat| {
            match self.frontend.tokens_of(chat, self.add_special_tokens, room, self.memory) {
                Ok(tokens) => tokens.len() <= room,
                // Any other error comes again when the prompt is built.
                Err(error) => !matches!(error, Refused::Invalid(Invalid { overflow: Some(_), .. })),
            }
        })
    }

    fn build(
        &self,
        prompt: Prompt,
        chat: Option<&Conversation>,
        processor: Option<Processor>,
        files: &[&File],
    ) -> Result<Built, Refused> {
        let (Self { frontend, memory, max_tokens, .. }, limits) = (self, self.frontend.limits());
        let max_len = limits.max_model_len;
        let (mut tokens, mut text) = match prompt {
            Prompt::Tokens(tokens) => (tokens, None),
            Prompt::Text(text) => {
                let cuts_tokens = matches!(self.truncation, Some(Truncation::Tokens { .. }));
                let most = if cuts_tokens { usize::MAX } else { max_len };
                let marked = frontend.marked(&text, processor, files)?;
                let tokens = frontend.encode(&marked, self.add_special_tokens, most, memory)?;
                (tokens, Some(text))
            }
        };
        let written = tokens.len();
        let placed = frontend.place_images(processor, files, &mut tokens)?;
        let mut kept = 0..tokens.len();
        if let Some(truncation) = self.truncation {
            kept = truncation.kept(tokens.len(), max_len.saturating_sub(max_tokens.unwrap_or(1)).max(1));
            text = text.filter(|_| kept.len() == tokens.len());
            tokens = tokens[kept.clone()].to_vec();
        }
        // Checked now, so that a request's further prompts are not tokenized in vain.
        limits.check_length(&tokens, max_tokens.unwrap_or(1))?;
        let mut stable_prefixes = [None; 2];
        if let (Some(chat), Some(text), true) = (chat, &text, frontend.engines().first().takes_snapshots()) {
            let lengths = frontend.stable_prefixes(chat.clone(), text, written);
            stable_prefixes = lengths.map(|count| Some(images::expanded(&placed, count?)));
        }
        let (stored_pixels, seen_pixels): (Vec<_>, Vec<_>) = placed.iter().map(Placed::pixels).unzip();
        let text_bytes = text.as_ref().map_or(0, String::len);
        let rgb_bytes = 3 * seen_pixels.iter().sum::<usize>();
        memory.grow(tokens.len() * PROMPT_TOKEN_BYTES + text_bytes + rgb_bytes)?;
        // Images are decoded one at a time.
        let largest = stored_pixels.into_iter().chain(seen_pixels).max();
        let _loan = largest.map(|pixels| memory.borrow(pixels * DECODING_BYTES_PER_PIXEL)).transpose()?;
        Ok(Built { images: images::decode(placed, kept)?, tokens, text, stable_prefixes })
    }
}

impl Frontend {
    /// A chat's tokens. A chat that is sure to have over `most` is refused as too long.
    pub fn tokenize(
        &self,
        chat: Conversation,
        add_special_tokens: bool,
        files: &[Fetched],
        most: usize,
        memory: &Charge,
    ) -> Result<Vec<u32>, Refused> {
        let tokenize = |chat: &Attached| self.tokens_of(chat, add_special_tokens, most, memory);
        self.retrying_without_broken_images(Attached::new(chat, files), memory, tokenize)
    }

    fn tokens_of(
        &self,
        Attached { chat, media }: &Attached,
        add_special_tokens: bool,
        most: usize,
        memory: &Charge,
    ) -> Result<Vec<u32>, Refused> {
        let text = self.template().render(chat)?;
        let marked = self.marked(&text, chat.processor, media)?;
        let mut tokens = self.encode(&marked, add_special_tokens, most, memory)?;
        self.place_images(chat.processor, media, &mut tokens)?;
        Ok(tokens)
    }

    /// If `attempt` fails, it is made once more without the images in the history that cannot be decoded.
    fn retrying_without_broken_images<T>(
        &self,
        mut attached: Attached,
        memory: &Charge,
        attempt: impl Fn(&Attached) -> Result<T, Refused>,
    ) -> Result<T, Refused> {
        let result = attempt(&attached);
        if let (Err(Refused::Invalid(_)), Some(rules)) = (&result, self.image_rules(attached.chat.processor))
            && attached.drop_broken_images(|file| rules.problem(file, self.limits(), memory))?
        {
            return attempt(&attached);
        }
        result
    }

    /// A text's tokens. A text that is sure to have over `most` is refused as too long.
    pub fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        most: usize,
        memory: &Charge,
    ) -> Result<Vec<u32>, Refused> {
        let _loan = self.tokenizing_loan(text, most, memory)?;
        if most < text.len() {
            self.tokenizer().check_length(text, most)?;
        }
        Ok(self.tokenizer().encode(text, add_special_tokens)?)
    }

    pub(crate) fn tokenizing_loan<'a>(
        &self,
        text: &str,
        most: usize,
        memory: &'a Charge,
    ) -> Result<Loan<'a>, OverBudget> {
        let tokens = text.len().min(most.saturating_mul(TOKENS_READ_PER_TOKEN));
        memory.borrow(text.len() * TOKENIZING_BYTES_PER_BYTE + tokens * TOKENIZING_BYTES_PER_TOKEN)
    }

    /// `None` if there are no files to show, or if the model takes none.
    fn rules_for(&self, processor: Option<Processor>, files: &[&File]) -> Option<ImageRules> {
        self.image_rules(processor).filter(|_| !files.is_empty())
    }

    /// A rendered chat, with the tokens that go around its images and videos.
    fn marked<'a>(
        &self,
        text: &'a str,
        processor: Option<Processor>,
        files: &[&File],
    ) -> Result<Cow<'a, str>, Invalid> {
        self.rules_for(processor, files)
            .map_or(Ok(text.into()), |rules| rules.mark(text, files, self.tokenizer()))
    }

    fn place_images<'a>(
        &self,
        processor: Option<Processor>,
        files: &[&'a File],
        tokens: &mut Vec<u32>,
    ) -> Result<Vec<Placed<'a>>, Invalid> {
        self.rules_for(processor, files)
            .map_or(Ok(Vec::new()), |rules| rules.place(files, tokens, self.limits()))
    }

    /// How many of the `count` tokens of a chat's `text` stay the same once the assistant has answered, and once the
    /// user has spoken again. Templates rewrite reasoning at both points, so the way to know is to render those
    /// turns.
    fn stable_prefixes(
        &self,
        mut conversation: Conversation,
        text: &str,
        count: usize,
    ) -> [Option<usize>; 2] {
        conversation.continue_final_message = false;
        // The answer has reasoning, since an empty reasoning would match the prompt of a chat that has thinking off.
        [("assistant", Some(".".into())), ("user", None)].map(|(role, reasoning)| {
            conversation.messages.push(Message {
                role: role.into(),
                parts: vec![".".into()],
                reasoning,
                ..Message::default()
            });
            let next = self.template().render(&conversation).ok()?;
            let alike = text.bytes().zip(next.bytes()).take_while(|(now, then)| now == then).count();
            let rewritten = self.tokenizer().encode(&text[text.floor_char_boundary(alike)..], false).ok()?;
            // The token before the change may merge with what comes after it.
            count.checked_sub(rewritten.len() + 1)
        })
    }
}
