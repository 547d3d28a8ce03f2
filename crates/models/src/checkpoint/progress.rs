//! Shows how a large download is coming along.

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Smaller downloads are over before anyone could read about them.
const NOTABLE_BYTES: u64 = 16 << 20;

pub struct Bar(ProgressBar);

impl Bar {
    pub fn new(name: &str) -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        Self(
            ProgressBar::hidden()
                .with_style(style.unwrap_or(ProgressStyle::default_bar()))
                .with_message(name.to_owned()),
        )
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } if *total_bytes >= NOTABLE_BYTES => {
                tracing::info!("Downloading {} ({})", self.0.message(), indicatif::HumanBytes(*total_bytes));
                self.0.set_length(*total_bytes);
                self.0.set_draw_target(ProgressDrawTarget::stderr());
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Start { .. } | DownloadEvent::Complete => {}
        }
    }
}
