//! The commands that are clients of a running server.

pub mod bench;
pub mod chat;
mod client;
pub mod pdf_text;

pub fn run(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // Not waiting for a line that is still being read.
    runtime.shutdown_background();
    result
}
