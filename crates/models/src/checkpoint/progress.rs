//! Shows how large downloads are coming along.

use std::sync::LazyLock;

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};

/// Smaller downloads are over before anyone could read about them.
const NOTABLE_BYTES: u64 = 16 << 20;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn bar(name: &str, size: Option<u64>) -> ProgressBar {
    let Some(size) = size.filter(|&size| size >= NOTABLE_BYTES) else { return ProgressBar::hidden() };
    BARS.suspend(|| tracing::info!("Downloading {name} ({})", HumanBytes(size)));
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = ProgressBar::new(size).with_style(style.unwrap_or(ProgressStyle::default_bar()));
    BARS.add(bar.with_message(name.to_owned()))
}
