//! `sconce pdf-text`, which the server runs for each PDF: from the file on standard input to its text on standard output.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::Result;
use pdf_extract::{Document, PlainTextOutput, output_doc_page};
use sconce_chat::stand_in;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

const WATCH_INTERVAL: Duration = Duration::from_millis(5);
/// The server ends this process sooner. This limit is for when the server has been killed.
const MAX_TIME: Duration = Duration::from_secs(60);

/// Exits if it takes `max_bytes` of memory. Each page is written as soon as it is read, so a failure loses no earlier one.
pub fn pdf_text(max_bytes: u64) -> Result<()> {
    let own = sysinfo::get_current_pid().map_err(anyhow::Error::msg)?;
    let mut system = System::new()?;
    // A thread watches the memory. A limit on the address space would not do, since the allocator reserves a gigabyte.
    std::thread::spawn(move || {
        let (began, memory) = (Instant::now(), ProcessRefreshKind::nothing().with_memory());
        while system.process(own).is_none_or(|process| process.memory() < max_bytes)
            && began.elapsed() < MAX_TIME
        {
            std::thread::sleep(WATCH_INTERVAL);
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
        }
        std::process::exit(1)
    });
    let mut file = Vec::new();
    std::io::stdin().read_to_end(&mut file)?;
    let mut document = Document::load_mem(&file)?;
    if document.is_encrypted() {
        document.decrypt("")?;
    }
    for page in document.get_pages().into_keys() {
        let mut text = String::new();
        let read = catch_unwind(AssertUnwindSafe(|| {
            output_doc_page(&document, &mut PlainTextOutput::new(&mut text), page)
        }));
        if !matches!(read, Ok(Ok(()))) {
            text += &stand_in(&format!("The rest of page {page}"), "it cannot be read");
        }
        writeln!(std::io::stdout(), "{}\n", text.trim())?;
    }
    Ok(())
}
