//! vLLM's other flags. They are all listed so that a prefix means here what it means there.
//!
//! `name` is a switch, `name=` takes a value and `name+` several. Values after the `=` are harmless: they ask for
//! what happens anyway.

/// These tune vLLM's internals, or a feature that needs one of the refused flags too.
pub const IGNORED: &str = "
    additional-config= aggregate-engine-logging all2all-backend= all2all-timeout-seconds=
    allow-deprecated-quantization api-server-count= async-scheduling-depth= attention-backend= attention-config=
    cache-aware-admission-threshold= cache-aware-admission-window= code-revision= cohere-format=
    cohere-is-reasoning-model collect-detailed-traces+ compilation-config= cp-kv-cache-interleave-size=
    cpu-distributed-timeout-seconds= cpu-offload-params+ cudagraph-capture-sizes+ data-parallel-address=
    data-parallel-backend= data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port=
    data-parallel-supervisor-port= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
    dcp-comm-backend= dcp-kv-cache-interleave-size= dcp-q-replicate disable-cascade-attn disable-chunked-mm-input
    disable-custom-all-reduce disable-frontend-multiprocessing disable-hybrid-kv-cache-manager disable-log-requests
    disable-nccl-for-dp-synchronization distributed-executor-backend=
    dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
    dp-sync-interval= enable-batch-sharded-sampling enable-chunked-prefill
    enable-cumem-allocator enable-dbo enable-ep-weight-filter enable-extensible-kv-cache
    enable-flash-late-interaction enable-flashinfer-autotune enable-hc-sp enable-layerwise-nvtx-tracing
    enable-log-deltas enable-logging-iteration-details enable-mamba-cache-stochastic-rounding
    enable-mamba-shared-prefix-checkpoint enable-mixed-moe-lora-format enable-moe-shared-loras
    enable-nccl-comm-suspend enable-offline-docs enable-prefill-hold enable-reasoning enable-shm-tensor-arena
    enable-sleep-mode enable-tower-connector-lora encoder-cache-size= endpoint-plugin-stop-timeout= engram-config=
    eplb-config= fail-on-environ-validation fault-tolerance-config= fully-sharded-loras
    gdn-prefill-backend= guided-decoding-backend= h11-max-header-count= h11-max-incomplete-event-size=
    headless-client-handshake-address= ignore-patterns+ interleave-mm-strings ir-op-priority= jit-monitor-mode=
    jit-monitor-verbose kda-decode-backend= kda-prefill-backend= kernel-config= kv-cache-metrics-sample=
    kv-sharing-fast-prefill log-error-stack long-prefill-token-threshold-adaptive
    long-prefill-token-threshold= lora-dtype= lora-split-k-reduction= lora-target-modules+ mamba-backend=
    mamba-block-size= mamba-cache-mode= mamba-cache-philox-rounds= mamba-prefill-backend= mamba-ssu-algorithm=
    master-addr= master-port= max-async-kv-loads-per-step= max-cpu-loras= max-cudagraph-capture-size=
    max-expert-lora-rank= max-long-partial-prefills= max-lora-cls-labels=
    max-num-active-seqs= max-num-inflight-kv-loads= max-num-partial-prefills= max-num-scheduled-tokens=
    max-parallel-loading-workers= max-seq-len-to-capture= mm-device-do-normalize mm-encoder-attn-backend=
    mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap mm-encoder-fp8-scale-save-margin=
    mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode= mm-hasher-algorithm= mm-ipc-gpu-memory-gb=
    mm-processor-cache-type= mm-processor-device= mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb=
    mm-tensor-ipc= model-impl= model-loader-extra-config= moe-backend= monokernel num-scheduler-steps= numa-bind
    numa-bind-cpus+ numa-bind-nodes+ offload-backend= offload-num-in-group= offload-params+ offload-prefetch-step=
    performance-mode= pp-microbatch-min-tokens= prefill-hold-max-wait= prefill-hold-ttft-weight=
    prefill-schedule-interval= prefix-cache-retention-interval= prefix-caching-hash-algo= prefix-match-unit=
    profiler-config= pt-load-map-location= ray-workers-use-nsight release-weight-page-cache renderer-num-workers=
    replayssm-buffer-len= safetensors-load-strategy= safetensors-prefetch-block-size=
    safetensors-prefetch-num-threads= scheduler-reserve-full-isl show-hidden-metrics-for-version=
    shuffle-safetensors-files skip-mm-profiling sleep-mode-backend= sleep-mode-offload-cudagraph
    sleep-preserve-parameter-names+ sparse-indexer-topk-backend= specialize-active-lora swa-bounded-replay
    swap-space= trust-remote-code ubatch-size= use-fp64-gumbel use-replayssm use-tqdm-on-load video-pruning-method=
    video-pruning-rate= watchdog-config= watermark=
";

/// What sconce lacks, and the flags that ask for it.
pub const REFUSED: [(&str, &str); 23] = [
    (
        "serving one model from several processes or machines",
        "data-parallel-rank=0 data-parallel-start-rank=0 data-parallel-hybrid-lb data-parallel-external-lb
         data-parallel-multi-port-external-lb nnodes=1 node-rank=0 headless",
    ),
    ("context parallelism", "decode-context-parallel-size=1 prefill-context-parallel-size=1"),
    ("moving experts or replacing ranks while it serves", "enable-eplb enable-fault-tolerance"),
    (
        "adapters for images, or for the embedding and the head",
        "default-mm-loras= enable-lora-embedding-modules",
    ),
    ("quantizing by a recipe", "quantization-config="),
    ("offloading layers in groups", "offload-group-size=0"),
    ("tools that the server runs", "tool-server="),
    ("other markers of reasoning", "reasoning-config="),
    ("a diffusion model, or a vision tower alone", "diffusion-config= mm-encoder-only"),
    (
        "another form of config or tokenizer",
        "config-format=auto,hf hf-config-path= tokenizer-mode=auto,hf,slow skip-tokenizer-init",
    ),
    ("attention without the model's window", "disable-sliding-window"),
    (
        "a narrower type for recurrent states or the vision tower's attention",
        "mamba-cache-dtype=auto,float32 mamba-ssm-cache-dtype=auto,float32 mm-encoder-attn-dtype=",
    ),
    ("masking tokens in every request", "masked-token-ids+"),
    ("tokens in place of a chat's messages", "enable-prompt-token-ids"),
    (
        "starting from a process's checkpoint or a peer's weights",
        "checkpoint-prepare-on-startup model-share-config=",
    ),
    ("embeddings as input", "enable-prompt-embeds enable-mm-embeds"),
    (
        "Python extensions",
        "logits-processors+ io-processor-plugin= middleware= model-class-overrides= scheduler-cls=
         worker-cls=auto worker-extension-cls= log-config-file= logging-config= tool-parser-plugin=
         reasoning-parser-plugin=",
    ),
    (
        "moving encoded images between servers",
        "ec-transfer-config= ec-manager-config= ec-events-config= mm-tensor-refs-config=",
    ),
    (
        "further outputs",
        "enable-return-routed-experts return-sampling-mask enable-trace-replay aux-output-config=
         watermark-config= enable-per-request-metrics per-request-spec-decode-metrics=none",
    ),
    ("further metrics", "kv-cache-metrics enable-mfu-metrics custom-histogram-buckets="),
    ("other ciphers, or reloading certificates", "ssl-ciphers= enable-ssl-refresh"),
    ("gRPC", "grpc grpc-port="),
    ("further routes", "enable-tokenizer-info-endpoint tokens-only"),
];

/// Our own flags that scripts often fill from a variable. With an empty value or `None`, they are ignored.
pub const OFTEN_UNSET: &str = "
    data-parallel-size data-parallel-size-local device-ids distributed-timeout-seconds elastic-ep-max-dp-size
    expert-placement-strategy kv-events-config kv-offloading-backend kv-offloading-size kv-transfer-config
    pipeline-parallel-size spec-model tensor-parallel-size weight-transfer-config
";

/// vLLM's flags with one dash, and their long names.
pub const SHORT: [(&str, &str); 24] = [
    ("O", "optimization-level"),
    ("ac", "attention-config"),
    ("asc", "api-server-count"),
    ("cc", "compilation-config"),
    ("dc", "diffusion-config"),
    ("dcp", "decode-context-parallel-size"),
    ("dp", "data-parallel-size"),
    ("dpa", "data-parallel-address"),
    ("dpb", "data-parallel-backend"),
    ("dpe", "data-parallel-external-lb"),
    ("dph", "data-parallel-hybrid-lb"),
    ("dpl", "data-parallel-size-local"),
    ("dpm", "data-parallel-multi-port-external-lb"),
    ("dpn", "data-parallel-rank"),
    ("dpp", "data-parallel-rpc-port"),
    ("dpr", "data-parallel-start-rank"),
    ("ep", "enable-expert-parallel"),
    ("n", "nnodes"),
    ("pcp", "prefill-context-parallel-size"),
    ("pp", "pipeline-parallel-size"),
    ("q", "quantization"),
    ("r", "node-rank"),
    ("sc", "speculative-config"),
    ("tp", "tensor-parallel-size"),
];
