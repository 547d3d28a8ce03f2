//! The whole way from a folder to tokens, without a command line.

use sconce_worker::{Backends, CacheConfig, Device, DeviceChoice, LoadPlan, Source, Worker, WorkerConfig};

use super::*;

#[test]
fn a_worker_is_planned_loaded_and_served() {
    let folder = checkpoint("Phi3", json!({}));
    let checkpoint =
        Checkpoint::open(folder.path().to_str().unwrap(), "config.json", &HubOptions::default()).unwrap();
    let (mut model, shards) = open(folder.path(), Options::default()).unwrap();
    let config = WorkerConfig {
        cache: CacheConfig { tokens: Some(640), ..CacheConfig::default() },
        ..WorkerConfig::default()
    };
    let (device, _) = Device::open(DeviceChoice::Cpu, Isa::available()[0], Some(1)).unwrap();
    let mut replicas = vec![vec![device]];
    let plan = Device::plan(&replicas, &mut model, &config).unwrap();
    assert_eq!((plan.cache.blocks, plan.cache.max_model_len), (40, 512));

    let backends = Backends::new(replicas.remove(0), &plan, &model, &config).unwrap();
    let load_plan =
        LoadPlan::new(model, Source { checkpoint: checkpoint.into(), shards: Some(shards) }, &plan, &config);
    let worker = Worker::load(load_plan, 0, backends, || ()).unwrap();
    let engine = Engine::start(CONFIG, LIMITS, Box::new(worker), Arc::new(())).unwrap();
    assert_eq!(generate(&engine, &[spec(vec![1, 2], 4, Sampling::default())])[0].choices[0].len(), 4);
}
