//! `sconce chat`: a chat with a running server, in the terminal.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use clap::Args;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use serde_json::{Value, json};

use super::client::{Client, printable};

#[derive(Args, Debug)]
pub struct ChatArgs {
    /// The server's URL
    #[arg(long, default_value = "http://localhost:8000/v1")]
    url: String,
    /// The model to chat with [default: the first that the server lists]
    #[arg(long, visible_alias = "model", value_name = "NAME")]
    model_name: Option<String>,
    /// The key, for a server that asks for one
    #[arg(long, value_name = "KEY", env = "OPENAI_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Begin with this system message
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Send one message, print the answer and exit
    #[arg(short, long, value_name = "MESSAGE")]
    quick: Option<String>,
}

pub async fn chat(args: ChatArgs) -> Result<()> {
    let client = Client::new(&args.url, args.api_key.as_deref(), &[])?;
    let model = client.model(args.model_name.as_ref()).await?;
    let mut messages =
        Vec::from_iter(args.system_prompt.map(|text| json!({ "role": "system", "content": text })));
    if let Some(text) = args.quick {
        return turn(&client, &model, &mut messages, &text).await;
    }
    let (kept, interactive) = (messages.len(), std::io::stdin().is_terminal());
    if interactive {
        eprintln!(
            "Chatting with {}. Ctrl-C stops an answer, /clear starts anew, and Ctrl-D ends.",
            printable(&model)
        );
    }
    // The prompt goes to the terminal even if the answers are redirected.
    let behavior = if interactive { Behavior::PreferTerm } else { Behavior::Stdio };
    let mut editor =
        DefaultEditor::with_config(Config::builder().auto_add_history(true).behavior(behavior).build())?;
    loop {
        let reading = tokio::task::spawn_blocking(move || {
            (editor.readline(if interactive { "> " } else { "" }), editor)
        });
        let line;
        (line, editor) = tokio::select! {
            read = reading => read?,
            _ = tokio::signal::ctrl_c(), if !interactive => return Ok(()),
        };
        let line = match line {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            line => line?,
        };
        match line.trim() {
            "" => {}
            "/clear" => messages.truncate(kept),
            text => match turn(&client, &model, &mut messages, text).await {
                Err(error) if interactive => eprintln!("error: {error:#}"),
                result => result?,
            },
        }
    }
}

/// The answer goes to standard output, and reasoning to standard error. A turn that fails is forgotten.
async fn turn(client: &Client, model: &str, messages: &mut Vec<Value>, text: &str) -> Result<()> {
    let question = json!({ "role": "user", "content": text });
    let body = json!({ "model": model, "messages": Vec::from_iter(messages.iter().chain([&question])), "stream": true });
    let (mut answer, mut reasons) = (String::new(), false);
    let (dim, plain) = if std::io::stderr().is_terminal() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let show = |chunk: Value| {
        let (choice, delta) = (&chunk["choices"][0], &chunk["choices"][0]["delta"]);
        if let Some(reasoning) = delta["reasoning"].as_str().or(delta["reasoning_content"].as_str()) {
            reasons = true;
            eprint!("{dim}{}{plain}", printable(reasoning));
        }
        let text = delta["content"].as_str().unwrap_or_default();
        if !text.is_empty() && std::mem::take(&mut reasons) {
            eprintln!("\n");
        }
        answer += text;
        let mut out = std::io::stdout();
        out.write_all(printable(text).as_bytes()).and_then(|()| out.flush())?;
        if choice["finish_reason"] == "length" {
            eprint!("{dim} [cut off]{plain}");
        }
        Ok(())
    };
    tokio::select! {
        result = client.stream("/v1/chat/completions", &body, show) => result?,
        _ = tokio::signal::ctrl_c() => {}
    }
    messages.extend([question, json!({ "role": "assistant", "content": answer })]);
    Ok(writeln!(std::io::stdout())?)
}
