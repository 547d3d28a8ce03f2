use super::*;
use crate::ToolCall;
use crate::testing::{RELEASES, release, template};

fn object(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).unwrap()
}

fn chat(role: &str, parts: &[&str]) -> Conversation {
    let parts = parts.iter().map(|&part| part.into()).collect();
    Conversation {
        messages: vec![Message { role: role.into(), parts, ..Message::default() }],
        ..Conversation::default()
    }
}

/// The expected texts are those of transformers 5.19.
#[test]
fn values_print_as_in_python() {
    let value = json!({ "b": [1, 2.0, 1e-7, 1e22, null, true], "a": { "é": "<\"🦙\">\n" }, "e": [{}, []] });
    let conversation = Conversation { variables: object(json!({ "v": value })), ..chat("user", &[]) };
    for (source, expected) in [
        (
            "{{ v | tojson }}",
            r#"{"b": [1, 2.0, 1e-07, 1e+22, null, true], "a": {"é": "<\"🦙\">\n"}, "e": [{}, []]}"#,
        ),
        ("{{ v.e | tojson(indent=2) }}", "[\n  {},\n  []\n]"),
        (
            "{{ v | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
            r#"{"a":{"\u00e9":"<\"\ud83e\udd99\">\n"},"b":[1,2.0,1e-07,1e+22,null,true],"e":[{},[]]}"#,
        ),
        (
            "{% for x in v.b %}{{ x }} {{ x | string }};{% endfor %}",
            "1 1;2.0 2.0;1e-07 1e-07;1e+22 1e+22;None None;True True;",
        ),
        ("{{ v.b[:2] }} {{ v.e }} {{ {'k': 'x'} }}", "[1, 2.0] [{}, []] {'k': 'x'}"),
        ("  {% if v %}\n a\n  {% endif %}\nb\n", " a\nb"),
        (
            "{{ ' a,b '.strip().split(',')[-1].upper() }}\
             {% for k, _ in v.items() %}{% if k == 'e' %}{% break %}{% endif %}{{ k }}{% endfor %}",
            "Bba",
        ),
        ("{% generation %}g{%- endgeneration %}{{ tools is none }} {{ absent }}", "gTrue "),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ] {
        assert_eq!(template(source).render(&conversation).unwrap(), expected, "{source}");
    }
}

/// The expected texts are those of jinja2 3.1.6.
#[test]
fn tests_filters_methods_and_operators_are_jinja_s() {
    let values = json!({ "null": null, "text": "a,b c\u{1f}", "tiny": 1e-7, "list": [1e22, "it's\u{a0}"], "table": { "items": 1 } });
    let conversation = Conversation { variables: object(values), ..chat("user", &[]) };
    let kinds = |test: &str| {
        format!(
            "{{% for x in [null, text, tiny, list, list[1:], table, absent] %}}{{{{ (x is {test}) | int }}}}{{% endfor %}}"
        )
    };
    for (source, expected) in [
        (&*kinds("iterable"), "0101111"),
        (&kinds("sequence"), "0101111"),
        (&kinds("callable"), "0000001"),
        ("{% if tools is iterable and tools | length > 0 %}Tools{% endif %}", ""),
        (
            "{{ list }} {{ list | join('|') }} {{ (tiny,) | upper }}",
            "[1e+22, \"it's\\xa0\"] 1e+22|it's\u{a0} (1E-07,)",
        ),
        ("{{ -2 * 2 ~ tiny ~ [tiny ~ null] if text is not none else 1 ~ 2 }}", "-41e-07['1e-07None']"),
        ("{{ '%s=%03d' % ('n', 7) ~ '%s' % 8 }} {{ 7 % 4 }}", "n=0078 3"),
        (
            "{{ text | trim }}|{{ text.split() }}|{{ text.rsplit(',', maxsplit=1)[0] }}",
            "a,b c|['a,b', 'c']|a",
        ),
        ("{{ text.partition(',')[2].removesuffix('\\u001f').title() }} {{ text.find('c', 2) }}", "B C 4"),
        (
            "{{ 'x' | int }} {{ ' 7 ' | int }} {{ 'x' | float(2) }} {{ null | map('upper') | list }}",
            "0 7 2 []",
        ),
        (
            "{{ 'a\\r\\n\\nb' | indent('>', true) }} {{ 'one two three' | truncate(9, leeway=0) }}",
            ">a\n\n>b one...",
        ),
        (
            "{% for x in 'ab' if x %}{{ x }}{% endfor %}{% for x in 'ab' %}{{ loop.last }}{% endfor %}",
            "abFalseTrue",
        ),
        ("{{ table.items() | list }} {{ {none: 1} | tojson(false, 0) }}", "[('items', 1)] {\n\"null\": 1\n}"),
    ] {
        assert_eq!(template(source).render(&conversation).expect(source), expected, "{source}");
    }
}

#[test]
fn content_comes_in_the_form_that_the_template_can_use() {
    let parts = "{% for part in messages[0].content %}[{{ part.text + '' }}]{% endfor %}";
    let either = format!(
        "{{% if messages[0].content is string %}}{{{{ messages[0].content }}}}{{% else %}}{parts}{{% endif %}}"
    );
    for (source, expected) in [
        ("{{ messages[0].content | trim }}", ["a", "a\nb"]),
        ("{{ '' + messages[0].content }}", ["a", "a\nb"]),
        (parts, ["[a]", "[a][b]"]),
        (&either, ["a", "[a][b]"]),
    ] {
        assert_eq!(
            [&["a"][..], &["a", "b"]].map(|parts| template(source).render(&chat("user", parts)).unwrap()),
            expected
        );
    }
}

#[test]
fn a_message_has_only_the_fields_that_it_was_given() {
    let mut conversation = chat("developer", &[]);
    let call =
        ToolCall { id: Some("1".into()), name: "f".into(), arguments: object(json!({ "z": 1, "a": 2 })) };
    conversation.messages.push(Message {
        role: "assistant".into(),
        reasoning: Some("r".into()),
        tool_calls: vec![call],
        ..Message::default()
    });
    let expected = r#"[{"role": "system", "content": ""}, {"role": "assistant", "content": "", "reasoning": "r", "reasoning_content": "r", "thinking": "r", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": {"z": 1, "a": 2}}}]}]"#;
    assert_eq!(template("{{ messages | tojson }}").render(&conversation).unwrap(), expected);
    assert_eq!(template("{{ messages[0].role == 'developer' }}").render(&conversation).unwrap(), "True");
}

#[test]
fn a_continued_message_is_left_open_as_the_template_wrote_it() {
    let conversation = Conversation { continue_final_message: true, ..chat("assistant", &["It is "]) };
    assert_eq!(template("<{{ messages[0].content }}>").render(&conversation).unwrap(), "<It is ");
    assert_eq!(template("<{{ messages[0].content | trim }}>").render(&conversation).unwrap(), "<It is");
    assert!(template("{{ messages[0].content[3:] }}").render(&conversation).is_err());
}

#[test]
fn the_config_gives_special_tokens_and_named_templates() {
    let template = ChatTemplate::new(TemplateSettings {
        tokenizer_config: object(json!({
            "bos_token": { "content": "<s>" }, "eos_token": "</s>", "unk_token": null, "add_bos_token": true,
            "chat_template": [
                { "name": "default", "template": "{{ bos_token }}{{ mood }}{{ unk_token }}{{ eos_token }}" },
                { "name": "tool_use", "template": "{{ tools | length }}" },
            ],
        })),
        variables: object(json!({ "mood": "calm" })),
        ..TemplateSettings::default()
    });
    let plain = chat("user", &["a"]);
    let with_mood = Conversation { variables: object(json!({ "mood": "glad" })), ..plain.clone() };
    let with_tools = Conversation { tools: Some(vec![json!({})]), ..plain.clone() };
    assert_eq!(
        [plain, with_mood, with_tools].map(|chat| template.render(&chat).unwrap()),
        ["<s>calm</s>", "<s>glad</s>", "1"]
    );
}

#[test]
fn a_template_that_fails_gives_its_reason() {
    for (source, reason) in [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% if %}", "does not compile"),
        ("{{ ~ }}{% for %}{{ 'a' % }}{% ~ %}{% for x in", "does not compile"),
        ("{{ ~ }}{% for %}{{ 'a' % }}{% ~ %}{% for x in %}", "does not compile"),
        ("{% set ns = namespace() %}{% set ns.a = [ns, ns] %}{{ ns }}", "nested too deeply"),
    ] {
        let message = template(source).render(&chat("user", &["a"])).unwrap_err().message;
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn instructions_that_a_template_refuses_are_joined_or_become_the_users() {
    let render = |name: &str, turns: &[(&str, &str)]| {
        let messages = turns.iter().map(|(role, text)| Message::new(role, text)).collect();
        release(name).render(&Conversation { messages, ..Conversation::default() }).unwrap()
    };
    for role in ["system", "developer"] {
        let turns = [("system", "A"), (role, "B"), ("user", "C"), (role, "D"), ("user", "E")];
        let repaired = [("system", "A\n\nB"), ("user", "C"), ("user", "D"), ("user", "E")];
        assert_eq!(render("Qwen3.8-27B", &turns), render("Qwen3.8-27B", &repaired));
        assert!(render("Qwen3-8B", &turns).contains("<|im_start|>system\nD<|im_end|>"));
    }
}

#[test]
fn a_result_without_a_name_takes_that_of_its_call() {
    let call =
        |name: &str| ToolCall { id: Some(format!("id-{name}")), name: name.into(), ..ToolCall::default() };
    for (ids, expected) in
        [([Some("id-g"), Some("id-f"), None], ["g", "f", "tool"]), ([None; 3], ["f", "g", "tool"])]
    {
        let mut conversation = chat("user", &["Go."]);
        conversation
            .messages
            .push(Message { tool_calls: vec![call("f"), call("g")], ..Message::new("assistant", "") });
        conversation.messages.extend(
            ids.map(|id| Message { tool_call_id: id.map(String::from), ..Message::new("tool", "7") }),
        );
        let rendered = release("functiongemma-270m-it").render(&conversation).unwrap();
        let names: Vec<_> =
            rendered.split("response:").skip(1).filter_map(|rest| rest.split('{').next()).collect();
        assert_eq!(names, expected);
    }
}

#[test]
fn nothing_of_an_agent_s_chat_is_lost_in_any_real_template() {
    let call =
        |id: &str, name: &str| ToolCall { id: Some(id.into()), name: name.into(), arguments: Map::new() };
    let result =
        |id: &str, text: &str| Message { tool_call_id: Some(id.into()), ..Message::new("tool", text) };
    let messages = vec![
        Message { parts: vec!["first_rule".into(), "second_rule".into()], ..Message::new("system", "") },
        Message::new("user", "the_question"),
        Message {
            tool_calls: vec![call("call_0123456789", "first_tool"), call("b", "second_tool")],
            reasoning: Some("Hm.".into()),
            ..Message::new("assistant", "So.")
        },
        result("call_0123456789", "first_result"),
        result("b", "second_result"),
        Message::new("assistant", "the_answer"),
        Message::new("system", "late_rule"),
        Message::new("user", "last_question"),
    ];
    let chat = Conversation { messages, add_generation_prompt: true, ..Conversation::default() };
    let words = "first_rule second_rule the_question first_tool second_tool first_result second_result the_answer late_rule";
    for (name, _) in RELEASES {
        let prompt = release(name).render(&chat).unwrap_or_else(|error| panic!("{name}: {error:?}"));
        assert!(
            words.split(' ').all(|word| prompt.contains(word)) && !prompt.contains("'text'"),
            "{name}: {prompt}"
        );
    }
    let mut seeing = Conversation { messages: chat.messages[..5].into(), ..chat };
    seeing.messages[3].parts.push(Part::Image("".into()));
    assert!(
        release("gemma-4-31B-it")
            .render(&seeing)
            .unwrap()
            .ends_with("<|turn>user\n<|image|><turn|>\n<|turn>model\n<|channel>thought\n<channel|>")
    );
}
