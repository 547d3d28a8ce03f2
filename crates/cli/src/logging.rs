//! Writes the log as vLLM does: in its format, to standard output.

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::args::LogFormat;
use crate::args::values::LogLevel;

struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let (metadata, now) = (event.metadata(), jiff::ZonedDateTime::now());
        let level = if *metadata.level() == Level::WARN { "WARNING" } else { metadata.level().as_str() };
        let file = metadata.file().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        write!(
            writer,
            "{level} {} [{file}:{}] ",
            now.strftime("%m-%d %H:%M:%S"),
            metadata.line().unwrap_or(0)
        )?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// Libraries' logs are off, since their errors are returned and reported as ours.
pub fn start(level: Option<LogLevel>, format: LogFormat) {
    let ours = Targets::new().with_target("sconce", level.map_or(Level::INFO, |level| level.0));
    // The exception is OpenTelemetry, which alone knows when a trace is lost.
    let ours = ours.with_target("opentelemetry", Level::ERROR);
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.event_format(Line).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ours).init();
}
