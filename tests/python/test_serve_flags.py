"""TensorRT-LLM's recipes and vLLM's command lines, as `tokenmill serve` reads them."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from test_lora import write_adapter
from tiny import exactly
from tokenmill import LlmArgs, llmapi
from tokenmill._cli import foreign_flags
from tokenmill._cli.main import run
from tokenmill._cli.server_flags import ServerFlags
from tokenmill._options.settings import say_no_effect
from tokenmill._options.tuning import warn_of_attention_dp
from tokenmill._server.replicas.devices import divide

ROOT = Path(__file__).parents[2]
# Every kind of hint that NVIDIA's recipes have.
RECIPE = """
max_batch_size: 24
kv_cache_free_gpu_memory_fraction: 0.7
trust_remote_code: true
enable_attention_dp: true
enable_lm_head_tp_in_adp: true
disable_mm_encoder: true
attention_dp_config: {enable_balance: true, batching_wait_iters: 10, timeout_iters: 30}
moe_config:
  backend: CUTLASS
  max_num_tokens: 2048
  use_low_precision_moe_combine: true
  load_balancer: balance.yaml
nvfp4_gemm_config: {allowed_backends: [marlin]}
env_overrides: {TRTLLM_ENABLE_PDL: 1, NCCL_GRAPH_REGISTER: 0}
kv_cache_config: {use_kv_cache_manager_v2: false, tokens_per_block: 16}
cuda_graph_config: {enable_padding: true, max_batch_size: 720}
stream_interval: 10
num_postprocess_workers: 4
"""


@pytest.fixture
def serve(tmp_path, monkeypatch, capfd):
    """Runs a command line as far as the loading of the model, and gives what it would serve."""
    seen = SimpleNamespace()

    def bind(host, port, **unused):
        seen.address = host, port
        return []

    def load(model, arguments):
        seen.args = LlmArgs._from_mapping({"model": model, **arguments})
        raise KeyboardInterrupt

    def settings(self, model, original=ServerFlags.settings):
        seen.settings = original(self, model)
        return seen.settings

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tokenmill._server.server.bind", bind)
    monkeypatch.setattr("tokenmill._cli.serve.load", load)
    monkeypatch.setattr(ServerFlags, "settings", settings)

    def command(line, config=None, status=130):
        say_no_effect.cache_clear()
        warn_of_attention_dp.cache_clear()
        if config is not None:
            Path("c.yaml").write_text(config)
            line += " --config c.yaml"
        found = run(["serve", *shlex.split(line)])
        seen.log = capfd.readouterr().err
        assert found == status, seen.log
        return SimpleNamespace(**vars(seen))

    return command


def test_a_recipes_hints_are_noted_and_change_no_reply(serve, make_llm, cpu_llm):
    seen = serve("m", RECIPE)
    assert seen.args.kv_cache_config.free_gpu_memory_fraction == 0.7
    assert seen.args.kv_cache_config.tokens_per_block == 16
    for name in ("moe_config", "enable_attention_dp", "env_overrides", "use_kv_cache_manager_v2"):
        assert seen.log.count(f"{name} is accepted as a hint") == 1
    assert "warning" not in seen.log

    arguments = yaml.safe_load(RECIPE)
    del arguments["kv_cache_free_gpu_memory_fraction"]
    arguments["moe_config"] = llmapi.MoeConfig(**arguments["moe_config"])
    arguments["torch_compile_config"] = llmapi.TorchCompileConfig(enable_piecewise_cuda_graph=True)
    params = exactly(8, logprobs=0)
    expected = cpu_llm.generate("red", params).outputs
    assert make_llm(**arguments).generate("red", params).outputs == expected


def test_attention_dp_on_several_ranks_warns_of_its_limits(serve):
    assert "max_batch_size and max_num_tokens count for all" in serve("m -tp 4", RECIPE).log


def test_a_flag_outranks_the_files_flat_fraction(serve):
    seen = serve("m --kv_cache_free_gpu_memory_fraction 0.2", RECIPE)
    assert seen.args.kv_cache_config.free_gpu_memory_fraction == 0.2


def test_every_fault_of_a_file_gets_a_line(serve):
    config = """
        max_bach_size: 4
        stream_interval: often
        kv_cache_config:
          {enable_blok_reuse: true, mamba_ssm_stochastic_rounding: true, tokens_per_block: 48}
        moe_config: {bakend: CUTLASS}
        speculative_config: {decoding_type: Medusa}
        sparse_attention_config: {algorithm: dsa}
        port: eighty
        api-key: 0123
        root-path: /a
        enforce-eager: 2
        env_overrides: {HF_HOME: a}
        ray_worker_extension_cls: a.B
        moe_expert_parallel_size: 3
        tensor_parallel_size: 2
    """
    *lines, flag = sorted(
        re.findall(".*error.*", serve("m --max-num-seqs 0", config, status=1).log)
    )
    assert flag == "tokenmill: error: max_batch_size must be at least 1, not 0"
    names = "max_bach_size often enable_blok_reuse stochastic_rounding bakend Medusa"
    names += " sparse_attention_config port: api-key root-path enforce-eager HF_HOME"
    names += " ray_worker moe_expert_parallel_size tokens_per_block"
    assert sorted(next(line for line in lines if name in line) for name in names.split()) == lines
    assert all(line.startswith("tokenmill: error: c.yaml: ") for line in lines)


def test_python_names_every_fault_too():
    with pytest.raises(ValueError, match=r"(?s)'max_bach_size'.*max_tokens.*context_parallel_size"):
        LlmArgs._from_mapping(
            {"model": ".", "max_bach_size": 4, "kv_cache_config": {"max_tokens": 0}}
            | {"context_parallel_size": 2}
        )


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("--max-model-len 2K --max-num-seqs=8", {"max_seq_len": 2048, "max_batch_size": 8}),
        ("--max_num_batched_tokens 1.5k", {"max_num_tokens": 1500}),
        ("--max-model-len -1", {}),
        ("--max-model-len auto", {}),
        ("--runner pooling --pooling mean", {"encode_only": True, "pooling": "mean"}),
        ("--task generate", {"encode_only": False}),
        ("--gpu-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--enforce-eager", {"cuda_graph_config": None}),
        ("--no-enable-chunked-prefill", {"enable_chunked_prefill": False}),
        (
            "--no-enable-prefix-caching --block-size 16 --kv-cache-dtype fp8_e4m3",
            {
                "kv_cache_config": {
                    "enable_block_reuse": False,
                    "tokens_per_block": 16,
                    "dtype": "fp8",
                }
            },
        ),
        ("--kv-cache-memory-bytes 1G", {"kv_cache_config": {"max_gpu_total_bytes": 2**30}}),
        (
            "-tp 4 -pp=2 --enable-expert-parallel",
            {"tensor_parallel_size": 4, "pipeline_parallel_size": 2, "moe_expert_parallel_size": 4},
        ),
        ("--distributed-executor-backend ray", {"orchestrator_type": "ray"}),
        ("--dtype half -q fp8", {"dtype": "float16", "quantization": "fp8"}),
        ("--generation-config vllm --load-format safetensors --tokenizer-mode auto", {}),
        (
            "--tokenizer_mode mistral --config_format mistral --load_format mistral --seed 3",
            {"tokenizer_mode": "mistral", "seed": 3},
        ),
        ("--reasoning-parser-plugin ./nano_v3_reasoning_parser.py --reasoning-parser nano_v3", {}),
        (
            """--speculative-config '{"method": "ernie_mtp", "model": "m"}'""",
            {"speculative_config": {"decoding_type": "MTP"}},
        ),
        (
            "--speculative-config.method mtp "
            "--speculative-config.use_relaxed_acceptance_for_thinking true",
            {"speculative_config": {"method": "mtp", "use_relaxed_acceptance_for_thinking": True}},
        ),
        ("--generation-config auto", {"generation_config": "auto"}),
        (
            "--enable-lora --max-lora-rank 8 --max-loras 2",
            {"enable_lora": True, "lora_config": {"max_lora_rank": 8, "max_loras": 2}},
        ),
        (
            """--hf-overrides '{"rope_scaling": {"a": 1}}' --hf-overrides.rope_scaling.b=2""",
            {"model_kwargs": {"rope_scaling": {"a": 1, "b": 2}}},
        ),
        (
            "--speculative-config.method qwen3_next_mtp "
            "--speculative_config.num_speculative_tokens 2",
            {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 2}},
        ),
        (
            """--speculative-config '{"model": "a/EAGLE3-b", "draft_tensor_parallel_size": 1}'""",
            {"speculative_config": {"decoding_type": "Eagle3", "speculative_model": "a/EAGLE3-b"}},
        ),
        (
            """--speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'""",
            {"speculative_config": {"decoding_type": "NGram", "max_matching_ngram_size": 4}},
        ),
        (
            "--max_seq_len 9 --set max_seq_len=7 --set kv_cache_config.enable_block_reuse=false",
            {"max_seq_len": 7, "kv_cache_config": {"enable_block_reuse": False}},
        ),
        ("--cp_size 1 --cluster_size 1 --no-telemetry --log_level trace --log-level info", {}),
    ],
)
def test_a_flag_sets_its_arguments_and_no_others(serve, flags, arguments):
    found = vars(serve(f"m {flags}").args)
    expected = vars(LlmArgs._from_mapping({"model": "m", **arguments}))
    for name in ("enable_iter_perf_stats", "scheduler_config", "moe_cluster_parallel_size"):
        del found[name], expected[name]
    assert found == expected


@pytest.mark.parametrize("fraction", [None, 0.5])
def test_gpu_memory_utilization_counts_the_weights(make_llm, fraction):
    allowed = 4 * 2**20
    info = make_llm(
        gpu_memory_utilization=allowed / psutil.virtual_memory().total,
        kv_cache_config={"max_tokens": None, "free_gpu_memory_fraction": fraction},
    ).info
    page = 16 * info["kv_cache_bytes"] / info["kv_cache_tokens"]
    left = (allowed - info["weight_bytes"]) * (fraction or 1)
    assert info["weight_bytes"] > 10 * page
    assert left - page <= info["kv_cache_bytes"] <= left


def test_a_seed_repeats_a_run_of_requests_and_no_request(make_llm, cpu_llm):
    def samples(llm, **own):
        outputs = llm.generate([[1, 2]] * 2, exactly(8, temperature=5, **own), use_tqdm=False)
        return [tuple(one.outputs[0].token_ids) for one in outputs]

    first, again, other = (make_llm(seed=seed) for seed in (1, 1, -1))
    run = samples(first) + samples(first)
    assert samples(again) + samples(again) == run
    assert len({*run, *samples(other)}) == 6
    assert samples(first, seed=7) == samples(cpu_llm, seed=7)
    assert len({one.arguments["seed"] for one in divide({"seed": 0, "device": "cpu"}, 3)}) == 3


def test_flags_replace_the_files_graphs_and_drafter(serve):
    config = RECIPE + "speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 1}"
    args = serve("m --enforce-eager --speculative-config.method ngram", config).args
    assert (args.cuda_graph_config, args.speculative_config) == (None, llmapi.NGramDecodingConfig())


def test_the_flags_for_images(serve, tmp_path):
    args = serve(
        f"m --allowed-media-domains a.test b.test:81 --allowed-local-media-path {tmp_path} "
        "--limit-mm-per-prompt.image 2 --mm-processor-kwargs.max_pixels 9 --language-model-only"
    ).args
    assert args.allowed_media_domains == ["a.test", "b.test:81"]
    assert (args.allowed_local_media_path, args.language_model_only) == (str(tmp_path), True)
    assert (args.limit_mm_per_prompt, args.mm_processor_kwargs) == ({"image": 2}, {"max_pixels": 9})


def test_hints_among_the_flags_are_noted_and_take_only_their_values(serve):
    plain = serve("m")
    seen = serve(
        "--enable-auto-tool-choice --moe-backend triton --no-async-scheduling m "
        "--media-io-kwargs.video.fps 1 --cudagraph-capture-sizes 1 2 4 -cc.mode=3"
    )
    assert (seen.args, seen.settings) == (plain.args, plain.settings)
    assert len(re.findall(r"--[\w-]+ is accepted as a hint", seen.log)) == 6


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name a b a --api-key k l",
        "--served-model-name a --served_model_name=b --api-key k --api-key l m",
        "--served-model-name a b --model m --api-key k l",
    ],
)
def test_lists_take_several_words_once_the_model_is_named(serve, line):
    seen = serve(line)
    assert seen.args.model == "m"
    assert (seen.settings.model_names, seen.settings.api_keys) == (("a", "b"), ("k", "l"))


def test_the_servers_own_settings(serve, tmp_path, monkeypatch):
    folder = str(write_adapter(tmp_path / "a=b"))
    monkeypatch.setenv("VLLM_API_KEY", "ann")
    second = json.dumps({"name": "two", "path": folder, "base_model_name": "m"})
    settings = serve(
        f"m --lora-modules one=a=b '{second}' --tool-call-parser hermes --disable-log-requests "
        "--default-chat-template-kwargs.thinking true --chat-template '{{ messages }}'"
    ).settings
    assert settings.adapters == (("one", folder), ("two", folder))
    assert (settings.tool_parser, settings.api_keys) == ("hermes", ("ann",))
    assert (settings.log_requests, serve("m").settings.log_requests) == (False, True)
    assert settings.chat_template == "{{ messages }}"
    assert settings.chat_template_kwargs == {"thinking": True}


def test_a_file_may_hold_flags_which_typed_ones_outrank(serve):
    config = """
        model: m
        port: 8123
        served-model-name: [a, b]
        api-key: from-the-file
        max-model-len: 4K
        max-num-tokens: 99
        max_num_seqs: 3
        tensor-parallel-size: 2
        enable-prefix-caching: false
        enforce-eager: false
        load_format: safetensors
        reasoning_parser: qwen3
        async-scheduling: true
        speculative-config: {method: ngram}
        max_input_len: 9
    """
    seen = serve("--api-key typed --max-batch-size 5 --max-num-batched-tokens 70", config)
    args, settings = seen.args, seen.settings
    assert args.max_num_tokens == 70
    assert (args.model, args.max_seq_len, args.max_batch_size) == ("m", 4096, 5)
    assert (args.tensor_parallel_size, args.max_input_len, seen.address[1]) == (2, 9, 8123)
    assert args.cuda_graph_config is not None
    assert not args.kv_cache_config.enable_block_reuse
    assert args.speculative_config == llmapi.NGramDecodingConfig()
    assert (settings.model_names, settings.api_keys) == (("a", "b"), ("typed",))
    assert settings.reasoning_parser == "qwen3"
    assert serve("other", config).args.model == "other"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "Missing argument 'MODEL'"),
        ("m --hf-token=secret --nnodes 2 --bogus", 2, r"HF_TOKEN.*--nnodes .*--bogus \("),
        ("m --max-model-length 9", 2, r"did you mean --max-model-len\?"),
        ("m --cpu-offload-gb 9", 2, "--cpu-offload-gb 9 is not built"),
        ("m --reasoning-parser-plugin own.py", 2, "--reasoning-parser-plugin is not built"),
        ("m --max-model-len 1.5", 2, "not a whole number"),
        ("m --moe-backend --port 1", 2, "--moe-backend needs a value"),
        ("m --enforce-eager=false", 2, "--enforce-eager takes no value"),
        ("m --port.x 1", 2, "--port has no keys"),
        ("m --hf-overrides [1]", 1, "--hf-overrides takes a JSON object"),
        ("m --speculative-config {method:mtp}", 1, "--speculative-config takes a JSON object"),
        ("m --speculative-config.method dflash", 1, "method must be one of .*'dflash'"),
        ("m --set dtype", 1, "--set takes PATH=VALUE"),
        ("m --set env_overrides.HF_HOME=a", 1, "env_overrides cannot set HF_HOME"),
        ("m --lora-modules folder", 1, "NAME=PATH"),
        ("m --lora-modules a=./absent", 1, "there is no folder .*absent"),
        ("m --default-chat-template-kwargs.messages 1", 1, "cannot set messages"),
    ],
)
def test_a_wrong_flag_is_named(serve, line, status, message):
    [said] = serve(line, status=status).log.split("tokenmill: error: ")[1:]
    assert re.search(message, said)
    assert "secret" not in said


@pytest.mark.parametrize(
    "config", ["api-key:", "api_key: []", "api-key: [a, ~]", "api-key: ''", "api-key-file:"]
)
def test_a_key_that_came_out_empty_stops_the_server(serve, config):
    assert re.search("api-key.*(empty|one or more)", serve("m", config, status=1).log)


def test_no_table_hides_a_declared_flag(capfd):
    assert run(["serve", "--help"]) == 0
    declared = set(re.findall(r"--([\w-]+)", capfd.readouterr().out))
    tables = ("HINT_SWITCHES", "HINT_OPTIONS", "HINT_VALUES", "REFUSED")
    names = [name for table in tables for name in getattr(foreign_flags, table)]
    assert len(set(names) - declared) == len(names)


def test_the_manifest_and_the_image_agree_with_the_server(serve, monkeypatch):
    deployment, service = yaml.safe_load_all((ROOT / "docs/examples/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    entry = json.loads(re.search("(?m)^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text())[1])
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], "key")
    seen = serve(shlex.join(entry[entry.index("serve") + 1 :] + container["args"]))
    [port], [offered] = container["ports"], service["spec"]["ports"]
    assert seen.address == ("0.0.0.0", port["containerPort"])
    assert offered["targetPort"] == port["name"]
    assert (seen.settings.api_keys, seen.args.device) == (("key",), "cuda")
    waits = container["lifecycle"]["preStop"]["sleep"]["seconds"] + seen.settings.drain_timeout
    assert pod["terminationGracePeriodSeconds"] > waits + 3


@pytest.mark.parametrize(
    ("words", "encodes"),
    [
        ("m", None),
        ("embeddings m --max_queue_size 9 --max_queue_delay 0.005", True),
        ("rerank m", True),
        ("m --runner pooling --convert embed", True),
        ("m --runner pooling --convert none", True),
        ("m --task generate", False),
    ],
)
def test_each_servers_way_to_ask_for_an_encoder(serve, words, encodes):
    args = serve(words).args
    assert (args.model, args.encode_only) == ("m", encodes)
