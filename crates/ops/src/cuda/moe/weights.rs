//! The experts' weights, in the layout of `moe.cuh`. Neighbours that are alike are stacked in one allocation, and a table
//! on the device says where each is. So experts may differ in their format, their width and their kind of memory.

use candle_core::{Result, bail};

use crate::abi::QuantWeight;
use crate::cuda::Cuda;
use crate::cuda::linear::pieces::{
    BAND, BandedScales, Piece, float_scales, half_bits, read_codes, row_bytes,
};
use crate::cuda::upload::{Load, Resident, address_of};
use crate::moe::stacked_shape;
use crate::plan::skinny::Code;
use crate::{ExpertShards, FP4_GROUP, Format, Precision, SCALE_BLOCK, Shard, Zeros, scale_at};

/// How many bytes of each row a quad has.
const QUAD_BYTES: usize = 64;

/// What the weights of a stack have in common.
#[derive(Clone, Copy, PartialEq)]
struct Kind {
    format: Option<Format>,
    shape: (usize, usize),
    on_host: bool,
}

struct Stored<'a> {
    kind: Kind,
    shards: &'a [Shard<'a>],
    /// The order of its inputs, as the table is to have it.
    order: Option<Vec<u32>>,
}

impl<'a> Stored<'a> {
    fn new(expert: &'a ExpertShards, is_down: bool) -> Result<Self> {
        let shards = if is_down { &expert.down } else { &expert.gate_up };
        let (format, mut order) = (shards[0].format(), shards[0].input_order()?);
        for shard in shards {
            if shard.format() != format || shard.input_order()? != order {
                bail!(
                    "on a GPU an expert's gate and up projections must be quantized alike. Pass --device cpu"
                );
            }
            if !shard.shape().0.is_multiple_of(BAND) {
                bail!("on a GPU an expert's widths must be multiples of {BAND}. Pass --device cpu");
            }
        }
        // The kernel before puts each of a down projection's inputs where its column is.
        if let Some(order) = order.as_mut().filter(|_| is_down) {
            (0..).zip(order.clone()).for_each(|(column, input)| order[input as usize] = column);
        }
        let (shape, on_host) =
            (stacked_shape(shards).unwrap_or_default(), expert.offloaded[usize::from(is_down)]);
        Ok(Self { kind: Kind { format, shape, on_host }, shards, order })
    }
}

pub struct ExpertWeights {
    /// The address of the table, which has each expert's two `QuantWeight`s.
    pub table: u64,
    /// Whether any has its columns out of order.
    pub is_permuted: bool,
    /// The size of the largest down projection.
    pub down_bytes: usize,
    _memory: Vec<Resident>,
}

impl ExpertWeights {
    pub fn new(cuda: &Cuda, all: &[Option<ExpertShards>], hidden: usize) -> Result<Self> {
        // The experts of other ranks are all this one, which is narrow enough to stay in L2. So the kernels need no branch.
        let zeros = [(2 * BAND, hidden), (hidden, BAND)].map(|shape| Zeros(cuda.precision, shape));
        let [gate_up, down] = zeros.each_ref().map(|zeros| vec![Shard::Dense(zeros)]);
        let absent =
            all.iter().any(Option::is_none).then_some(ExpertShards { gate_up, down, offloaded: [false; 2] });
        let experts = Vec::from_iter(all.iter().flatten().chain(&absent));
        let (mut entries, mut memory) = ([Vec::new(), Vec::new()], Vec::new());
        for (entries, is_down) in entries.iter_mut().zip([false, true]) {
            let stored =
                experts.iter().map(|expert| Stored::new(expert, is_down)).collect::<Result<Vec<_>>>()?;
            for stack in stored.chunk_by(|a, b| a.kind == b.kind) {
                entries.extend(upload_stack(cuda, stack, &mut memory)?);
            }
        }
        let [gate_up, down] = &entries;
        let mut present = 0..;
        let places = all
            .iter()
            .map(|expert| expert.as_ref().and_then(|_| present.next()).unwrap_or(experts.len() - 1));
        let table = Vec::from_iter(places.flat_map(|place| [gate_up[place], down[place]]));
        let on_device = cuda.uploader.upload_all(&cuda.gpu, &table)?;
        Ok(Self {
            table: address_of(&on_device),
            is_permuted: table.iter().any(|entry| entry.input_order != 0),
            down_bytes: down
                .iter()
                .map(|entry| 16 * entry.chunks as usize * entry.outputs as usize)
                .max()
                .unwrap_or(0),
            _memory: memory.into_iter().chain(on_device).collect(),
        })
    }
}

/// Returns each weight's entry of the table.
fn upload_stack(cuda: &Cuda, stack: &[Stored], memory: &mut Vec<Resident>) -> Result<Vec<QuantWeight>> {
    let (Kind { format, shape: (outputs, inputs), on_host }, uploader, gpu) =
        (stack[0].kind, &cuda.uploader, &cuda.gpu);
    let shards = stack.iter().flat_map(|stored| stored.shards);
    let pieces = Vec::from_iter(shards.map(|&part| Piece { part, rows: 0..part.shape().0, on_host }));
    let (rows, row_bytes) = (stack.len() * outputs, row_bytes(format, inputs)?);
    let load = Load { rows: rows / BAND, row_bytes: BAND * row_bytes, on_host };
    let qweight = uploader.upload(gpu, load, |bands, bytes| {
        read_codes(cuda, &pieces, BAND * bands.start..BAND * bands.end, bytes)?;
        cut_into_quads(bytes, row_bytes);
        Ok(())
    })?;
    let banded = scales(cuda, format, &pieces, (rows, inputs))?;
    let orders = Vec::from_iter(stack.iter().flat_map(|stored| stored.order.iter().flatten().copied()));
    let lists = [
        uploader.upload_all(gpu, &banded.group_scales)?,
        uploader.upload_all(gpu, &banded.zero_points)?,
        uploader.upload_all(gpu, &banded.row_scales)?,
        uploader.upload_all(gpu, &orders)?,
    ];
    let [group_scales, zero_points, row_scales, mut next_order] = lists.each_ref().map(address_of);
    let entries = Vec::from_iter(stack.iter().enumerate().map(|(index, stored)| {
        let own = |address: u64, bytes: usize| address + (bytes / stack.len() * index) as u64;
        let input_order = stored.order.as_ref().map_or(0, |order| {
            let following = next_order + size_of_val(&order[..]) as u64;
            std::mem::replace(&mut next_order, following)
        });
        QuantWeight {
            qweight: own(qweight.address, rows * row_bytes),
            group_scales: own(group_scales, size_of_val(&banded.group_scales[..])),
            zero_points: own(zero_points, banded.zero_points.len()),
            scales: own(row_scales, size_of_val(&banded.row_scales[..])),
            input_order,
            scale_stride: 0,
            outputs: outputs as i32,
            chunks: row_bytes as i32 / 16,
            group_shift: banded.group_shift as i32,
            groups: banded.groups as i32,
            code: Code::of(format) as i32,
        }
    }));
    memory.extend(lists.into_iter().flatten().chain([qweight]));
    Ok(entries)
}

/// Rearranges whole row-major bands in place.
fn cut_into_quads(bytes: &mut [u8], row_bytes: usize) {
    let mut rows = vec![0; BAND * row_bytes];
    for band in bytes.chunks_exact_mut(rows.len()) {
        rows.copy_from_slice(band);
        for (index, quad) in band.chunks_mut(BAND * QUAD_BYTES).enumerate() {
            let width = quad.len() / BAND;
            for (own, row) in quad.chunks_exact_mut(width).zip(rows.chunks_exact(row_bytes)) {
                own.copy_from_slice(&row[index * QUAD_BYTES..][..width]);
            }
        }
    }
}

fn scales(
    cuda: &Cuda,
    format: Option<Format>,
    pieces: &[Piece],
    shape @ (rows, inputs): (usize, usize),
) -> Result<BandedScales> {
    let mut banded = BandedScales::default();
    match format {
        None => {}
        Some(Format::Int(int)) => return BandedScales::of_integers(cuda, int, pieces, shape),
        Some(Format::Fp8Rows) => banded.row_scales = float_scales(pieces, inputs, 0)?,
        Some(Format::Fp8Blocks) => {
            // A scale takes in `FP8_UNIT`, so that one multiplication applies both.
            let unit = 2f32.powi(if cuda.precision == Precision::F16 { 8 } else { 120 });
            (banded.groups, banded.group_shift) = (inputs.div_ceil(SCALE_BLOCK), (SCALE_BLOCK / 16).ilog2());
            for piece in pieces {
                let source = piece.part.quantized()?;
                let own = source.scales()?;
                for row in piece.rows.clone().step_by(BAND) {
                    let factor = |input| half_bits(cuda.precision, unit * scale_at(source, &own, row, input));
                    banded.group_scales.extend((0..inputs).step_by(SCALE_BLOCK).map(factor));
                }
            }
        }
        Some(Format::Nvfp4) => {
            // A chunk's two scales stand as one.
            (banded.groups, banded.row_scales) = (inputs / FP4_GROUP / 2, float_scales(pieces, inputs, 0)?);
            banded.group_scales.reserve_exact(rows * banded.groups);
            for piece in pieces {
                let mut stored = vec![0u16; piece.rows.len() * banded.groups];
                piece
                    .part
                    .quantized()?
                    .read_group_scales(piece.rows.clone(), bytemuck::cast_slice_mut(&mut stored))?;
                for band in stored.chunks(BAND * banded.groups) {
                    let column = |group: usize| {
                        std::array::from_fn::<_, BAND, _>(|row| band[row * banded.groups + group])
                    };
                    banded.group_scales.extend((0..banded.groups).flat_map(column));
                }
            }
        }
    }
    Ok(banded)
}
