//! The forms that values take, in flags and in the environment.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use sconce_chat::EFFORTS;
use sconce_worker::{DeviceChoice, Length};
use tracing::Level;

pub type Object = serde_json::Map<String, serde_json::Value>;

/// `16k` is 16,000 and `16K` is 16,384; likewise m, g and t. Only a lower-case unit may follow a fraction.
pub fn size(text: &str) -> Result<usize> {
    parse_size(text.trim()).context("write a whole number, or one like 16k (16,000), 1.5g or 16K (16,384)")
}

fn parse_size(text: &str) -> Option<usize> {
    let (digits, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power = ["", "k", "m", "g", "t"].iter().position(|unit| unit.eq_ignore_ascii_case(suffix))?;
    let is_decimal = suffix.starts_with(char::is_lowercase);
    let unit = if is_decimal { 1000u128 } else { 1024 }.pow(power as u32);
    let (whole, fraction) = digits.split_once('.').filter(|_| is_decimal).unwrap_or((digits, ""));
    let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(unit)?;
    (scaled / 10u128.checked_pow(fraction.len() as u32)?).try_into().ok()
}

pub fn count(text: &str) -> Result<usize> {
    size(text).and_then(|count| Some(count).filter(|&count| count > 0).context("it must be at least 1"))
}

/// -1 is no limit.
pub fn limit(text: &str) -> Result<usize> {
    if text == "-1" { Ok(usize::MAX) } else { size(text) }
}

/// 0 and less are no limit.
pub fn positive_limit(text: &str) -> Result<usize> {
    if text.parse::<i64>().is_ok_and(|limit| limit <= 0) { Ok(usize::MAX) } else { size(text) }
}

pub fn length(text: &str) -> Result<Length> {
    if text == "-1" || text.eq_ignore_ascii_case("auto") {
        Ok(Length::Auto)
    } else {
        count(text).map(Length::Tokens)
    }
}

/// For a flag that restricts access. An empty value usually comes from an unset variable, and must not lift the restriction.
pub fn not_empty(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "it is empty. Give a value, or leave it out to do without");
    Ok(text.trim().to_owned())
}

pub fn fraction(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .context("write a number above 0 and at most 1, such as 0.9")
}

pub fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).context("write a number of seconds")
}

pub fn json_object(text: &str) -> Result<Object> {
    serde_json::from_str(text).or_else(|error| bail!("write a JSON object ({error})"))
}

pub fn effort_map(text: &str) -> Result<BTreeMap<String, String>> {
    let entry = |(effort, mapped): (String, serde_json::Value)| {
        ensure!(EFFORTS.contains(&&*effort), "{effort:?} is none of {}", EFFORTS.join(", "));
        let mapped = mapped.as_str().with_context(|| format!("{effort} must map to a string"))?;
        Ok((effort, mapped.to_owned()))
    };
    json_object(text)?.into_iter().map(entry).collect()
}

pub fn device(text: &str) -> Result<DeviceChoice> {
    match text {
        "auto" => Ok(DeviceChoice::Auto),
        "cpu" => Ok(DeviceChoice::Cpu),
        "cuda" => Ok(DeviceChoice::Cuda(0)),
        _ => text
            .strip_prefix("cuda:")
            .and_then(|index| index.parse().ok())
            .map(DeviceChoice::Cuda)
            .context("write auto, cpu, cuda or cuda:N"),
    }
}

/// Parsed from the names of Python's log levels, in upper or lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogLevel(pub Level);

impl FromStr for LogLevel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(match text.to_ascii_lowercase().as_str() {
            "debug" | "trace" => Level::DEBUG,
            "info" => Level::INFO,
            "warning" | "warn" => Level::WARN,
            "error" | "critical" => Level::ERROR,
            _ => bail!("write debug, info, warning or error"),
        }))
    }
}

/// The number of cores in a list such as `0-3,8`. vLLM separates its workers' lists by `|`; only the first counts here.
pub fn cores(text: &str) -> Result<Option<usize>> {
    if ["auto", "all", "nobind"].contains(&text) {
        return Ok(None);
    }
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (first.trim().parse::<u16>()?, last.trim().parse::<u16>()?);
        ensure!(first <= last, "the range {range} runs backwards");
        Ok(usize::from(last - first) + 1)
    };
    let total = text.split('|').take(1).flat_map(|list| list.split(',')).map(count).sum::<Result<usize>>();
    total.map(Some).context("write auto, or cores such as 0-3,8")
}

pub fn gibibytes(text: &str) -> Result<usize> {
    let amount = text.parse::<f64>().ok().filter(|&amount| amount >= 0.0).context("write a number of GiB")?;
    Ok((amount * f64::from(1 << 30)) as usize)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// Whatever the checkpoint has, if anything.
    Auto,
    Fp8,
    /// A method that only a checkpoint can bring.
    Stored,
}

pub fn quantization(text: &str) -> Result<Quantization> {
    match text {
        "" | "auto" | "none" | "None" => Ok(Quantization::Auto),
        "fp8" => Ok(Quantization::Fp8),
        "compressed-tensors" | "modelopt" | "modelopt_fp4" | "modelopt_mixed" | "awq" | "awq_marlin"
        | "auto_awq" | "gptq" | "gptq_marlin" | "auto_gptq" | "moe_wna16" | "auto-round" | "inc"
        | "mxfp4" => Ok(Quantization::Stored),
        _ => bail!("only fp8, awq, gptq, auto-round, compressed-tensors, modelopt and mxfp4 are supported"),
    }
}

#[derive(Clone, Debug)]
pub struct List(pub Vec<String>);

pub fn list(text: &str) -> Result<List> {
    serde_json::from_str(text)
        .map(List)
        .or_else(|error| bail!(r#"write a JSON list of strings, such as ["*"] ({error})"#))
}

/// A GPU's memory. `80`, `80g` and `80GB` all mean 80 GiB, since that is what such a card has.
pub fn card_size(text: &str) -> Result<usize> {
    let bytes = match text.trim_end_matches(['G', 'g', 'i', 'B', 'b', ' ']) {
        gib if gib.parse::<f64>().is_ok_and(|gib| gib < 1e5) => gibibytes(gib),
        _ => size(text.trim_end_matches(['i', 'B'])),
    };
    bytes.ok().filter(|&bytes| bytes >= 1 << 30).context("write a size of 1G or more, such as 80G or 32583M")
}
