//! The commands that are clients of a running server.

pub mod bench;
pub mod chat;
mod client;

pub fn run(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // Dropping the runtime would wait for any line that is still being read from the terminal.
    runtime.shutdown_background();
    result
}
