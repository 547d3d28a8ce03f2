//! Structural tags: free text with constrained spans, as `structures` and `triggers` or as a nested `format`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::json::JsonStyle;
use super::lark::{Lark, literal};
use super::values;
use crate::schema::{Fuel, Schema};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Node {
    ConstString {
        value: String,
    },
    JsonSchema {
        json_schema: Value,
        style: Option<String>,
    },
    QwenXmlParameter {
        json_schema: Value,
    },
    Regex {
        pattern: String,
    },
    Grammar {
        grammar: String,
    },
    AnyText {
        #[serde(default)]
        excludes: Vec<String>,
    },
    Sequence {
        elements: Vec<Node>,
    },
    Or {
        elements: Vec<Node>,
    },
    Optional {
        content: Box<Node>,
    },
    Star {
        content: Box<Node>,
    },
    Plus {
        content: Box<Node>,
    },
    Tag(Tag),
    TriggeredTags {
        triggers: Vec<String>,
        #[serde(flatten)]
        list: TagList,
        #[serde(default)]
        excludes: Vec<String>,
    },
    TagsWithSeparator {
        separator: String,
        #[serde(flatten)]
        list: TagList,
    },
}

#[derive(Deserialize)]
struct Tag {
    begin: String,
    content: Box<Node>,
    end: String,
}

#[derive(Default, Deserialize)]
struct TagList {
    tags: Vec<Tag>,
    #[serde(default)]
    at_least_one: bool,
    #[serde(default)]
    stop_after_first: bool,
}

#[derive(Deserialize)]
struct Structures {
    structures: Vec<Span>,
    triggers: Vec<String>,
}

#[derive(Deserialize)]
struct Span {
    begin: String,
    schema: Value,
    end: String,
}

/// What comes after a node. Free text has to know, since only that can end it.
#[derive(Clone, Copy)]
enum Then<'a> {
    Nothing,
    /// This text follows, and the node's rule includes it.
    Text(&'a str),
    Unknown,
}

impl Then<'_> {
    /// What the node's rule has to end with, if anything.
    fn literal(self) -> String {
        if let Self::Text(end) = self { literal(end) } else { String::new() }
    }
}

pub fn write(tag: &Value, style: &JsonStyle, lark: &mut Lark) -> Result<String> {
    let node = match tag.get("format") {
        Some(format) => Node::deserialize(format)?,
        None => {
            let Structures { structures, triggers } = Structures::deserialize(tag)?;
            let tag = |Span { begin, schema, end }| Tag {
                begin,
                content: Box::new(Node::JsonSchema { json_schema: schema, style: None }),
                end,
            };
            let list = TagList { tags: structures.into_iter().map(tag).collect(), ..TagList::default() };
            Node::TriggeredTags { triggers, list, excludes: Vec::new() }
        }
    };
    Writer { style, lark, fuel: Fuel::default() }.node(&node, Then::Nothing)
}

struct Writer<'a> {
    style: &'a JsonStyle,
    lark: &'a mut Lark,
    fuel: Fuel,
}

impl Writer<'_> {
    fn node(&mut self, node: &Node, then: Then) -> Result<String> {
        let end = then.literal();
        let body = match node {
            Node::AnyText { excludes } => return self.free_text(excludes, then),
            Node::Sequence { elements } => return self.sequence(elements, then),
            Node::TriggeredTags { triggers, list, excludes } => {
                return self.triggered(triggers, list, excludes, then);
            }
            Node::Or { elements } => {
                ensure!(!elements.is_empty(), "an or has no elements");
                let options =
                    elements.iter().map(|element| self.node(element, then)).collect::<Result<Vec<_>>>()?;
                return Ok(self.lark.rule(&options.join(" | ")));
            }
            Node::ConstString { value } => literal(value),
            Node::JsonSchema { json_schema, style } => match style.as_deref() {
                None | Some("json") => {
                    self.lark.json(self.style.apply(json_schema.clone(), false, &self.fuel)?)
                }
                Some("qwen_xml") => self.xml(json_schema)?,
                Some(style) => bail!("the style {style:?} is not supported"),
            },
            Node::QwenXmlParameter { json_schema } => self.xml(json_schema)?,
            Node::Regex { pattern } => super::whole_match(pattern, &self.fuel, self.lark)?,
            Node::Grammar { grammar } => super::grammar(grammar, self.lark)?,
            Node::Optional { content } => self.node(content, Then::Unknown)? + "?",
            Node::Star { content } => self.node(content, Then::Unknown)? + "*",
            Node::Plus { content } => self.node(content, Then::Unknown)? + "+",
            Node::Tag(tag) => self.tag(tag)?,
            Node::TagsWithSeparator { separator, list } => {
                let options = list.tags.iter().map(|tag| self.tag(tag)).collect::<Result<Vec<_>>>()?;
                ensure!(!options.is_empty(), "the list of tags is empty");
                let one = self.lark.rule(&options.join(" | "));
                let more = if list.stop_after_first {
                    String::new()
                } else {
                    format!("({} {one})*", literal(separator))
                };
                format!("({one} {more}){}", if list.at_least_one { "" } else { "?" })
            }
        };
        Ok(self.lark.rule(&format!("{body} {end}")))
    }

    fn xml(&mut self, root: &Value) -> Result<String> {
        values::xml(Schema { root, fuel: &self.fuel }, true, self.lark)
    }

    fn tag(&mut self, tag: &Tag) -> Result<String> {
        Ok(format!("{} {}", literal(&tag.begin), self.after_begin(tag)?))
    }

    fn after_begin(&mut self, tag: &Tag) -> Result<String> {
        self.node(&tag.content, if tag.end.is_empty() { Then::Unknown } else { Then::Text(&tag.end) })
    }

    fn sequence(&mut self, mut elements: &[Node], then: Then) -> Result<String> {
        let mut parts = Vec::new();
        loop {
            let (part, rest) = match elements {
                [] => (self.node(&Node::ConstString { value: String::new() }, then)?, None),
                [last] => (self.node(last, then)?, None),
                [first, Node::ConstString { value }, rest @ ..] if !value.is_empty() => {
                    (self.node(first, Then::Text(value))?, Some(rest))
                }
                [first, rest @ ..] => (self.node(first, Then::Unknown)?, Some(rest)),
            };
            parts.push(part);
            let Some(rest) = rest else { return Ok(self.lark.rule(&parts.join(" "))) };
            elements = rest;
        }
    }

    fn free_text(&mut self, excludes: &[String], then: Then) -> Result<String> {
        match then {
            Then::Nothing => Ok(self.lark.text_without(excludes)),
            Then::Text(end) => Ok(self.lark.text_through(end, excludes)),
            Then::Unknown => bail!("free text must come last, or before a const_string or the end of a tag"),
        }
    }

    fn triggered(
        &mut self,
        triggers: &[String],
        list: &TagList,
        excludes: &[String],
        then: Then,
    ) -> Result<String> {
        ensure!(!list.tags.is_empty(), "the list of tags is empty");
        self.fuel.spend((triggers.len() + excludes.len()) * list.tags.len())?;
        let (mut at_once, mut after_text) = (Vec::new(), Vec::new());
        for tag in &list.tags {
            let trigger =
                triggers.iter().filter(|trigger| !trigger.is_empty() && tag.begin.starts_with(*trigger));
            // The shortest is the one that ends the text.
            let trigger = trigger.min_by_key(|trigger| trigger.len());
            let trigger =
                trigger.with_context(|| format!("the tag {:?} begins with no trigger", tag.begin))?;
            let rest = format!("{} {}", literal(&tag.begin[trigger.len()..]), self.after_begin(tag)?);
            at_once.push(format!("{} {rest}", literal(trigger)));
            after_text.push(format!("{} {rest}", self.lark.text_through(trigger, excludes)));
        }
        let (at_once, after_text) =
            (self.lark.rule(&at_once.join(" | ")), self.lark.rule(&after_text.join(" | ")));
        let end = then.literal();
        let body = match (list.at_least_one, list.stop_after_first) {
            (true, true) => format!("{at_once} {end}"),
            (true, false) => format!("{at_once} {after_text}* {}", self.free_text(excludes, then)?),
            (false, true) => format!("{after_text} {end} | {}", self.free_text(excludes, then)?),
            (false, false) => format!("{after_text}* {}", self.free_text(excludes, then)?),
        };
        Ok(self.lark.rule(&body))
    }
}
