//! A compiled template in an environment that behaves like the one of transformers.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value};
use minijinja::{AutoEscape, Environment, Error, escape_formatter};
use serde_json::Map;

use super::json::tojson;
use super::{builtins, methods, operators, python};

const NAME: &str = "chat template";
/// A few seconds of rendering, and thousands of times what a long conversation takes.
const FUEL: u64 = 100_000_000;

pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax.clone());
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(methods::call);
        environment.set_formatter(|out, state, value| match value.as_str() {
            Some(_) => escape_formatter(out, state, value),
            None => escape_formatter(out, state, &python::text(value)?.into()),
        });
        builtins::add(&mut environment);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(python::invalid(message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
                .map_err(|error| python::invalid(error.to_string()))
        });
        // Jinja reads every kind of line end as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment
            .add_template_owned(NAME, operators::rewritten(&without_generation_tags(&source), syntax))?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Map<String, serde_json::Value>) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(Serde(variables))
    }
}

/// transformers adds a `generation` block, which only marks spans for training. A `with` block renders alike.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
