//! What only the simulator can show: the calls that reach the driver, and cards with little memory.

mod first_contact;
mod graphs;
mod launches;
mod memory;
mod offload;
mod ranks;

use std::process::Command;

use tempfile::NamedTempFile;

use crate::harness::*;

struct Traced {
    server: Server,
    trace: NamedTempFile,
    lines_read: usize,
}

impl Traced {
    fn start(command: &mut Command) -> Self {
        assert!(
            std::env::var_os("GPU_SIM_CARD").is_some(),
            "use scripts/with-gpu-sim, or pass --skip simulated"
        );
        let trace = NamedTempFile::new().unwrap();
        Self { server: Server::start(command.env("GPU_SIM_TRACE", trace.path())), trace, lines_read: 0 }
    }

    /// The calls since the last time.
    fn calls(&mut self) -> Calls {
        let trace = std::fs::read_to_string(self.trace.path()).unwrap();
        let calls: Vec<String> = trace.lines().skip(self.lines_read).map(String::from).collect();
        self.lines_read += calls.len();
        Calls(calls)
    }
}

#[derive(Debug)]
struct Calls(Vec<String>);

impl Calls {
    /// A dry run ends after it.
    fn of_self_test(command: &mut Command) -> Self {
        let trace = NamedTempFile::new().unwrap();
        let output = command.arg("--dry-run").env("GPU_SIM_TRACE", trace.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        Self(std::fs::read_to_string(trace.path()).unwrap().lines().map(String::from).collect())
    }

    fn with(&self, phrase: &str) -> Vec<&String> {
        self.0.iter().filter(|call| call.contains(phrase)).collect()
    }

    fn bytes(&self, phrase: &str) -> Vec<usize> {
        let bytes = |call: &String| call.split(" bytes").next()?.rsplit(' ').next()?.parse().ok();
        self.with(phrase).into_iter().map(|call| bytes(call).expect(call)).collect()
    }
}
