"""What `tokenmill serve` does with the flags of vLLM and trtllm-serve that it does not declare."""

# Hints, which cannot change a reply. These take no value, and also come with "no-" before them.
HINT_SWITCHES = {
    "async-scheduling",
    "disable-cascade-attn",
    "disable-chunked-mm-input",
    "disable-custom-all-reduce",
    "disable-fastapi-docs",
    "disable-hybrid-kv-cache-manager",
    "disable-log-stats",
    "disable-mm-preprocessor-cache",
    "enable-auto-tool-choice",
    "enable-dbo",
    "enable-eplb",
    "enable-flashinfer-autotune",
    "enable-prompt-tokens-details",
    "enable-request-id-headers",
    "fully-sharded-loras",
    "skip-mm-profiling",
    "telemetry",
    "use-tqdm-on-load",
}
# Hints that take a value.
HINT_OPTIONS = {
    "all2all-backend",
    "api-server-count",
    "attention-backend",
    "attention-config",
    "compilation-config",
    "cudagraph-capture-sizes",
    "decode-context-parallel-size",
    "eplb-config",
    "gdn-prefill-backend",
    "guided-decoding-backend",
    "kernel-config",
    "linear-backend",
    "long-prefill-token-threshold",
    "mamba-backend",
    "mamba-cache-mode",
    "max-cudagraph-capture-size",
    "max-log-len",
    "max-parallel-loading-workers",
    "max-queue-delay",
    "max-seq-len-to-capture",
    "media-io-kwargs",
    "mm-encoder-attn-backend",
    "mm-encoder-tp-mode",
    "mm-processor-cache-gb",
    "mm-processor-cache-type",
    "model-loader-extra-config",
    "moe-backend",
    "num-input-processor-workers",
    "num-media-load-workers",
    "num-serve-frontends",
    "optimization-level",
    "performance-mode",
    "prefix-caching-hash-algo",
    "safetensors-load-strategy",
    "swap-space",
    "uvicorn-log-level",
    "video-pruning-rate",
}
# Options that are hints at these values, and are refused at any other.
HINT_VALUES = {
    "chat-template-content-format": ("auto", "string"),
    "config-format": ("auto", "hf", "mistral"),  # Mistral publishes each model in both forms.
    "cpu-offload-gb": ("0",),
    "lora-dtype": ("auto",),
    "model-impl": ("auto", "vllm"),
    "scheduling-policy": ("fcfs",),
}
# Plugins that NVIDIA's model cards name, which are hints because their formats are built in.
BUILT_IN_PLUGINS = {
    "nano_v3_reasoning_parser.py",
    "nemotron_toolcall_parser_no_streaming.py",
}
# Values that mean one of tokenmill's. A loader only changes how the same weights are read.
SYNONYMS = {
    "dtype": {"half": "float16", "float": "float32"},
    "generation-config": {"vllm": "trtllm"},
    "kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "load-format": dict.fromkeys(
        (
            "safetensors",
            "fastsafetensors",
            "instanttensor",
            "runai_streamer",
            "hf",
            "pt",
            "mistral",
        ),
        "auto",
    ),
    "log-level": {"trace": "debug", "internal_error": "error"},
    "tokenizer-mode": {"hf": "auto"},
}
_MACHINES = "start one process for each rank with mpirun, or use Ray"
_PROXY = "use a proxy"
_SPLIT = "prefill and decode run in one engine"
# Flags that are not built, with what to do instead.
REFUSED = {
    "allowed-origins": _PROXY,
    "download-dir": "set HF_HUB_CACHE",
    "headless": _MACHINES,
    "hf-token": "set HF_TOKEN",
    "kv-transfer-config": _SPLIT,
    "logits-processors": "the server loads no plugins",
    "master-addr": _MACHINES,
    "middleware": _PROXY,
    "nnodes": _MACHINES,
    "node-rank": _MACHINES,
    "override-generation-config": "use --generation-config auto, or set it in each request",
    "reasoning-parser-plugin": "name a built-in format with --reasoning-parser",
    "root-path": _PROXY,
    "rope-scaling": "use --hf-overrides",
    "server-role": _SPLIT,
    "ssl-certfile": _PROXY,
    "ssl-keyfile": _PROXY,
    "tool-call-parser-plugin": "name a built-in format with --tool-parser",
    "tool-parser-plugin": "name a built-in format with --tool-parser",
}
