//! Single quantized layers against numbers from transformers, which are kept outside this repository.

use candle_core::{DType, Device, Tensor};
use sconce_ops::selftest::{TestBackend, TestLimits};
use sconce_ops::{Format, Shard};

use super::*;

/// Each tested, whether it rounds activations, and the error that its types allow.
#[cfg(not(feature = "cuda"))]
fn test_backends(_: Format) -> Vec<(TestBackend, bool, f32)> {
    Isa::available()
        .into_iter()
        .map(|isa| (TestBackend::Cpu(Cpu::new(isa, 2).unwrap()), false, 1e-5))
        .collect()
}

#[cfg(feature = "cuda")]
fn test_backends(format: Format) -> Vec<(TestBackend, bool, f32)> {
    use sconce_ops::cuda::{Gpu, Native, Paths};

    let gpu = Gpu::open(0).unwrap();
    let native =
        Native::possible(&gpu.card, format).into_iter().map(|path| (Paths::only(format, path), true));
    native
        .chain([(Paths::default(), false)])
        .map(|(paths, quantizes_activations)| {
            (TestBackend::Gpu(gpu.clone(), Precision::F16, paths), quantizes_activations, 3e-3)
        })
        .collect()
}

#[test]
#[ignore = "needs SCONCE_ORACLE, the folder of the tiny checkpoints"]
fn each_kernel_gives_a_layer_s_expected_output() {
    for name in [
        "qwen3.5-fp8",
        "qwen3.5-nvfp4",
        "qwen2-awq",
        "qwen3.5-w4a16",
        "qwen3.5-autoround",
        "qwen3.5-moe-gptq",
    ] {
        let folder = format!("{}/{name}", std::env::var("SCONCE_ORACLE").unwrap());
        let (model, shards) = open(Path::new(&folder), Options::default()).unwrap();
        let layers = read_json(&Path::new(&folder).join("expected.json")).unwrap()["linears"].take();
        assert!(!layers.as_array().unwrap().is_empty());
        for layer in layers.as_array().unwrap() {
            let elements = |key: &str| {
                Tensor::new(
                    serde_json::from_value::<Vec<Vec<f32>>>(layer[key].clone()).unwrap(),
                    &Device::Cpu,
                )
                .unwrap()
            };
            let shape = (elements("output").dim(1).unwrap(), elements("input").dim(1).unwrap());
            let weight =
                model.quantized_layer(&shards, layer["module"].as_str().unwrap(), shape).unwrap().unwrap();
            for (tested, quantizes_activations, limit) in test_backends(weight.format()) {
                let backend = tested
                    .backend(TestLimits { rows: 300, quantized_inputs: shape.1, ..TestLimits::MIN })
                    .unwrap();
                let matrix = backend.linear_weight(&[Shard::Quantized(weight.as_ref())], 0).unwrap();
                // The two rows many times over, to reach each kernel.
                for times in [1, 6, 12, 30, 50, 150] {
                    let x = elements("input")
                        .repeat((times, 1))
                        .unwrap()
                        .to_dtype(backend.precision().dtype())
                        .unwrap();
                    let got = matrix.linear(&x.to_device(backend.device()).unwrap().into(), None).unwrap();
                    let got = backend.download(&got).unwrap().to_dtype(DType::F32).unwrap();
                    let expected = elements(if quantizes_activations && times > 32 {
                        "output_with_rounded_input"
                    } else {
                        "output"
                    });
                    let errors = (got - expected.repeat((times, 1)).unwrap())
                        .unwrap()
                        .abs()
                        .unwrap()
                        .flatten_all()
                        .unwrap();
                    let close = errors.to_vec1::<f32>().unwrap().iter().all(|&error| error < limit);
                    assert!(
                        close,
                        "{} with {times} pairs of rows is off by {}",
                        layer["module"],
                        errors.max_all().unwrap()
                    );
                }
            }
        }
    }
}
