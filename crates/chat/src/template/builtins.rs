//! Jinja's tests and filters that minijinja lacks, or in which it differs.

use minijinja::value::{Rest, Value, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, filters, tests};

use super::methods::{self, lines, pad, printable, strip};
use super::operators::{AS_ITEMS, AS_TEXT, PERCENT};
use super::python::{bind, flag_argument, invalid, is_space, string_argument, text, width_argument};

type Arguments = Rest<ValueOrKwargs>;

pub fn add(environment: &mut Environment) {
    add_tests(environment);
    add_text_filters(environment);
    add_other_filters(environment);
    environment.add_function(AS_TEXT, text);
    // minijinja does not know a string's length in a loop, and so never finds its last character.
    environment.add_function(AS_ITEMS, |value: Value| {
        value.as_str().map_or(value.clone(), |text| text.chars().collect())
    });
    environment.add_filter(PERCENT, |state: &mut State, format: Value, values: Value| {
        let values = if values.is_tuple() { values.try_iter()?.collect() } else { vec![values] };
        state.apply_filter("format", &[vec![format], values].concat())
    });
    environment.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
}

fn add_tests(environment: &mut Environment) {
    use ValueKind::{Iterable, Map, Plain, Seq, String, Undefined};
    environment.add_test("iterable", |value: &Value| {
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    });
    // A slice and a sum of lists are lazy here, but have a length.
    environment.add_test("sequence", |value: &Value| match value.kind() {
        Iterable => value.len().is_some(),
        kind => matches!(kind, Undefined | String | Seq | Map),
    });
    environment.add_test("callable", |value: &Value| {
        matches!(value.kind(), Undefined | Plain)
            || value.as_object().is_some_and(|object| object.type_name().ends_with("Macro"))
    });
    environment.add_test("lower", |value: &Value| text(value).map(|text| tests::is_lower(&text.into())));
    environment.add_test("upper", |value: &Value| text(value).map(|text| tests::is_upper(&text.into())));
}

/// These take any value as the text that Python prints for it.
fn add_text_filters(environment: &mut Environment) {
    environment.add_filter("string", text);
    for (name, filter) in [
        ("upper", Value::from_function(filters::upper)),
        ("lower", Value::from_function(filters::lower)),
        ("title", Value::from_function(filters::title)),
        ("capitalize", Value::from_function(filters::capitalize)),
        ("safe", Value::from_function(filters::safe)),
        ("format", Value::from_function(filters::format)),
    ] {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Arguments| {
            filter.call(state, &[vec![text(value)?.into()], printable(&arguments.into_values())?].concat())
        });
    }
    for name in ["e", "escape"] {
        environment.add_filter(name, |value: &Value| {
            let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&#34;"), ("'", "&#39;")];
            let entities = entities.iter().filter(|_| !value.is_safe());
            text(value).map(|text| {
                Value::from_safe_string(entities.fold(text, |text, (from, to)| text.replace(from, to)))
            })
        });
    }
    environment.add_filter("trim", |value: &Value, arguments: Arguments| {
        let [symbols] = bind(&arguments.into_values(), ["chars"])?;
        Ok::<_, Error>(strip(&text(value)?, "strip", string_argument(&symbols)?).to_owned())
    });
    environment.add_filter("replace", |state: &mut State, value: &Value, arguments: Arguments| {
        let [old, new, count] = bind(&arguments.into_values(), ["old", "new", "count"])?;
        let [old, new] = [old, new].map(|given| text(&given.unwrap_or(().into())));
        methods::call(
            state,
            &text(value)?.into(),
            "replace",
            &[old?.into(), new?.into(), count.unwrap_or((-1).into())],
        )
    });
    environment.add_filter("center", |value: &Value, arguments: Arguments| {
        let [width] = bind(&arguments.into_values(), ["width"])?;
        Ok::<_, Error>(pad(&text(value)?, "center", width_argument(&width, 80)?, " "))
    });
    environment.add_filter("wordcount", |value: &Value| {
        let is_apart = |symbol: char| !symbol.is_alphanumeric() && symbol != '_';
        text(value).map(|text| text.split(is_apart).filter(|word| !word.is_empty()).count())
    });
    environment.add_filter("indent", indent);
    environment.add_filter("truncate", truncate);
}

fn add_other_filters(environment: &mut Environment) {
    environment.add_filter("join", |state: &mut State, value: &Value, arguments: Arguments| {
        let [separator, attribute] = bind(&arguments.into_values(), ["d", "attribute"])?;
        let part = |item: Value| {
            let path = attribute.as_ref().map(text).transpose()?;
            let step =
                |item: Value, key: &str| item.get_item(&key.parse::<usize>().map_or(key.into(), Value::from));
            text(&path.iter().flat_map(|path| path.split('.')).try_fold(item, step)?).map(Value::from)
        };
        let parts: Value = value.try_iter()?.map(part).collect::<Result<_, _>>()?;
        methods::call(state, &text(&separator.unwrap_or_default())?.into(), "join", &[parts])
    });
    // What is no number gives the default.
    for (name, filter, zero) in [
        ("int", Value::from_function(filters::int), Value::from(0)),
        ("float", Value::from_function(filters::float), Value::from(0.0)),
    ] {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Arguments| {
            let [default, base] = bind(&arguments.into_values(), ["default", "base"])?;
            let value = value.as_str().map_or(value.clone(), |text| text.trim_matches(is_space).into());
            filter.call(
                state,
                &Vec::from_iter([value, default.unwrap_or(zero.clone())].into_iter().chain(base)),
            )
        });
    }
    // Whatever is false counts as an empty list.
    for (name, filter) in [
        ("map", Value::from_function(filters::map)),
        ("select", Value::from_function(filters::select)),
        ("reject", Value::from_function(filters::reject)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
    ] {
        environment.add_filter(
            name,
            move |state: &mut State, value: Value, arguments: Arguments| match value.is_true() {
                true => filter.call(state, &[vec![value], arguments.into_values()].concat()),
                false => Ok(Value::from(Vec::<Value>::new())),
            },
        );
    }
}

fn indent(state: &mut State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let [first, blank] = [&first, &blank].map(flag_argument);
    let margin = match width.as_ref().and_then(Value::as_str) {
        Some(margin) => margin.to_owned(),
        None => " ".repeat(width_argument(&width, 4)?),
    };
    let (text, mut out) = (text(value)? + "\n", String::new());
    for (index, line) in lines(&text, false).into_iter().enumerate() {
        state.consume_fuel(margin.len() as u64)?;
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        out.extend([if index > 0 { "\n" } else { "" }, if is_indented { &margin } else { "" }, line]);
    }
    Ok(out)
}

fn truncate(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [length, in_word, end, leeway] =
        bind(&arguments.into_values(), ["length", "killwords", "end", "leeway"])?;
    let (length, end) = (width_argument(&length, 255)?, string_argument(&end)?.unwrap_or("..."));
    let room = length
        .checked_sub(end.chars().count())
        .ok_or_else(|| invalid("the length is less than the end's"))?;
    if value.len().unwrap_or(0) <= length + width_argument(&leeway, 5)? {
        return Ok(value.clone());
    }
    let kept: String = text(value)?.chars().take(room).collect();
    let words = kept.rsplit_once(' ').filter(|_| !flag_argument(&in_word));
    Ok([words.map_or(&*kept, |(words, _)| words), end].concat().into())
}
