//! The format of Qwen3-Coder, and of Qwen3.5 and later:
//!
//! ```text
//! <tool_call>
//! <function=f>
//! <parameter=k>
//! v
//! </parameter>
//! </function>
//! </tool_call>
//! ```
//!
//! Nothing in a value is escaped, so a tag ends one only if what follows fits.

use std::collections::HashSet;

use super::cursor::{Cursor, Wait};
use super::machine::Machine;
use super::sink::Sink;
use super::typed::TypedValue;
use super::{Offer, hermes};

pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";

#[derive(Default)]
pub struct QwenXml(Option<Call>);

struct Call {
    name: String,
    keys: HashSet<String>,
    value: Option<TypedValue>,
    /// A line feed here is still the tag's.
    after_tag: bool,
}

impl Machine for QwenXml {
    fn step(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        let Some(call) = &mut self.0 else {
            let mut name = cursor.enclosed("<tool_call>~<function=", ">")?;
            if name.is_none() && !offer.constrained {
                name = cursor.enclosed(FUNCTION, ">")?;
            }
            match name {
                Some(name) => {
                    sink.begin(name);
                    sink.arguments("{");
                    self.0 =
                        Some(Call { name: name.into(), keys: HashSet::new(), value: None, after_tag: false });
                }
                None => sink.text(cursor.run(&['<'])?),
            }
            return Ok(());
        };
        if call.value.is_some() {
            call.read_value(cursor, offer, sink)?;
        } else if let Some(key) = cursor.enclosed(PARAMETER, ">")? {
            sink.arguments(if call.keys.is_empty() { "" } else { ", " });
            sink.key(key);
            call.keys.insert(key.into());
            (call.value, call.after_tag) = (Some(TypedValue::new(offer.kinds(&call.name, key))), true);
        } else if cursor.sees(&[FUNCTION_END, hermes::CLOSE, hermes::OPEN, FUNCTION])? {
            self.end(sink);
        } else {
            cursor.run(&['<'])?;
        }
        Ok(())
    }

    fn end(&mut self, sink: &mut Sink) {
        if self.0.take().is_some_and(|call| call.value.is_none()) {
            sink.arguments("}");
            sink.end();
        }
    }
}

impl Call {
    fn read_value(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        let ends = self.value_ends(*cursor, offer)?;
        let Some(value) = &mut self.value else { return Ok(()) };
        if ends {
            value.end(sink);
            self.value = None;
        } else if !(self.after_tag && cursor.eat("\n")?) {
            value.push(cursor.run(&['\n', '<'])?, sink);
        }
        self.after_tag = false;
        Ok(())
    }

    fn value_ends(&self, mut ahead: Cursor, offer: &Offer) -> Result<bool, Wait> {
        let on_a_new_line = ahead.eat("\n")?;
        if !on_a_new_line && self.value.as_ref().is_some_and(TypedValue::is_in_json_string) {
            return Ok(false);
        }
        if ahead.eat(PARAMETER_END)? {
            return ahead.sees(&["~<parameter=", "~</function>", "~</tool_call>", "~$"]);
        }
        // The closing tag is missing.
        if on_a_new_line && let Some(key) = ahead.enclosed(PARAMETER, ">")? {
            return Ok(offer.declares(&self.name, key) && !self.keys.contains(key));
        }
        ahead.sees(&["</function>~$", "</function>~</tool_call>~$"])
    }
}
