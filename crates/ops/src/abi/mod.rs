//! The one source of what the host and the kernels share. The build writes it out as `abi.cuh`.
//!
//! A pointer names its C++ type, and is a device address on this side.
#![allow(dead_code, reason = "only `cuda` uses most of it, and only the build the header")]

#[macro_use]
mod macros;

use bytemuck::{Pod, Zeroable};

/// A `u64` among words, which have only half its alignment.
pub type U64 = [u32; 2];

kernel_abi! {
    /// Tokens in a page of the cache.
    const PAGE_TOKENS = 16;
    /// What a partial result of attention has beyond its outputs.
    const PARTIAL_EXTRA = 4;
    /// A block of attention makes at most these many of a head's outputs, or its registers would not hold them.
    const VALUE_SLICE = 256;
    /// Of shared memory, for each warp of decode attention.
    const DECODE_WARP_BYTES = 16 << 10;
    /// A row of logits is cut into at most these many groups, whose maxima the sampler keeps.
    const LOGIT_GROUPS = 1024;
    /// The most modules in a weight with adapters.
    const LORA_PARTS = 4;
    /// Of a block that applies adapters.
    const LORA_ROWS = 16;
    const LORA_THREADS = 256;
    /// Of a recurrent head.
    const DELTA_DIM = 128;
    /// A recurrent state is cut into cells of 16 rows of one head.
    const CELL_BYTES = 16 * DELTA_DIM * 4;
    const HISTORIES_PER_CELL = 3;
    /// The most that a span has in `delta_step`.
    const DELTA_STEP_ROWS = 16;
    /// The most that a block of `delta_prepare` takes.
    const DELTA_TILE_ROWS = 64;
    /// For each head.
    const DELTA_SCAN_BLOCKS = 2;
    const FP8_GEMM_SHARED_BYTES = 96 << 10;
    /// The most that its pipeline has.
    const SKINNY_GEMM_STAGES = 8;
    /// Of its largest tile.
    const SKINNY_GEMM_TILE_SUMS = 64 * 128;
    /// The most tokens that a block of `moe_tiles` takes, and its outputs.
    const MOE_TILE_ROWS = 64;
    const MOE_TILE_OUTPUTS = 128;
    const MOE_TILE_SHARED_BYTES = 48 << 10;
    /// Of a block of `moe_decode`. Each routes one row, so it takes no more rows.
    const MOE_DECODE_WARPS = 8;
    /// A bit of a sampled token that stays on the device: the batch's next row has that token, so a draft there is right.
    const DRAFT_IS_RIGHT = 1 << 30;
    ;

    #[derive(Zeroable)]
    struct GemmOut {
        first: *mut void,
        /// May be null.
        bias: *const float,
        rows: i32,
        stride: i32,
        is_f32: i32,
        unused: i32,
    }

    /// A matrix of codes. It is row-major, unless it is an expert's.
    #[derive(Pod, Zeroable)]
    struct QuantWeight {
        qweight: *const uint4,
        /// For integers, 16 bits each, as `[outputs / 8][groups][8]`. `quant.cuh` and `moe.cuh` have the others.
        group_scales: *const uint4,
        /// A byte for each of those, or null if all are the middle code.
        zero_points: *const uint2,
        /// One for each row, or null; or, if `scale_stride` is not 0, one for each block of 128x128, with that many to a row
        /// of blocks.
        scales: *const float,
        /// The input that each column stands for, or null.
        input_order: *const u32,
        scale_stride: i32,
        outputs: i32,
        /// A row's length in 16-byte accesses.
        chunks: i32,
        /// A group has `1 << group_shift` of those.
        group_shift: i32,
        groups: i32,
        /// A `Code`, as a number.
        code: i32,
    }

    /// Partial sums of the squares of each row.
    #[derive(Zeroable)]
    struct Squares {
        /// `[rows][parts]`, or null.
        sums: *mut float,
        parts: i32,
        eps: f32,
        /// What the rows have been divided by, so that they cannot overflow F16 before their norm.
        max_weight: f32,
        unused: i32,
    }

    /// What a GEMM does of the next norm, if it has a `weight`: its product plus `residual`, which may be null, goes to
    /// `sum`, and its target gets that times the weight.
    #[derive(Zeroable)]
    struct NormEpilogue {
        weight: *const float,
        residual: *const u16,
        sum: *mut u16,
        squares: Squares,
    }

    /// Finishes a norm that a GEMM's epilogue has begun, and does for its result what that epilogue does for the next norm.
    #[derive(Zeroable)]
    struct PostNormArgs {
        /// The GEMM's target, which is overwritten. Null if there is no such norm.
        x: *mut uint4,
        x_squares: Squares,
        next: NormEpilogue,
        chunks: i32,
        /// Multiplies the sum with the residual.
        scale: f32,
    }

    /// A segment of a weight, and how the blocks share it out. A 16-bit one has no scales.
    #[derive(Zeroable)]
    struct GemmPart {
        weight: QuantWeight,
        /// Its first column of the result.
        first_output: i32,
        blocks: i32,
        /// Of the steps of all tiles, one after another.
        steps_per_block: i32,
        stages: i32,
    }

    #[derive(Zeroable)]
    struct SkinnyGemmArgs {
        main: GemmPart,
        /// A 16-bit segment after a quantized one. It may have no blocks.
        tail: GemmPart,
        target: GemmOut,
        x: *const uint4,
        /// If `x` still has to be divided by its root mean square.
        x_squares: Squares,
        /// Two tiles for each block.
        partials: *mut float2,
        /// One for each block, and three more.
        counters: *mut u32,
        norm: NormEpilogue,
        /// For the last blocks to finish.
        post_norm: PostNormArgs,
        /// As in `GateArgs`, if the target gets the gated activation of the product. Otherwise 0.
        linear: f32,
        cubic: f32,
        /// How many more steps than its stages a block asks L2 for, before it waits.
        prefetched_steps: i32,
    }

    /// One of a row's experts.
    struct MoeChoice {
        expert: i32,
        weight: f32,
    }

    /// Choices of one expert. None, if it only pads a launch.
    struct MoeTile {
        expert: i32,
        /// A place in `sorted`.
        first: i32,
        count: i32,
    }

    #[derive(Zeroable)]
    struct MoeArgs {
        /// For each expert, its gate and up projections and its down projection.
        weights: *const QuantWeight,
        /// The router's, which like `x` may still have to be divided by the root mean square.
        logits: *const float,
        /// As in `ExpertVectors`. Each may be null.
        router_bias: *const float,
        gate_up_bias: *const float2,
        down_bias: *const float,
        expert_scales: *const float,
        x: *const uint4,
        x_squares: Squares,
        /// How many rows are not padding, or null for all.
        live_rows: *const int,
        /// `[rows][choices]`. A choice is known by its place here.
        choices: *mut MoeChoice,
        tiles: *mut MoeTile,
        /// `[experts][rows]`: the choices of each expert, in any order.
        sorted: *mut int,
        /// `[rows][arrival_stride]`: how many of a row's results are there, for each block of outputs.
        arrivals: *mut u32,
        row_scales: *mut float,
        /// One for the blocks, and one for each expert.
        counters: *mut u32,
        /// For each choice, the activations within its expert and those after it.
        inner: *mut u16,
        results: *mut u16,
        out: *mut u16,
        norm: NormEpilogue,
        rows: i32,
        hidden: i32,
        inner_stride: i32,
        logit_stride: i32,
        arrival_stride: i32,
        /// Without the shared one.
        experts: i32,
        top_k: i32,
        /// One more than `top_k` with a shared expert.
        choices_per_row: i32,
        renormalize: i32,
        /// As in `GateArgs`.
        linear: f32,
        cubic: f32,
        /// Of a clamped SwiGLU, or 0.
        limit: f32,
        max_tiles: i32,
        /// Which of an expert's two weights this launch takes.
        is_down: i32,
        /// Whether `results` has each choice's `x`, in the order of its expert's columns.
        is_permuted: i32,
        /// Of `moe_decode`, that share a strip of outputs.
        strip_warps: i32,
        /// Whether `moe_decode` asks L2 for the down projections as it takes the others.
        prefetches: i32,
    }

    struct PermuteArgs {
        x: *const u16,
        order: *const u32,
        out: *mut u16,
        width: i32,
    }

    struct DequantizeArgs {
        weight: QuantWeight,
        out: *mut uint4,
        first_row: i32,
        /// In a row.
        octets: i32,
    }

    struct Fp8Args {
        weight: QuantWeight,
        target: GemmOut,
        x: *const uint4,
        x_scales: *const float,
        /// From one step's to the next, or 0 if a row has one.
        x_scale_stride: i32,
    }

    struct AddNormArgs {
        x: *const uint4,
        /// May be null.
        residual: *const uint4,
        weight: *const float4,
        normed: *mut uint4,
        sum: *mut uint4,
        chunks: i32,
        eps: f32,
    }

    struct GateArgs {
        gate_up: *const uint4,
        out: *mut uint4,
        chunks: i32,
        /// Both activations are x * sigmoid(linear * x + cubic * x^3).
        linear: f32,
        cubic: f32,
    }

    struct HeadGateArgs {
        x: *const uint4,
        /// Each head's gate follows its query.
        projected: *const uint4,
        out: *mut uint4,
        chunks: i32,
        projected_chunks: i32,
        head_chunks: i32,
    }

    struct ConcatArgs {
        left: *const uint4,
        right: *const uint4,
        out: *mut uint4,
        left_chunks: i32,
        right_chunks: i32,
    }

    struct PointwiseArgs {
        x: *const uint4,
        /// May be null.
        added: *const uint4,
        out: *mut uint4,
        chunks: i32,
        scale: f32,
        min: f32,
        max: f32,
    }

    struct PerLayerArgs {
        gates: *const uint4,
        /// Both from the layer's first column on.
        embedded: *const uint4,
        projected: *const uint4,
        weight: *const float4,
        out: *mut uint4,
        chunks: i32,
        input_chunks: i32,
        eps: f32,
        /// As in `GateArgs`.
        linear: f32,
        cubic: f32,
    }

    struct SoftcapArgs {
        logits: *mut float,
        width: i32,
        cap: f32,
    }

    struct BiasArgs {
        bias: *const float4,
        out: *mut uint4,
        chunks: i32,
    }

    struct EmbeddingArgs {
        table: *const uint4,
        ids: *const u32,
        out: *mut uint4,
        chunks: i32,
        scale: f32,
        /// The ids that this table has. Another launch does the others.
        first_id: u32,
        id_count: u32,
        /// Whether the other ids get zeros.
        clears: u32,
        unused: u32,
    }

    struct JoinArgs {
        /// `[ranks][rows][own_words]`.
        gathered: *const u32,
        /// `[rows][words]`.
        out: *mut u32,
        own_words: i32,
        words: i32,
    }

    struct BestLogitArgs {
        logits: *const float,
        /// The token of each column, or null if they count up from `first_id`.
        ids: *const u32,
        out: *mut float4,
        stride: i32,
        count: i32,
        first_id: u32,
        unused: u32,
    }

    struct SpreadArgs {
        best: *const float4,
        out: *mut float,
        candidates: i32,
        vocabulary: i32,
    }

    struct BlockCopyArgs {
        /// `[layers][blocks][page_chunks]`.
        device: *mut uint4,
        /// `[blocks][layers][page_chunks]`.
        host: *mut uint4,
        /// A ring of blocks on the device, each with its block on the host.
        pairs: *const uint2,
        layer_chunks: U64,
        ring: u32,
        first: u32,
        count: u32,
        layers: u32,
        page_chunks: u32,
        to_host: u32,
    }

    struct CosSinArgs {
        /// Three for each row.
        positions: *const u32,
        frequencies: *const float,
        axes: *const u32,
        out: *mut float,
        count: i32,
        magnitude: f32,
    }

    /// The first words of a step's inputs. It has the place and the length of three lists among them.
    #[derive(Pod, Zeroable)]
    struct Patches {
        /// Each is a place and its new word.
        changes: u32,
        change_count: u32,
        /// Room for the first tokens that the step before has sampled.
        sampled: u32,
        sampled_count: u32,
        choices: u32,
        choice_count: u32,
    }

    /// A word that depends on how many of a sequence's drafts the step before accepts.
    #[derive(Pod, Zeroable)]
    struct WordChoice {
        at: u32,
        /// The place of its value if none is accepted. The others follow.
        values: u32,
        /// The sequence's first sample in that step, and its number of drafts there.
        sample: u32,
        drafts: u32,
    }

    struct PatchArgs {
        /// They begin with [`Patches`].
        words: *mut u32,
        sampled_id: *const int,
    }

    struct FeedArgs {
        tokens: *mut int,
        sampled_id: *const int,
        count: i32,
    }

    struct ActQuantOut {
        values: *mut void,
        /// For FP8 they are F32: `[rows]`, or `[width / 128][padded_rows]`. For FP4 they are FP8, in tiles.
        scales: *mut void,
        /// A `Format`, as a number.
        span: i32,
        padded_rows: i32,
        global_scale: f32,
        chunks: i32,
    }

    struct QuantizeArgs {
        source: *const uint4,
        to: ActQuantOut,
    }

    struct AddNormQuantArgs {
        source: AddNormArgs,
        to: ActQuantOut,
    }

    struct GateQuantArgs {
        source: GateArgs,
        to: ActQuantOut,
    }

    struct LayerNormArgs {
        x: *const uint4,
        residual: *const uint4,
        weight: *const float4,
        bias: *const float4,
        normed: *mut uint4,
        sum: *mut uint4,
        chunks: i32,
        eps: f32,
    }

    struct GeluArgs {
        x: *mut uint4,
        chunks: i32,
        /// The form with tanh is x * sigmoid(linear * x + cubic * x^3). They are 0 for the one with erf.
        linear: f32,
        cubic: f32,
    }

    struct LoraArgs {
        x: *const uint4,
        y: *mut u16,
        /// For each row, its slot plus 1, or 0.
        adapters: *const u32,
        /// By slot, part, rank and input.
        a: *const uint4,
        /// By slot, part, rank and output. Each part has room for `max_rank`.
        b: *const u16,
        /// By slot and part.
        ranks: *const float,
        /// Of each part's outputs.
        ends: *const u32,
        /// By row, part and rank.
        shrunk: *mut uint4,
        rows: i32,
        /// Of a row of `x`, in 16 bytes.
        chunks: i32,
        width: i32,
        parts: i32,
        max_rank: i32,
        outputs: i32,
    }

    struct InterpolateArgs {
        table: *const float4,
        positions: *const u32,
        out: *mut uint4,
        chunks: i32,
        side: i32,
        /// The table's rows from one line of the grid to the next.
        step_down: f32,
        step_across: f32,
    }

    /// Consecutive queries of one sequence. None at all, if they only pad a graph's launch.
    #[derive(Debug, Pod, Zeroable)]
    struct Queries {
        /// The row in the batch of the token that query 0 belongs to.
        first_row: i32,
        begin: i32,
        count: i32,
        /// Where their partial results begin, or -1.
        partial: i32,
    }

    #[derive(Debug, Pod, Zeroable)]
    struct Tile {
        queries: Queries,
        /// Of the token at first_row.
        position: i32,
        /// Where the sequence's page 0 is, or would be, in `tables`.
        table: i32,
        key_begin: i32,
        key_end: i32,
        /// Its queries see the keys up to here, even those after their own.
        least_end: i32,
        /// Its index, if the results are partial.
        merge: i32,
    }

    #[derive(Debug, Pod, Zeroable)]
    struct Merge {
        queries: Queries,
        parts: i32,
    }

    #[derive(Zeroable)]
    struct CacheWriteArgs {
        qkv: *const uint4,
        cos_sin: *const float2,
        /// Both are null without a norm.
        query_weight: *const float2,
        key_weight: *const float2,
        /// For each row its block, and its slot in the page or -1 if the row is padding.
        slot_mapping: *const int2,
        queries: *mut uint4,
        cache: *mut uint4,
        heads: i32,
        kv_heads: i32,
        head_chunks: i32,
        /// The power of two from `head_chunks` up.
        head_lanes: i32,
        /// In heads: 2 where a gate follows each query.
        query_stride: i32,
        /// A `Projected`, as a number.
        kv_sets: i32,
        norms_values: i32,
        cosine_pairs: i32,
        query_eps: f32,
        key_eps: f32,
        /// What an FP8 cache holds is divided by these. They are 0 for a 16-bit one.
        key_scale: f32,
        value_scale: f32,
        page_rows: i32,
    }

    struct AttentionArgs {
        /// Zeros, unless the decode kernel is to do that work too.
        write: CacheWriteArgs,
        queries: *const u16,
        cache: *const char,
        tiles: *const Tile,
        merges: *const Merge,
        /// One for each merge, KV head and slice of values.
        counters: *mut u32,
        tables: *const u32,
        out: *mut u16,
        partials: *mut float,
        /// One for each query head, or null.
        sinks: *const float,
        kv_heads: i32,
        group: i32,
        head_dim: i32,
        window: i32,
        /// Times log2(e), and the scale of FP8 keys.
        scale: f32,
        value_scale: f32,
        /// No query sees those before it.
        first_key: i32,
        /// From one block's page to the next, in rows of `head_dim`.
        page_rows: i32,
        tile_count: i32,
        /// Of one wait for an `mbarrier`, or 0 for no limit.
        max_polls: u32,
    }

    /// One sequence's rows. None, if it only pads a graph's launch.
    #[derive(Debug, Pod, Zeroable)]
    struct StateSpan {
        first_row: i32,
        rows: i32,
        /// The table of the state to start from, or -1 for zeros. Tables and stops are places in `words`.
        source: i32,
        writes: i32,
        stop_count: i32,
    }

    struct States {
        runs: *const StateSpan,
        words: *const int,
        cache: *mut char,
        /// Of the cache, in which a block has one page for each layer.
        layer_bytes: u64,
        page_bytes: i32,
        cells_per_page: i32,
        cells_per_block: i32,
        first_cell: i32,
    }

    /// Rows of a run with no stop among them. None, if it only pads a graph's launch.
    #[derive(Debug, Pod, Zeroable)]
    struct DeltaTile {
        run: i32,
        begin: i32,
        rows: i32,
    }

    struct DeltaArgs {
        /// Each row has all queries, keys, values, output gates, strengths and decay inputs.
        projected: *const u16,
        /// `[TAPS][channels]`
        conv_weight: *const float4,
        a_log: *const float,
        dt_bias: *const float,
        norm_weight: *const float4,
        out: *mut uint2,
        states: States,
        tiles: *const DeltaTile,
        /// What `delta_prepare` leaves of each row, besides its values.
        prepared: *mut uint4,
        /// For each run and head that `delta_step` splits: room for its rows, and a counter.
        reads: *mut float4,
        counters: *mut u32,
        prepared_chunks: i32,
        key_heads: i32,
        value_heads: i32,
        eps: f32,
    }

    struct ShiftArgs {
        x: *const uint4,
        out: *mut uint4,
        states: States,
        chunks: i32,
    }

    /// `mask`, `grammar`, `edits`, `history`, `listed`, `fed`, `accepted` and `draft` are places in `words`.
    #[derive(Debug, Pod, Zeroable)]
    struct DeviceSampleRow {
        /// A fraction of 2^64.
        uniform: U64,
        row: i32,
        /// The token to score, or NONE to choose one.
        given: i32,
        /// Where to keep the choice for the next step.
        sampled_id: i32,
        /// A bit for each allowed token, or NONE.
        mask: i32,
        edits: i32,
        edit_count: i32,
        repetition: f32,
        /// 0 is greedy.
        temperature: f32,
        log_min_p: f32,
        /// Or NONE.
        top_k: i32,
        top_p: f32,
        /// NONE for no scores at all.
        alternatives: i32,
        /// The ids of the alternatives, or NONE for the best.
        listed: i32,
        processed: i32,
        /// A place in `results`.
        sampled: i32,
        /// Like `mask`, but raw scores reflect it too.
        grammar: i32,
        frequency: f32,
        presence: f32,
        /// The output's last tokens, which the edits and the history do not count yet.
        fed: i32,
        fed_count: i32,
        /// More such tokens: the drafts that the step before has accepted.
        accepted: i32,
        accepted_count: i32,
        /// Tokens to penalize. A token's edit, if it has one, replaces its entry.
        history: i32,
        history_count: i32,
        /// The token of the batch's next row, or NONE.
        draft: i32,
        /// 0 in padding.
        live: i32,
    }

    /// No token has more than one.
    #[derive(Debug, Pod, Zeroable)]
    struct Edit {
        token: u32,
        bias: f32,
        /// As in `HistoryEntry`.
        uses: u32,
    }

    #[derive(Debug, Pod, Zeroable)]
    struct HistoryEntry {
        token: u32,
        /// 1 if it is in the prompt, and 2 for each time that it is in the output.
        uses: u32,
    }

    /// The alternatives follow it, in no order.
    #[derive(Debug, Pod, Zeroable)]
    struct DeviceSampledToken {
        total_mass: U64,
        /// Or why there is none.
        token: i32,
        logit: f32,
        best: f32,
        rank: u32,
    }

    struct SampleArgs {
        logits: *const float,
        /// As many rows as there are sample rows.
        work: *mut float,
        sample_rows: *const DeviceSampleRow,
        words: *const u32,
        results: *mut u32,
        sampled_id: *mut int,
        /// For each row and group, the best key of its logits and that of its `work`.
        maxima: *mut ulonglong2,
        /// One for each row.
        counters: *mut u32,
        vocabulary: i32,
        /// In tokens.
        group_size: i32,
    }
}
