//! A video's sampled frames, from the `ffmpeg` on the `PATH`. It gets the file through a pipe, and may open nothing.

use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sconce_chat::{Clip, VideoSettings};
use sconce_engine::{Charge, Limits};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdout, Command};
use tokio::sync::Semaphore;

/// Formats that name no other files, unlike playlists and `concat`. The list of protocols blocks MP4's references.
const CONTAINERS: &str = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng,ivf,yuv4mpegpipe";
const UNREADABLE: &str =
    "is not an MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, Ogg, WMV or GIF file that ffmpeg can decode";
/// A little more than 8K has.
const MAX_PIXELS: usize = 1 << 25;
/// A decoder keeps up to 16 frames for reference, and some for its threads.
const DECODING_BYTES_PER_PIXEL: usize = 48;
const MAX_TIME: Duration = Duration::from_secs(60);
const DECODERS_AT_ONCE: usize = 2;
/// Marks a packet that an edit list has cut out.
const DISCARDED: u32 = 4;

pub struct Videos {
    turns: Semaphore,
    max_model_len: usize,
}

/// What a video's packets tell, without being decoded.
#[derive(Debug, Default, PartialEq)]
struct Stream {
    frames: usize,
    pixels: usize,
    /// The stream's time base, in seconds.
    tick: f64,
    /// From the first frame's start to the last one's end.
    ticks: Option<(i64, i64)>,
}

impl Videos {
    pub fn new(limits: &Limits) -> Self {
        Self { turns: Semaphore::new(DECODERS_AT_ONCE), max_model_len: limits.max_model_len }
    }

    /// Decodes a video's sampled frames, which are charged to `memory` in place of the file.
    pub async fn clip(&self, file: Vec<u8>, settings: VideoSettings, memory: &Charge) -> Result<Clip> {
        let _turn = self.turns.acquire().await?;
        let deadline = tokio::time::Instant::now() + MAX_TIME;
        let late = |_| anyhow!("takes over {MAX_TIME:?} to decode");
        let stream = tokio::time::timeout_at(deadline, Stream::probe(&file)).await.map_err(late)??;
        ensure!(stream.pixels <= MAX_PIXELS, "has frames of over {MAX_PIXELS} pixels");
        let working_bytes = stream.pixels * DECODING_BYTES_PER_PIXEL;
        memory.grow(working_bytes)?;
        let clip = tokio::time::timeout_at(deadline, self.decode(&file, &stream, settings, memory)).await;
        memory.shrink(working_bytes + file.capacity());
        clip.map_err(late)?
    }

    async fn decode(
        &self,
        file: &[u8],
        stream: &Stream,
        settings: VideoSettings,
        memory: &Charge,
    ) -> Result<Clip> {
        let fps = stream.fps().context(UNREADABLE)?;
        let sampled = settings.sample(stream.frames, fps);
        // A frame for each second, so that ffmpeg neither repeats nor drops any.
        let filter = format!("select='{}',setpts=N/TB", selection(&sampled));
        let arguments = ["-vf", &filter, "-r", "1", "-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe"];
        // Decoders round the sides up. A stream cannot grow far beyond the size that has been charged.
        let max_pixels = 2 * stream.pixels + (1 << 16);
        let read = async |mut output: BufReader<ChildStdout>| {
            let (mut clip, mut rgb) = (None, Vec::new());
            for &number in &sampled {
                let Some(size) = read_ppm(&mut output, max_pixels, &mut rgb).await? else { break };
                let mut taken = match clip {
                    Some(clip) => clip,
                    None => self.empty_clip(settings.grid(sampled.len(), size.0, size.1)?, sampled.len())?,
                };
                memory.grow(taken.frame_bytes())?;
                let resize = move || taken.push(number as f64 / fps, &rgb, size).map(|()| (Some(taken), rgb));
                (clip, rgb) = tokio::task::spawn_blocking(resize).await??;
            }
            // The last packets may hold no frame of their own.
            let clip: Clip = clip.context(UNREADABLE)?;
            ensure!(
                clip.frames() + 1 >= sampled.len(),
                "is damaged: only {} of its {} sampled frames decode",
                clip.frames(),
                sampled.len()
            );
            Ok(clip)
        };
        ffmpeg(file, max_pixels, &arguments, read).await
    }

    fn empty_clip(&self, grid: (usize, usize), frames: usize) -> Result<Clip> {
        let (tokens, most) = (grid.0 * grid.1 * frames.div_ceil(2), self.max_model_len);
        ensure!(tokens < most, "takes {tokens} tokens, and this model's maximum context length is {most}");
        Ok(Clip::new(grid))
    }
}

impl Stream {
    async fn probe(file: &[u8]) -> Result<Self> {
        let read = async |output: BufReader<ChildStdout>| {
            let (mut stream, mut lines) = (Self::default(), output.lines());
            while let Some(line) = lines.next_line().await? {
                stream.take(&line);
            }
            Ok(stream)
        };
        ffmpeg(file, MAX_PIXELS, &["-c", "copy", "-f", "framecrc"], read).await
    }

    /// Reads one line of the `framecrc` format. `None` if the line is malformed, which leaves the stream as it was.
    fn take(&mut self, line: &str) -> Option<()> {
        let pair = |text: &str, separator| -> Option<(u32, u32)> {
            let (first, second) = text.split_once(separator)?;
            first.parse().ok().zip(second.parse().ok())
        };
        if let Some(fraction) = line.strip_prefix("#tb 0: ") {
            self.tick = pair(fraction, '/').map(|(above, below)| f64::from(above) / f64::from(below))?;
        } else if let Some(size) = line.strip_prefix("#dimensions 0: ") {
            self.pixels = pair(size, 'x').map(|(width, height)| width as usize * height as usize)?;
        } else if let ["0", dts, pts, duration, rest @ ..] =
            &Vec::from_iter(line.split(',').map(str::trim))[..]
        {
            let flags =
                rest.iter().find_map(|field| u32::from_str_radix(field.strip_prefix("F=0x")?, 16).ok());
            if flags.unwrap_or(0) & DISCARDED == 0 {
                // AVI has no presentation times.
                let start = [pts, dts]
                    .into_iter()
                    .find_map(|time| time.parse().ok().filter(|&time: &i64| time != i64::MIN))?;
                let end = start.saturating_add(duration.parse().ok()?);
                self.ticks =
                    Some(self.ticks.map_or((start, end), |(first, last)| (first.min(start), last.max(end))));
                self.frames += 1;
            }
        }
        Some(())
    }

    fn fps(&self) -> Option<f64> {
        let seconds = self.ticks.map(|(first, last)| last.saturating_sub(first).max(1) as f64 * self.tick)?;
        Some(self.frames as f64 / seconds).filter(|fps| fps.is_normal())
    }
}

/// An expression that holds for the frames of these numbers. It is a tree, since ffmpeg limits the depth.
fn selection(numbers: &[usize]) -> String {
    match numbers.split_at(numbers.len() / 2) {
        (_, []) => "0".into(),
        ([], [only, ..]) => format!("eq(n,{only})"),
        (low, high) => format!("if(lt(n,{}),{},{})", high[0], selection(low), selection(high)),
    }
}

/// Reads the next frame into `rgb`, and returns its height and width.
async fn read_ppm(
    output: &mut BufReader<ChildStdout>,
    max_pixels: usize,
    rgb: &mut Vec<u8>,
) -> Result<Option<(u32, u32)>> {
    let mut header = String::new();
    for _ in 0..3 {
        output.read_line(&mut header).await?;
    }
    let ["P6", width, height, "255"] = Vec::from_iter(header.split_whitespace())[..] else { return Ok(None) };
    let (height, width): (u32, u32) = (height.parse()?, width.parse()?);
    let pixels = height as usize * width as usize;
    ensure!(pixels <= max_pixels, UNREADABLE);
    rgb.resize(3 * pixels, 0);
    output.read_exact(rgb).await.context(UNREADABLE)?;
    Ok(Some((height, width)))
}

/// Runs ffmpeg on the file's first video stream, until `read` has what it wants.
async fn ffmpeg<T, Reading: Future<Output = Result<T>>>(
    file: &[u8],
    max_pixels: usize,
    output_arguments: &[&str],
    read: impl FnOnce(BufReader<ChildStdout>) -> Reading,
) -> Result<T> {
    let mut command = Command::new("ffmpeg");
    command.args(["-nostdin", "-loglevel", "quiet", "-threads", "4", "-max_pixels", &max_pixels.to_string()]);
    // The cache lets it seek, as an MP4 file needs whose index is at its end.
    command.args([
        "-protocol_whitelist",
        "pipe,cache",
        "-format_whitelist",
        CONTAINERS,
        "-read_ahead_limit",
        "-1",
    ]);
    command.args(["-i", "cache:pipe:0", "-map", "0:V:0"]).args(output_arguments).arg("pipe:1");
    // The rest of the environment may hold the server's keys.
    let kept = std::env::vars_os()
        .filter(|(name, _)| ["PATH", "LD_LIBRARY_PATH", "TMPDIR"].iter().any(|kept| name == kept));
    command
        .env_clear()
        .envs(kept)
        .kill_on_drop(true)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("needs ffmpeg, which is not on the server's PATH"),
        _ => anyhow!("needs ffmpeg, which does not start: {error}"),
    })?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("ffmpeg has no pipes")?;
    let write = async move {
        // ffmpeg stops reading a file that it has given up on, which its output shows.
        _ = input.write_all(file).await;
        drop(input);
        std::future::pending().await
    };
    tokio::select! {
        result = read(BufReader::new(output)) => result,
        never = write => never,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_tell_the_frames_and_their_rate_without_those_that_an_edit_list_cuts() {
        let lines = "#tb 0: 1/1000\n#dimensions 0: 64x48\n0, -200, -100, 100, 9, 0x1, F=0x5\n0, -100, 100, 100, 9, 0x2, F=0x0\n\
                     0, 0, 0, 100, 9, 0x3\n0, 200, -9223372036854775808, 100, 9, 0x4, F=0x0, S=1, 8";
        let mut stream = Stream::default();
        lines.lines().for_each(|line| _ = stream.take(line));
        assert_eq!(stream, Stream { frames: 3, pixels: 64 * 48, tick: 0.001, ticks: Some((0, 300)) });
        assert_eq!([stream.fps(), Stream::default().fps()], [Some(10.0), None]);
    }
}
