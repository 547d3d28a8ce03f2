//! A device with two buffers, and a frame for kernels of a few lines.

use std::fmt::Debug;

use sconce_gpu_sim::{Card, Device, Error, Handle, Result, Shape};

/// The length of each buffer and of the shared `tile`, in words.
pub const WORDS: usize = 64;
pub const POISON: u32 = u32::MAX;

/// A kernel in which `%t` is the thread, and `%in`, `%out` and `%cell` point to its word of each buffer and of
/// `tile`. `%r0` is stored to `%out` at the end.
pub fn ptx(attributes: &str, body: &str) -> String {
    format!(
        ".version 8.0 .target sm_80 .address_size 64
        .extern .shared .align 16 .b8 dynamic[];
        .visible .entry planted(.param .align 8 .b8 buffers[16]) {attributes} {{
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %t, %cell, %r<16>; .reg .b64 %in, %out, %d<4>;
            .shared .align 16 .b8 tile[256];
            ld.param.v2.u64 {{%in, %out}}, [buffers]; mov.u32 %t, %tid.x; mov.u32 %r0, 0;
            mad.wide.u32 %in, %t, 4, %in; mad.wide.u32 %out, %t, 4, %out;
            mov.u32 %cell, tile; mad.lo.u32 %cell, %t, 4, %cell;
            {body}
            st.global.u32 [%out], %r0;
        }}"
    )
}

pub fn shape(blocks: u32, threads: u32) -> Shape {
    Shape { grid: [blocks, 1, 1], block: [threads, 1, 1], dynamic_shared: 0, overlaps: false }
}

pub struct Bench {
    pub device: Device,
    pub stream: Handle,
    /// Word `i` holds `100 + i`.
    pub input: u64,
    pub output: u64,
}

impl Bench {
    pub fn new() -> Self {
        Self::on("sm_89")
    }

    pub fn on(card: &str) -> Self {
        let mut device = Device::new(Card::named(card).unwrap());
        let stream = device.create_stream();
        let [input, output] = [(); 2].map(|()| device.allocate(4 * WORDS, Some(stream)).unwrap());
        let bytes: Vec<u8> = inputs(WORDS).into_iter().flat_map(u32::to_le_bytes).collect();
        device.upload(input, &bytes, stream).unwrap();
        device.synchronize(stream).unwrap();
        Self { device, stream, input, output }
    }

    /// Puts bytes in an allocation of exactly their size.
    pub fn stored(&mut self, bytes: &[u8]) -> u64 {
        let address = self.device.allocate(bytes.len(), None).unwrap();
        self.device.upload(address, bytes, self.stream).unwrap();
        address
    }

    /// Like `stored`, in mapped host memory.
    pub fn mapped(&mut self, bytes: &[u8]) -> u64 {
        let buffer = self.device.allocate_mapped(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        let host = buffer.as_ptr().addr();
        self.device.mapped_address(host).unwrap()
    }

    pub fn function(&mut self, attributes: &str, body: &str) -> Result<Handle> {
        let module = self.device.load_module(ptx(attributes, body).as_bytes())?;
        self.device.function(module, "planted")
    }

    pub fn launch(&mut self, function: Handle, shape: Shape) -> Result<()> {
        let parameters = [self.input, self.output].map(u64::to_le_bytes).concat();
        self.device.launch(function, shape, parameters, self.stream)
    }

    pub fn results(&mut self, count: usize) -> Result<Vec<u32>> {
        let mut bytes = vec![0; 4 * count];
        self.device.download(&mut bytes, self.output, self.stream)?;
        Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    }

    /// Each thread's `%r0`.
    pub fn run(&mut self, blocks: u32, threads: u32, body: &str) -> Result<Vec<u32>> {
        let function = self.function("", body)?;
        self.launch(function, shape(blocks, threads))?;
        self.results(threads as usize)
    }
}

/// One block, on a fresh bench.
pub fn run(threads: u32, body: &str) -> Result<Vec<u32>> {
    Bench::new().run(1, threads, body)
}

pub fn each(threads: u32, value: impl Fn(u32) -> u32) -> Result<Vec<u32>> {
    Ok((0..threads).map(value).collect())
}

pub fn inputs(count: usize) -> Vec<u32> {
    (100..).take(count).collect()
}

/// Bits that look random and are the same on every run.
pub fn scramble(index: usize) -> u32 {
    let spread = (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((spread ^ spread >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32
}

#[track_caller]
pub fn assert_fault<T: Debug>(result: Result<T>, cause: &str) {
    match result {
        Err(Error::Fault(message)) => assert!(message.contains(cause), "`{message}` does not say `{cause}`"),
        other => panic!("expected the fault `{cause}`, but got {other:?}"),
    }
}
