//! As much of a client of PyTorch's `TCPStore` as it takes to join vLLM's `StatelessProcessGroup`.

use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const MAGIC: u32 = 0x3C85_F7CE;
const VALIDATE: u8 = 0;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
/// Where the trainer waits until every rank has counted itself.
const ARRIVALS: &str = "init/";
/// The first object that rank 0 broadcasts.
const UNIQUE_ID: &str = "/broadcast_from/0/0";
const MAX_PICKLE_BYTES: u64 = 4096;
/// What a pickle has before 128 bytes.
const BYTES_OPCODE: [u8; 2] = [b'C', 128];
const RETRY: Duration = Duration::from_millis(100);

fn sized(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn ask<const N: usize>(store: &mut TcpStream, query: &[&[u8]]) -> Result<[u8; N]> {
    let mut answer = [0; N];
    store.write_all(&query.concat())?;
    store.read_exact(&mut answer)?;
    Ok(answer)
}

/// The trainer may open its store only after it has asked the server to join.
fn connect(address: (&str, u16), patience: Duration) -> Result<TcpStream> {
    let (began, addresses) = (Instant::now(), Vec::from_iter(address.to_socket_addrs()?));
    for address in addresses.iter().cycle() {
        match TcpStream::connect_timeout(address, patience) {
            Err(_) if began.elapsed() < patience => std::thread::sleep(RETRY),
            connected => return Ok(connected?),
        }
    }
    anyhow::bail!("that name has no address")
}

/// Counts one rank in, and returns the `ncclUniqueId`.
pub fn unique_id(address: (&str, u16), patience: Duration) -> Result<[u8; 128]> {
    let store = &mut connect(address, patience)?;
    store.set_read_timeout(Some(patience))?;
    ask::<8>(store, &[&[VALIDATE], &MAGIC.to_le_bytes(), &[ADD], &sized(ARRIVALS), &1i64.to_le_bytes()])?;
    ask::<1>(store, &[&[WAIT], &1u64.to_le_bytes(), &sized(UNIQUE_ID)])?;
    let length = u64::from_le_bytes(ask(store, &[&[GET], &sized(UNIQUE_ID)])?);
    ensure!(length <= MAX_PICKLE_BYTES, "it does not answer as a TCPStore does");
    let mut pickle = vec![0; length as usize];
    store.read_exact(&mut pickle)?;
    let id = pickle.windows(BYTES_OPCODE.len() + 128).find_map(|window| window.strip_prefix(&BYTES_OPCODE));
    Ok(id.context("it has no ncclUniqueId")?.try_into()?)
}
