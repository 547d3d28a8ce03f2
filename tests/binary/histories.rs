//! Whatever a history holds, its conversation can go on.

use serde_json::{Value, json};

use crate::dialects::server;
use crate::harness::*;
use crate::images::{RED, data_url};

/// A PDF whose pages have these drawing commands. `/Loop Do` draws a form that draws itself.
fn pdf(pages: &[&str]) -> Vec<u8> {
    let resources = "/Resources << /Font << /F 3 0 R >> /XObject << /Loop 4 0 R >> >>";
    let stream = |keys: &str, commands: &str| {
        format!("<< {keys} /Length {} >>\nstream\n{commands}\nendstream", commands.len())
    };
    let kids: String = (0..pages.len()).map(|page| format!("{} 0 R ", 5 + 2 * page)).collect();
    let mut objects = vec![
        "<< /Type /Catalog /Pages 2 0 R >>".into(),
        format!("<< /Type /Pages /Kids [{kids}] /Count {} /MediaBox [0 0 200 200] >>", pages.len()),
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>".into(),
        stream(&format!("/Type /XObject /Subtype /Form {resources}"), "/Loop Do"),
    ];
    for commands in pages {
        let page = format!("<< /Type /Page /Parent 2 0 R {resources} /Contents {} 0 R >>", objects.len() + 2);
        objects.extend([page, stream("", commands)]);
    }
    let (mut file, mut table) = ("%PDF-1.4\n".to_owned(), "0000000000 65535 f \n".to_owned());
    for (number, object) in (1..).zip(&objects) {
        table += &format!("{:010} 00000 n \n", file.len());
        file += &format!("{number} 0 obj\n{object}\nendobj\n");
    }
    let (count, start) = (objects.len() + 1, file.len());
    format!(
        "{file}xref\n0 {count}\n{table}trailer\n<< /Size {count} /Root 1 0 R >>\nstartxref\n{start}\n%%EOF\n"
    )
    .into()
}

#[test]
fn a_document_becomes_its_text_or_a_note() {
    let (server, sales) = (server(""), "BT /F 12 Tf 10 100 Td (Sales rose.) Tj ET");
    for (file, expected) in [
        (pdf(&[sales, "BT /F 12 Tf (Then fell.) Tj ET"]), "Sales rose.\n\nThen fell."),
        (
            pdf(&["BT /Missing 12 Tf (a) Tj ET", sales]),
            "[The rest of page 1 is left out here: it cannot be read]\n\nSales rose.",
        ),
        (
            pdf(&[sales, "/Loop Do"]),
            "Sales rose.\n[The rest of this PDF is left out here: it is damaged or too long]",
        ),
        (pdf(&[""]), "[A PDF is left out here: it has no text, and may be a scan]"),
        (
            b"%PDF-1.4 and no more".into(),
            "[A PDF is left out here: it is damaged, locked or too complex to read]",
        ),
        ("Grüße".into(), "Grüße"),
        (RED.into(), "[A document is left out here: it is neither a PDF nor text in UTF-8]"),
    ] {
        let url = data_url(&file);
        for (path, key, part) in [
            (CHAT, "messages", json!({ "type": "file", "file": { "file_data": url, "filename": "a" } })),
            (RESPONSES, "input", json!({ "type": "input_file", "file_url": url, "filename": "a" })),
            (
                MESSAGES,
                "messages",
                json!({ "type": "document", "source": { "type": "url", "url": url }, "title": "a" }),
            ),
        ] {
            let text =
                server.render(path, &json!({ "model": "m", "max_tokens": 1, key: [user(json!([part]))] }));
            assert!(text.contains(&format!("<document title=\"a\">\n{expected}\n</document>")), "{text}");
        }
    }
    eventually("the memory is given back", || server.metric("sconce_request_memory_bytes", "") == 0.0);
}

fn after_reading(parts: Value) -> Value {
    let call = json!({ "role": "assistant", "tool_calls": [{ "id": "a", "function": { "name": "read", "arguments": "{\"pa" } }] });
    chat(
        json!({ "messages": [user("Look."), call, { "role": "tool", "tool_call_id": "a", "content": parts }] }),
    )
}

#[test]
fn a_note_stands_in_for_an_image_that_the_model_cannot_have() {
    let image = |url: &str| json!({ "type": "image_url", "image_url": { "url": url } });
    let (good, limited) = (image(&data_url(RED)), server("--limit-mm-per-prompt.image 2"));
    for (parts, shown, note) in [
        (
            json!([good, good, good]),
            2,
            "[An image is left out here: you are shown only the latest 2]<|vision_start|>",
        ),
        (json!([image("data:,text"), good]), 1, "[An image is left out here: it "),
        (
            json!([good, image(&data_url(&RED[..RED.len() / 2]))]),
            1,
            "<|vision_end|>[An image is left out here: it ",
        ),
        (json!([image("file:///gone.png")]), 0, "it is a local file"),
        (json!([{ "type": "input_audio" }]), 0, "it is a content part of type \"input_audio\""),
    ] {
        let ask = after_reading(parts);
        let (text, rendered) = (limited.render(CHAT, &ask), limited.ok("/v1/chat/completions/render", &ask));
        assert!(text.contains(note) && text.matches("<|vision_start|>").count() == shown, "{text}");
        assert!(text.contains("<parameter=invalid_json>\n{\"pa\n"), "{text}");
        limited.ok("/tokenize", &ask);
        limited.ok("/inference/v1/generate", &rendered);
    }
    for flags in ["--language-model-only", "--limit-mm-per-prompt.image.count 0"] {
        let text = server(flags).render(CHAT, &json!({ "messages": [user(json!([good]))] }));
        assert!(text.contains("user\n[An image is left out here: you cannot see images]"), "{text}");
    }
}

#[test]
fn a_history_is_brought_to_the_order_that_its_template_insists_on() {
    let call = |id| json!({ "id": id, "function": { "name": id, "arguments": {} } });
    let result = |id| json!({ "role": "tool", "tool_call_id": id, "content": format!("Result {id}") });
    let calls = json!([user("Go."), { "role": "assistant", "tool_calls": [call("a"), call("b")] }, result("a"), result("b")]);
    let alternating = "{% for message in messages %}{{ raise_exception('no') if (message.role == 'user') != (loop.index is odd) }}\
        {{ message.role }}: {{ message.content }};{% endfor %}";
    for (template, messages, in_order) in [
        (
            include_str!("../templates/Qwen3.8-27B.jinja"),
            json!([{ "role": "system", "content": "Task." }]),
            &["Task.", "user\nGo ahead."][..],
        ),
        (
            include_str!("../templates/Llama-3.2-3B-Instruct.jinja"),
            calls,
            &["\"a\"", "Result a", "\"b\"", "Result b"],
        ),
        (
            alternating,
            json!([{ "role": "assistant", "content": "A" }, user("B"), user("C")]),
            &["user: Go ahead.;assistant: A;user: B", "C;"],
        ),
    ] {
        let text = Server::tiny_with(template, "").render(CHAT, &json!({ "messages": messages }));
        assert!(
            in_order.iter().try_fold(&*text, |rest, part| Some(rest.split_once(part)?.1)).is_some(),
            "{text}"
        );
    }
}
