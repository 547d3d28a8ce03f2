//! Finds the PTX in what is given to `cuModuleLoadData`.

use crate::error::{Result, Status, fault};

pub const MAGIC: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();
pub const HEADER_BYTES: usize = 16;
const PTX: usize = 1;
const MACHINE_CODE: usize = 2;

pub struct Image {
    pub ptx: String,
    /// Whether a real card would have run machine code from the image instead of compiling its PTX.
    pub has_machine_code: bool,
}

/// The length of a whole fat binary, from its header.
pub fn length(header: &[u8]) -> Result<usize> {
    Ok(field(header, 6, 2)?.saturating_add(field(header, 8, 8)?))
}

pub fn open(image: &[u8], architecture: u32) -> Result<Image> {
    if !image.starts_with(&MAGIC) {
        return Ok(Image { ptx: text(image)?, has_machine_code: false });
    }
    let (card, mut newest, mut has_machine_code) = (architecture as usize, None, false);
    let mut rest = part(image, field(image, 6, 2)?, field(image, 8, 8)?)?;
    while !rest.is_empty() {
        let (header, size, built_for) = (field(rest, 4, 4)?, field(rest, 8, 8)?, field(rest, 28, 4)?);
        let contents = part(rest, header, size)?;
        match field(rest, 0, 2)? {
            PTX if built_for <= card => newest = newest.max(Some((built_for, contents))),
            PTX => {}
            MACHINE_CODE => has_machine_code |= built_for / 10 == card / 10 && built_for <= card,
            kind => fault!("the fat binary has an entry of unknown kind {kind}"),
        }
        rest = &rest[(header + size).max(1)..];
    }
    match newest {
        Some((_, ptx)) => Ok(Image { ptx: text(ptx)?, has_machine_code }),
        None if has_machine_code => fault!("the fat binary has no PTX to interpret"),
        None => Err(Status::NoBinaryForGpu.into()),
    }
}

fn text(bytes: &[u8]) -> Result<String> {
    match bytes.split(|&byte| byte == 0).next().map(str::from_utf8) {
        Some(Ok(text)) if text.contains(".target") => Ok(text.to_owned()),
        _ => fault!("the module is not plain PTX, nor a fat binary made with `--compress=false`"),
    }
}

fn part(bytes: &[u8], offset: usize, size: usize) -> Result<&[u8]> {
    let Some(part) = bytes.get(offset..).and_then(|rest| rest.get(..size)) else {
        fault!("the fat binary is cut short")
    };
    Ok(part)
}

fn field(bytes: &[u8], offset: usize, size: usize) -> Result<usize> {
    Ok(part(bytes, offset, size)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}
