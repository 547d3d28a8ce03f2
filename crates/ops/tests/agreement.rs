//! Holds each fast form to the reference: the CPU's on every instruction set that this processor has, or with the
//! `cuda` feature the GPU's in both of its types.

use candle_core::Tensor;
use sconce_ops::Precision::{Bf16, F16, F32, Fp8};
use sconce_ops::selftest::*;
use sconce_ops::*;

#[cfg(not(feature = "cuda"))]
fn test_backends() -> Vec<(String, TestBackend)> {
    let form = |isa: Isa, threads| {
        (format!("{} x{threads}", isa.name()), TestBackend::Cpu(Cpu::new(isa, threads).unwrap()))
    };
    Isa::available().into_iter().flat_map(|isa| [form(isa, 1), form(isa, 3)]).collect()
}

#[cfg(feature = "cuda")]
fn test_backends() -> Vec<(String, TestBackend)> {
    let gpu = cuda::Gpu::open(0).unwrap();
    [Bf16, F16]
        .map(|precision| {
            (precision.name().into(), TestBackend::Gpu(gpu.clone(), precision, Default::default()))
        })
        .into()
}

/// The GPU takes only widths that are multiples of 8.
const ANY_WIDTH: bool = cfg!(not(feature = "cuda"));

fn agree(case: &dyn Case) {
    for (name, tested) in test_backends() {
        let finding = judge(case, &tested).unwrap();
        assert!(finding.passed(), "{case:?} on {name}: {finding:?}");
    }
}

#[cfg(not(feature = "cuda"))]
fn cpu_bits(case: &dyn Case, isa: Isa, threads: usize) -> Vec<u32> {
    let cpu = Cpu::new(isa, threads).unwrap();
    TestRun::run(case, &cpu, None).unwrap().elements.into_iter().map(f32::to_bits).collect()
}

#[test]
fn the_self_tests_pass() {
    self_tests().iter().for_each(|case| agree(case.as_ref()));
}

#[cfg(feature = "cuda")]
#[test]
fn each_kernel_s_work_can_be_done_without_it() {
    use cuda::Path::*;

    let gpu = cuda::Gpu::open(0).unwrap();
    let linear = Linear {
        stored: [Bf16; 2],
        outputs: [130, 22],
        inputs: 264,
        offloaded_rows: 128,
        rows: &[1, 2, 8, 9, 30, 70],
    };
    let quantized = Format::ALL.map(|format| QuantLinear {
        dense_outputs: 8,
        inputs: 288,
        ..QuantLinear::unrounded(format)
    });
    let long = Attention { context: &[1100, 0], steps: &[&[40, 3], &[1, 1], &[4, 20]], ..Attention::PLAIN };
    let windowed = Attention { window: Some(40), ..Attention::PLAIN };
    let fused = FusedGemm::small(None);
    let experts = Experts::small(None);
    let cases: [(&[_], Vec<&dyn Case>); 6] = [
        (&[MoeDecode, Fusion], vec![&experts]),
        (&[Fusion, DependentLaunch], vec![&fused, &windowed]),
        (&[SkinnyGemm, Cublas], vec![&linear, &quantized[0]]),
        (&[QuantizedGemm, Dequantize], quantized.iter().map(|case| case as _).collect()),
        (
            &[DecodeAttention, PrefillAttention, WgmmaAttention, SplitKv],
            vec![&long, &windowed, &Attention::TOWER],
        ),
        (&[DeltaStep, DeltaChunks], vec![&Delta::PLAIN]),
    ];
    for (paths, cases) in cases {
        for (path, case) in paths.iter().flat_map(|path| cases.iter().map(move |case| (path, case))) {
            let tested = TestBackend::Gpu(gpu.clone(), F16, cuda::Paths::default().without(*path).unwrap());
            let finding = judge(*case, &tested).unwrap();
            assert!(finding.passed(), "{case:?} without {path:?}: {finding:?}");
        }
    }
}

#[cfg(feature = "cuda")]
#[test]
fn every_choice_among_kernels_gives_the_same_results() {
    let gpu = cuda::Gpu::open(0).unwrap();
    let fused = Vec::from_iter(
        all_formats().map(|format| FusedGemm { rows: &[1, 16, 17, 64], ..FusedGemm::small(format) }),
    );
    let others: [&dyn Case; 2] = [&Delta::PLAIN, &Attention::PLAIN];
    for choices in ["gemm=16/32/64/library,attention=mma,delta=whole", "gemm=library/64/library/64"] {
        let paths = cuda::Paths::default().choosing(choices.parse().unwrap());
        for case in fused.iter().map(|case| case as _).chain(others) {
            let finding = judge(case, &TestBackend::Gpu(gpu.clone(), Bf16, paths)).unwrap();
            assert!(finding.passed(), "{case:?} with {choices}: {finding:?}");
        }
    }
}

#[test]
fn gemms_with_the_norm_the_residual_and_the_activation_in_their_epilogues() {
    for format in all_formats() {
        agree(&FusedGemm { rows: &[1, 3, 8, 9, 16, 17, 32, 33, 64, 65], ..FusedGemm::small(format) });
        // Blocks share tiles, and the last tile is ragged.
        agree(&FusedGemm { format, hidden: 1056, inner: 1152, rows: &[1, 12, 30, 50] });
    }
}

#[test]
fn a_residual_near_f16_s_limit_does_not_overflow_with_its_norm_s_weight() {
    let (dummy, mut results) = (DummyWeights::new(F16).shaped((32, 32)), Vec::new());
    let backends = test_backends().into_iter().map(|(_, tested)| tested.backend(TestLimits::MIN).unwrap());
    for backend in [Box::new(Reference) as Box<dyn Backend>].into_iter().chain(backends) {
        let weight = backend.linear_weight(&[Shard::Dense(&dummy)], 0).unwrap();
        let row = |value: f32| {
            let host = Tensor::new(&[[value; 32]], &candle_core::Device::Cpu).unwrap();
            Activation::from(
                host.to_dtype(backend.precision().dtype()).unwrap().to_device(backend.device()).unwrap(),
            )
        };
        let norm = Norm { weight: &Tensor::new(&[9f32; 32], backend.device()).unwrap(), eps: 1e-6 };
        let next = Prologue::AddNorm { residual: &mut Some(row(49152.0)), norm, max_weight: 9.0 };
        let normed = weight.gemm_before(&*backend, row(0.0).into(), None, next).unwrap();
        let product = weight.gemm(&*backend, normed, Epilogue::default()).unwrap();
        results.push(
            backend
                .download(&product)
                .unwrap()
                .to_dtype(F32.dtype())
                .unwrap()
                .to_vec2::<f32>()
                .unwrap()
                .remove(0),
        );
    }
    for got in &results {
        assert!(got.iter().zip(&results[0]).all(|(got, expected)| (got - expected).abs() < 0.02), "{got:?}");
    }
}

#[test]
fn linear_and_gather() {
    let rows = &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 97, 200];
    for stored in [[Bf16, Bf16], [F16, F16], [F32, F32], [Bf16, F16]] {
        for (outputs, inputs) in
            [([32, 64], 64), ([5, 67], 40), ([5, 70], 37), ([1, 1], 1), ([130, 200], 100)]
        {
            if ANY_WIDTH || inputs % 8 == 0 {
                agree(&Linear { stored, outputs, inputs, offloaded_rows: 0, rows });
            }
        }
    }
}

#[test]
fn linear_with_real_widths_and_an_odd_vocabulary() {
    for (outputs, inputs) in [([20, 13], 3584), ([16, 1], 18944), ([700, 301], 8)] {
        agree(&Linear { stored: [Bf16; 2], outputs, inputs, offloaded_rows: 300, rows: &[1, 7, 9] });
    }
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_row_s_product_is_bit_identical_however_its_batch_cuts_a_long_weight() {
    use candle_core::{Device, Tensor};
    use sconce_ops::{Backend, DummyWeights, QuantizedNoise, Shard};

    let (shape, mut rng) = ((70, 2224), fastrand::Rng::with_seed(1));
    let x = Tensor::from_iter((0..100 * shape.1).map(|_| rng.f32() - 0.5), &Device::Cpu).unwrap();
    let (x, dense) = (x.reshape((100, shape.1)).unwrap(), DummyWeights::new(Bf16).shaped(shape));
    let quantized = Format::ALL.map(|format| QuantizedNoise::new(format, shape, false));
    for part in quantized.iter().map(|quantized| Shard::Quantized(quantized)).chain([Shard::Dense(&dense)]) {
        for isa in Isa::available() {
            let weight = Cpu::new(isa, 2).unwrap().linear_weight(&[part], 0).unwrap();
            let product = |rows| {
                Reference
                    .download(&weight.linear(&x.narrow(0, 0, rows).unwrap().into(), None).unwrap())
                    .unwrap()
                    .to_vec2::<f32>()
                    .unwrap()
            };
            let all = product(100);
            for rows in 1..=14 {
                assert!(product(rows) == all[..rows], "{rows} rows of {:?} on {isa:?}", part.format());
            }
        }
    }
}

#[test]
fn a_weight_is_whole_when_it_takes_several_slices_to_load() {
    agree(&Linear {
        stored: [Bf16, F32],
        outputs: [1101, 3],
        inputs: 8192,
        offloaded_rows: 1024,
        rows: &[9],
    });
}

#[test]
fn quantized_weights_with_ragged_edges_mixed_parts_and_offloaded_rows() {
    let rows = &[1, 2, 8, 9, 16, 18, 32, 33, 64, 65, 130, 257];
    for format in Format::ALL {
        let plain = QuantLinear { rows, inputs: 288, ..QuantLinear::unrounded(format) };
        agree(&QuantLinear { outputs: [50, 133], dense_outputs: 9, ..plain });
        agree(&QuantLinear { outputs: [256, 8], offloaded_rows: 130, inputs: 32, ..plain });
    }
}

#[test]
fn integers_in_activation_order() {
    for format in Format::ALL.into_iter().filter(|format| matches!(format, Format::Int(_))) {
        let plain = QuantLinear { inputs: 160, rows: &[1, 70, 600], ..QuantLinear::unrounded(format) };
        agree(&QuantLinear { is_shuffled: true, dense_outputs: 8, ..plain });
        agree(&Experts { is_shuffled: true, rows: &[1, 70], ..Experts::small(Some(format)) });
    }
}

#[test]
fn experts_in_every_format_at_the_edges_of_their_tiles() {
    for format in all_formats() {
        let small = Experts::small(format);
        agree(&Experts { rows: &[2, 8, 9, 33, 65, 130], offloaded: 2, ..small });
        let routing = Routing {
            renormalize: false,
            has_shared_expert: false,
            act_fn: ActFn::GeluTanh,
            ..small.routing
        };
        agree(&Experts { routing, hidden: 1056, inner: 288, rows: &[1, 7, 11], ..small });
    }
}

#[test]
fn routing_among_as_many_experts_as_there_may_be() {
    let small = Experts { hidden: 40, inner: 8, shared_inner: 24, rows: &[1, 8, 21], ..Experts::small(None) };
    for (experts, top_k, renormalize) in
        [(1, 1, true), (256, 8, true), (257, 10, false), (Routing::MAX_EXPERTS, Routing::MAX_TOP_K, false)]
    {
        agree(&Experts { routing: Routing { experts, top_k, renormalize, ..small.routing }, ..small });
    }
}

#[cfg(feature = "cuda")]
#[test]
fn an_operation_with_only_a_candle_body_runs_outside_graphs() {
    let limits = TestLimits { rows: 2, vocabulary: 8, graphs: true, ..TestLimits::MIN };
    let backend = test_backends().remove(0).1.backend(limits).unwrap();
    let table = backend.linear_weight(&[Shard::Dense(&DummyWeights::new(Bf16).shaped((8, 8)))], 0).unwrap();
    let groups = vec![vec![Span { start: 0, rows: 1, table: &[0] }]];
    let batch =
        Batch { tokens: vec![InputToken::Known(1)], groups, logits_indices: vec![0], ..Batch::default() };
    for on_host in [false, true] {
        let forward = &|_, inputs: Inputs| {
            let x = table.embedding(&inputs.tokens, 0, 1.0)?;
            if on_host {
                op::select(&*backend, &x, &inputs.logits_indices)
            } else {
                backend.select(&x, &inputs.logits_indices)
            }
        };
        let mut runner = sampler(&*backend).unwrap();
        runner
            .warm_up(Stage::Main, Networks { forward, logits: &|_, hidden, _| table.logits(hidden) })
            .unwrap();
        assert_eq!(runner.replay(&batch, None).unwrap().is_none(), on_host);
    }
}

/// The inputs of Qwen3.5-27B's projections.
const REAL_INPUTS: [usize; 3] = [5120, 6144, 17408];

#[test]
fn quantized_weights_with_real_widths() {
    for (format, inputs) in
        Format::ALL.into_iter().flat_map(|format| REAL_INPUTS.map(|inputs| (format, inputs)))
    {
        agree(&QuantLinear {
            outputs: [128, 128],
            inputs,
            rows: &[3, 16, 20, 40, 257],
            ..QuantLinear::unrounded(format)
        });
    }
}

#[cfg(feature = "cuda")]
#[test]
fn every_narrow_arithmetic_that_the_card_has() {
    let gpu = cuda::Gpu::open(0).unwrap();
    for format in Format::FLOATS {
        let small = QuantLinear::with_act_quant(format);
        let ragged = QuantLinear {
            outputs: [128, 48],
            inputs: 128,
            offloaded_rows: 128,
            rows: &[67, 128, 1030],
            ..small
        };
        let real = REAL_INPUTS
            .map(|inputs| (Bf16, QuantLinear { outputs: [128, 128], inputs, rows: &[66], ..small }));
        for path in cuda::Native::possible(&gpu.card, format) {
            for (precision, case) in [(F16, small), (F16, ragged)].into_iter().chain(real) {
                let tested = TestBackend::Gpu(gpu.clone(), precision, cuda::Paths::only(format, path));
                let finding = judge(&case, &tested).unwrap();
                assert!(finding.passed(), "{case:?} by {path:?}: {finding:?}");
            }
        }
    }
}

#[test]
fn attention_over_an_fp8_cache() {
    for head_dim in [40, 128, 256] {
        let steps: &[&[usize]] = &[&[1, 30, 1], &[1, 1, 4]];
        agree(&Attention { precision: Fp8, head_dim, rotated: 8, context: &[0, 17, 700], steps, ..PLAIN });
    }
}

#[test]
fn norms_activations_and_rotations() {
    for (rows, width) in [(1, 6), (1, 16), (3, 576), (150, 250), (150, 80), (2, 5120), (1, 16384)] {
        if ANY_WIDTH || width % 16 == 0 {
            agree(&Rowwise { rows, width });
        }
    }
}

const PLAIN: Attention = Attention::PLAIN;
const HEADS: [Attention; 8] = [
    PLAIN,
    Attention { group: 7, kv_heads: 1, head_dim: 32, rotated: 32, precision: Bf16, ..PLAIN },
    Attention { group: 1, head_dim: 20, rotated: 20, precision: F16, ..PLAIN },
    Attention { group: 2, kv_heads: 1, head_dim: 128, rotated: 32, normed: true, ..PLAIN },
    Attention { group: 20, kv_heads: 1, head_dim: 16, rotated: 16, window: Some(24), ..PLAIN },
    Attention { group: 1, window: Some(1), ..PLAIN },
    Attention { kv_heads: 1, window: Some(270), precision: Bf16, ..PLAIN },
    Attention { group: 1, kv_heads: 1, head_dim: 96, rotated: 96, ..PLAIN },
];

#[test]
fn attention_over_ragged_batches() {
    HEADS.iter().filter(|case| ANY_WIDTH || case.head_dim % 8 == 0).for_each(|case| agree(case));
}

/// Llama 3.2, Qwen3, Qwen3.5, Qwen2.5 and Gemma 3.
const REAL_HEADS: [Attention; 5] = [
    Attention { group: 3, head_dim: 128, rotated: 128, ..PLAIN },
    Attention { group: 4, head_dim: 128, rotated: 128, normed: true, ..PLAIN },
    Attention { group: 6, head_dim: 256, rotated: 64, normed: true, gated: true, ..PLAIN },
    Attention { group: 7, head_dim: 128, rotated: 128, ..PLAIN },
    Attention { group: 4, kv_heads: 1, head_dim: 256, rotated: 256, window: Some(48), ..PLAIN },
];

#[test]
fn attention_at_the_edges_of_pages_and_tiles() {
    for heads in REAL_HEADS {
        let steps: &[&[usize]] = &[&[1; 8], &[1, 2, 4, 5, 16, 19, 33, 1], &[1; 8]];
        agree(&Attention { context: &[0, 14, 15, 16, 62, 63, 64, 255], steps, ..heads });
    }
}

#[test]
fn attention_that_skips_the_first_key() {
    agree(&Attention {
        skips_first: true,
        context: &[1, 16, 900],
        steps: &[&[1, 1, 1], &[4, 40, 1]],
        ..PLAIN
    });
}

#[test]
fn attention_over_contexts_that_are_split() {
    let steps: &[&[usize]] = &[&[1, 1, 1], &[4, 40, 1]];
    for window in [None, Some(1111)] {
        for head_dim in [64, 128, 256] {
            agree(&Attention { kv_heads: 1, head_dim, window, context: &[2500, 1300, 3], steps, ..PLAIN });
        }
    }
    // Enough keys for as many parts as a merge takes.
    agree(&Attention {
        group: 1,
        kv_heads: 1,
        head_dim: 8,
        rotated: 8,
        context: &[24_570],
        steps: &[&[1]],
        ..PLAIN
    });
}

#[cfg(not(feature = "cuda"))]
#[test]
fn attention_is_bit_identical_however_it_is_chunked_and_threaded() {
    const LENGTH: usize = 530;
    for case in HEADS {
        for isa in Isa::available() {
            let bits = |threads, steps: &[&[usize]]| cpu_bits(&Attention { steps, ..case }, isa, threads);
            let whole = bits(1, &[&[LENGTH, LENGTH]]);
            assert!(whole == bits(3, &[&[1, 1][..]; LENGTH]), "{case:?} on {isa:?}");
            assert!(whole == bits(2, &[&[7, 300], &[250, 1], &[273, 229]]), "{case:?} on {isa:?}");
        }
    }
}

#[test]
fn a_carried_row_of_several_cells() {
    agree(&Delta { carried: 5120, steps: &[&[1, 47], &[4, 3]], ..Delta::PLAIN });
}

#[test]
fn the_delta_net_over_ragged_batches_and_snapshots() {
    for (key_heads, value_heads) in [(2, 4), (4, 12), (4, 4)] {
        agree(&Delta { key_heads, value_heads, ..Delta::PLAIN });
    }
    agree(&Delta { steps: &[&[600, 2], &[1, 1]], ..Delta::PLAIN });
    if ANY_WIDTH {
        agree(&Delta { key_heads: 1, value_heads: 3, key_dim: 12, value_dim: 32, ..Delta::PLAIN });
    }
}

#[cfg(not(feature = "cuda"))]
#[test]
fn the_delta_net_is_bit_identical_however_it_is_chunked_and_threaded() {
    for isa in Isa::available() {
        let bits = |threads, steps: &[&[usize]]| cpu_bits(&Delta { steps, ..Delta::PLAIN }, isa, threads);
        let whole = bits(1, &[&[90, 90]]);
        assert!(
            whole == bits(3, &[&[1, 1][..]; 90]) && whole == bits(2, &[&[2, 48], &[87, 1], &[1, 41]]),
            "{isa:?}"
        );
    }
}

#[test]
fn sampling_with_every_setting() {
    for (vocabulary, rounds, requests) in [(3, 10, 10), (100, 2, 70), (1500, 15, 10), (152_064, 1, 8)] {
        agree(&Sampling { vocabulary, rounds, requests });
    }
}

/// Runs `check` on each device runner, the reference's included, with these rows of logits.
fn with_logits(
    rows: Vec<Vec<f32>>,
    requests: usize,
    check: impl Fn(&mut dyn DeviceRunner, &sconce_ops::Activation),
) {
    let room = TestLimits { rows: requests, vocabulary: rows[0].len(), ..TestLimits::MIN };
    let backends = test_backends().into_iter().map(|(_, tested)| tested.backend(room).unwrap());
    for backend in backends.chain([Box::new(Reference) as _]) {
        let logits = Tensor::new(rows.clone(), backend.device()).unwrap();
        check(sampler(backend.as_ref()).unwrap().as_mut(), &logits.into());
    }
}

const LOGITS: LogprobsSpec =
    LogprobsSpec { top: usize::MAX, tokens: None, processed: false, normalised: false };

#[test]
fn a_row_without_a_token_fails_alone() {
    let requests = [
        GREEDY,
        SampleRow { row: 1, allowed: Some(&[2]), banned: &[2], ..GREEDY },
        SampleRow { row: 1, ..GREEDY },
    ];
    let expected = [
        Err(SampleError::NotFinite),
        Err(SampleError::AllBanned),
        Ok(SampledToken { token: 1, scores: None }),
    ];
    for spoilt in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        with_logits(vec![vec![0.0, spoilt, 1.0], vec![0.0, 2.0, 1.0]], 3, |device_runner, logits| {
            device_runner.sample(logits, &requests).unwrap();
            assert_eq!(device_runner.collect().unwrap(), expected);
            let scores =
                device_runner.score(logits, &[0, 0], &LogprobsSpec { normalised: true, ..LOGITS }).unwrap();
            assert!((scores[0].score.is_nan() || !spoilt.is_nan()) && scores[1].rank == 3, "{scores:?}");
        });
    }
}

#[test]
fn the_best_token_passes_every_filter_even_as_minus_zero() {
    let filters = Filters { temperature: 2.0, min_p: 1.0, top_k: Some(1), top_p: 1e-30 };
    with_logits(
        vec![vec![-3.0, -0.0, -1.0], vec![-1e30, -1e30, f32::MIN_POSITIVE]],
        4,
        |device_runner, logits| {
            let request = |row, uniform| SampleRow { row, filters: Some(filters), uniform, ..GREEDY };
            device_runner
                .sample(
                    logits,
                    &[request(0, 0.0), request(0, 1.0 - f64::EPSILON), request(1, 0.0), request(1, 0.5)],
                )
                .unwrap();
            assert_eq!(
                Vec::from_iter(
                    device_runner.collect().unwrap().into_iter().map(|sampled| sampled.unwrap().token)
                ),
                [1, 1, 2, 2]
            );
        },
    );
}

#[test]
fn sample_rows_that_each_name_the_whole_vocabulary_all_get_their_answers() {
    const VOCABULARY: u32 = 20_000;
    let everything: Vec<u32> = (0..VOCABULARY).collect();
    let request = |banned| SampleRow {
        allowed: Some(&everything),
        banned,
        penalties: Penalties { prompt: &everything, repetition: 2.0, ..GREEDY.penalties },
        report: Some(LOGITS),
        ..GREEDY
    };
    let requests: Vec<SampleRow> = (0..6).map(|banned| request(&everything[..banned])).collect();
    let falling: Vec<(u32, f32)> = everything.iter().map(|&token| (token, -(token as f32))).collect();
    with_logits(vec![falling.iter().map(|entry| entry.1).collect()], 6, |device_runner, logits| {
        device_runner.sample(logits, &requests).unwrap();
        let results = device_runner.collect().unwrap().into_iter().map(Result::unwrap);
        let (tokens, scores): (Vec<u32>, Vec<_>) =
            results.map(|sampled| (sampled.token, sampled.scores.unwrap())).unzip();
        assert_eq!(tokens, [0, 1, 2, 3, 4, 5]);
        assert!(scores.iter().all(|scores| scores.alternatives == falling));
    });
}

#[test]
fn a_vision_tower_s_operations_and_its_attention_to_all_rows() {
    for (grid, width) in [((1, 3), 8), ((14, 2), 144), ((3, 9), 4304)] {
        agree(&Vision { grid, width });
    }
    agree(&Attention { kv_heads: 1, steps: &[&[1100, 20]], ..Attention::TOWER });
}

#[test]
fn sinks_images_and_shared_projections_in_heads_of_every_size() {
    use Projected::*;
    let long = Attention {
        kv_heads: 1,
        sinks: true,
        context: &[1050, 0],
        steps: &[&[44, 9], &[1, 1]],
        ..Attention::PLAIN
    };
    for (head_dim, projected) in
        [(64, KeysAndValues), (256, OnlyQueries), (512, KeysAsValues), (512, OnlyQueries)]
    {
        let mask = Mask::BidirectionalImages;
        let case = Attention { head_dim, rotated: head_dim, normed: true, projected, mask, ..long };
        agree(&case);
        agree(&Attention { kv_heads: 2, window: Some(11), context: &[0, 20], ..case });
    }
    agree(&Attention { head_dim: 512, rotated: 4, precision: Fp8, ..long });
}

#[test]
fn experts_with_biases_clamps_and_scales() {
    for format in [None, Some(Format::Nvfp4)] {
        agree(&Experts { hidden: 288, rows: &[1, 2, 8, 9, 70], ..Experts::biased(format) });
    }
}

#[test]
fn adapters_of_several_ranks_in_one_batch() {
    for inputs in [8, 296, 2056] {
        agree(&sconce_ops::selftest::Adapters { inputs, rows: &[1, 2, 16, 17, 70] });
    }
}
