"""The command line, run in this process."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from tiny import VOCAB, exactly
from tokenmill import SamplingParams, __version__
from tokenmill._bench import presets
from tokenmill._bench.http_workload import read_prompts
from tokenmill._cli.main import run

STARTED_IN = Path.cwd()  # PYTHONPATH may be relative to it.
SMALL = "load_format: dummy\ndevice: cpu\ndtype: float32\ncpu_threads: 1\n"
ANYWHERE = "-m DIR --load-format dummy --free-gpu-memory-fraction 0.05"


@pytest.fixture
def cli(capfd, tmp_path, tiny_folder, monkeypatch):
    """Runs words in a scratch folder, where TINY stands for the flags of the tiny model."""
    monkeypatch.chdir(tmp_path)
    Path("small.yaml").write_text(SMALL)
    meanings = {
        "TINY": ["-m", str(tiny_folder), "--config", "small.yaml"],
        "DIR": [str(tiny_folder)],
    }

    def command(words, *more, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capfd.readouterr()
        parts = [part for word in words.split() for part in meanings.get(word, [word])]
        found = run([*parts, *more])
        captured = capfd.readouterr()
        assert found == status, captured.err
        return captured

    return command


def read_json(name):
    return json.loads(Path(name).read_text())


def test_the_module_runs_and_help_names_the_commands(cli):
    command = [sys.executable, "-m", "tokenmill", "--version"]
    said = subprocess.check_output(command, text=True, cwd=STARTED_IN)
    assert said == f"tokenmill {__version__}\n"
    assert all(name in cli("").out for name in ("generate", "chat", "bench"))
    for name in ("throughput", "latency", "sweep", "layers", "routing", "prepare-dataset"):
        assert name in cli("bench").out
        assert "--model" in cli(f"bench {name} --help").out


def test_generate_prints_what_the_library_gives(cli, cpu_llm):
    params = SamplingParams(max_tokens=9, temperature=0.8, seed=3)
    flags = "generate TINY --max-tokens 9 --temperature 0.8 --seed 3"
    red, pie = (one.outputs[0].text for one in cpu_llm.generate(["[red] a_b", "pie"], params))
    assert cli(flags, "[red] a_b").out == f"{red}\n"
    assert cli(flags, stdin="\ufeffpie\r\n").out == f"{pie}\n"
    assert cli(flags, "[red] a_b", "pie").out == f"{red}\n\n{pie}\n"
    messages = [{"role": "system", "content": "be"}, {"role": "user", "content": "red"}]
    answer = cpu_llm.chat(messages, params).outputs[0].text
    assert cli(f"{flags} --chat red --system be").out == f"{answer}\n"


def test_chat_remembers_until_it_is_reset(cli, cpu_llm):
    params = SamplingParams(max_tokens=5)
    history = [{"role": "user", "content": "red"}]
    first = cpu_llm.chat(history, params).outputs[0].text
    history += [{"role": "assistant", "content": first}, {"role": "user", "content": "pie"}]
    second = cpu_llm.chat(history, params).outputs[0].text
    typed = "red\n\npie\n/reset\nred\n/exit\nunread\n"
    assert cli("chat TINY --max-tokens 5", stdin=typed).out == f"{first}\n{second}\n{first}\n"


def test_a_long_chat_forgets_its_oldest_turns(cli):
    said = cli("chat TINY --max-tokens 4 --max-seq-len 80", stdin="red\n" * 6)
    assert "forgetting the oldest exchange" in said.err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("generat", 2, "No such command"),
        ("generate TINY --max-tokens many red", 2, "--max-tokens"),
        ("generate TINY --top-p 7 red", 1, "top_p must be at most 1"),
        ("generate TINY", 1, "prompt is empty"),
        ("generate TINY --system be red", 1, "--system needs --chat"),
        ("generate TINY --max-seq-len 2 apples", 1, "max_seq_len"),
        ("generate -m ./absent red", 1, "there is no folder absent"),
        ("generate -m DIR --config absent.yaml red", 1, "absent.yaml: No such file"),
        ("bench throughput", 1, "give --model"),
        ("bench -m llama-9 latency", 1, "llama-3.1-8b, llama-3.1-70b"),
        ("bench throughput TINY --tp 3", 1, "tensor_parallel_size 3 does not divide the model"),
        ("bench throughput TINY --concurrency 0", 1, "--concurrency must be above 0"),
        ("bench throughput TINY --request-rate nan", 1, "--request-rate must be a number"),
        ("bench throughput TINY --request-rate 0", 1, "--request-rate must be above 0"),
        ("bench throughput TINY --duration 1", 1, "--duration needs --concurrency"),
        ("bench layers TINY --tflops inf", 2, "--tflops"),
        ("bench latency TINY --duration inf", 2, "--duration"),
        ("bench throughput TINY --dataset a --isl 3", 1, "either --dataset or --isl"),
        ("bench throughput TINY --max-seq-len 100", 1, "takes 256 tokens"),
        ("bench throughput TINY --report-json .", 1, "Is a directory"),
        ("bench sweep TINY --concurrency 1,x", 1, "levels such as"),
        ("bench sweep TINY --plot a.gif", 1, ".png"),
        ("bench -m DIR prepare-dataset --lora-dir a token-norm-dist", 1, "--task-id"),
        ("bench -m DIR prepare-dataset --zipf-exponent 1 token-norm-dist", 1, "--rand-task-id"),
        ("bench -m DIR prepare-dataset --random-lora-rank 4 token-norm-dist", 1, "--lora-dir"),
        (
            "bench -m mixtral-8x7b prepare-dataset --lora-dir a --task-id 0 --random-lora-rank 4 "
            "token-norm-dist",
            1,
            "type is 'mixtral'",
        ),
    ],
)
def test_a_mistake_takes_one_line(cli, words, status, message):
    said = cli(words, status=status)
    [line] = [line for line in said.err.splitlines() if not line.startswith("[tokenmill]")]
    assert line.startswith("tokenmill: error: ")
    assert message in line
    assert said.out == ""


def test_throughput_reports_consistent_figures(cli, cpu_llm):
    prompts = [tiny.prompt_of(5 + index, index) for index in range(6)]
    lines = [
        {"task_id": index, "input_ids": ids, "output_tokens": 4}
        for index, ids in enumerate(prompts)
    ]
    Path("data.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    said = cli(
        "bench --model DIR throughput --extra_llm_api_options small.yaml --dataset data.jsonl "
        "--backend pytorch --max_batch_size 4 --report_json out/report.json --request_json "
        "requests.json --output_json tokens.json --iteration_log steps.log"
    )
    report = read_json("out/report.json")
    speed, seconds = report["performance"], report["performance"]["total_latency_ms"] / 1000
    assert speed["system_output_throughput_tok_s"] * seconds == pytest.approx(24)
    assert speed["system_total_throughput_tok_s"] * seconds == pytest.approx(24 + 45)
    assert f"{speed['system_output_throughput_tok_s']:,.1f}" in said.out
    assert "random weights" in said.out
    assert report["world_info"]["max_batch_size"] == 4
    assert report["decoding_stats"]["prompt_tokens"] == 45
    assert report["startup"]["first_token_s"] > report["startup"]["load_s"] > 0
    assert all(0 < one["ttft_ms"] <= one["latency_ms"] for one in read_json("requests.json"))
    expected = [[one.outputs[0].token_ids] for one in cpu_llm.generate(prompts, exactly(4))]
    found = {one["task_id"]: one["output_ids"] for one in read_json("tokens.json")}
    assert found == dict(enumerate(expected))
    steps = [json.loads(line) for line in Path("steps.log").read_text().splitlines()]
    assert len(steps) == report["decoding_stats"]["steps"] == 8


def test_bench_reports_acceptance(cli, tiny_folder):
    drafter = f"decoding_type: Draft_Target, speculative_model: {tiny_folder}, max_concurrency: 1"
    Path("small.yaml").write_text(f"{SMALL}speculative_config: {{{drafter}}}\n")
    said = cli("bench latency TINY --isl 4 --osl 9 --num-requests 2 --report-json r").out
    counts = read_json("r")["decoding_stats"]
    assert counts["drafted_tokens"] == counts["accepted_drafts"] == 12
    assert (counts["acceptance_rate"], counts["acceptance_length"]) == (1, 4)
    assert "Draft_Target drafts" in said
    assert "Acceptance length 4.00" in " ".join(said.split())


def test_bench_takes_the_sizes_of_ranks_and_reports_them(cli):
    cli("bench throughput TINY --isl 2 --osl 3 --num-requests 1 --tp 2 --report-json r")
    world, speeds = (read_json("r")[part] for part in ("world_info", "performance"))
    assert (world["tp_size"], world["world_size"]) == (2, 2)
    assert speeds["output_throughput_per_gpu_tok_s"] * 2 == speeds["system_output_throughput_tok_s"]


def test_concurrency_rate_and_duration_limit_what_is_sent(cli):
    def sent(flags):
        cli(f"bench throughput TINY --isl 4 --osl 3 --num-requests 9 --request-json r {flags}")
        return [(one["sent_ms"], one["sent_ms"] + one["latency_ms"]) for one in read_json("r")]

    spans = sent("--concurrency 2 --streaming")
    assert len(spans) == 9
    assert max(sum(begin <= at < end for begin, end in spans) for at, _ in spans) == 2
    assert len({begin for begin, _ in sent("")}) == 1
    assert len({begin for begin, _ in sent("--request-rate 20")}) > 1
    assert len(sent("--concurrency 2 --duration 0")) == 2


def test_latency_streams_one_request_at_a_time(cli, device):
    Path("sampler.yaml").write_text("top_k: 5\ntop_p_min: 1e-3\n")
    cli(
        f"bench latency {ANYWHERE} --device {device} --isl 8 --osl 6 --warmup 0 "
        "--sampler-options sampler.yaml --report-json r"
    )
    report = read_json("r")
    assert (report["engine"]["device"], report["world_info"]["max_batch_size"]) == (device, 1)
    assert report["request_info"]["avg_output_length"] == 6
    stream = report["streaming_metrics"]
    assert stream["token_output_speed_tok_s"] * stream["avg_tpot_ms"] == pytest.approx(1000)


def test_a_sweep_has_a_row_for_each_level(cli):
    said = cli("bench sweep TINY --isl 4 --osl 3 --concurrency 4,1 --report-json r")
    assert [level["request_info"]["num_requests"] for level in read_json("r")["levels"]] == [2, 8]
    assert [line.split()[0] for line in said.out.splitlines()[-2:]] == ["1", "4"]


def test_a_sweep_drafts_nothing_from_its_earlier_levels(cli):
    def acceptance(**pool):
        drafter = {"decoding_type": "NGram", "max_draft_len": 3, "max_concurrency": 8} | pool
        Path("small.yaml").write_text(f"{SMALL}\nspeculative_config: {json.dumps(drafter)}")
        cli("bench sweep TINY --isl 4 --osl 16 --concurrency 1,2 --report-json r")
        # How many steps two clients share depends on when they send.
        return read_json("r")["levels"][1]["decoding_stats"] | {"steps": None}

    assert acceptance() == acceptance(is_public_pool=False) != acceptance(is_public_pool=True)


def test_a_sweep_is_plotted(cli):
    pytest.importorskip("matplotlib")
    cli("bench sweep TINY --isl 4 --osl 3 --concurrency 1,2 --plot curve.png")
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("phase", "rows"), [("decode", 3), ("prompt", 3 * 64)])
def test_layers_counts_the_work_of_one_step(cli, device, phase, rows):
    said = cli(
        f"bench layers {ANYWHERE} --device {device} --phase {phase} --batch-size 3 "
        "--context 64 --bandwidth 1 --tflops 2 --report-json r"
    )
    kernels = read_json("r")["kernels"]
    # After the second layer's attention, only the three rows that need logits go on.
    qkv, rest = 128 * (128 + 2 * 64), 128 * (128 + 3 * 192)
    least = 2 * (rows * (2 * qkv + rest) + 3 * (rest + 128 * VOCAB))
    assert least <= sum(kernel["flops"] for kernel in kernels) < 1.5 * least
    for kernel in kernels:
        floor = max(kernel["bytes"] / 1e6, kernel["flops"] / 2e6)
        assert (kernel["floor_us"] or 0) == pytest.approx(floor)
        assert kernel["name"] in said.out


def test_layers_profiles_a_batch_just_over_a_tile_whole(cli, device):
    cli(
        f"bench layers {ANYWHERE} --device {device} --batch-size 130 --context 64 "
        "--steps 4 --report-json r"
    )
    assert read_json("r")["steps"] == 4


@pytest.mark.parametrize("name", [*presets.CONFIGS, "llama-3.1-8b-fp8"])
def test_every_named_shape_runs_when_shrunk(cli, name):
    shrunk = {"num_hidden_layers": 1, "intermediate_size": 128, "hidden_size": 128}
    shrunk |= {"vocab_size": 256, "eos_token_id": 1}
    shrunk |= {} if "deepseek" in name else {"head_dim": 32}
    shrunk |= {"hybrid_override_pattern": "M"} if "nemotron" in name else {}
    Path("c.yaml").write_text(json.dumps({"model_kwargs": shrunk, "device": "cpu"}))
    cli(f"bench -m {name} latency --config c.yaml --isl 2 --osl 2 --warmup 0 --report-json r")
    engine = read_json("r")["engine"]
    assert engine["random_weights"]
    formats = {"fp8": "fp8", "awq": "awq", "gpt-oss": "mxfp4"}
    assert engine["quantization"] == next((formats[key] for key in formats if key in name), None)


def test_sizes_that_a_config_leaves_to_its_family_or_a_spec_file(cli):
    config = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    for name, more in {"gemma2": {}, "novel": {"words": 64, "mlps": 4}}.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config | more | {"model_type": name}))
    keys = "{vocab_size: $words, num_local_experts: $mlps, num_experts_per_tok: 2}"
    Path("spec.yaml").write_text(f"version: 1\nbase: mixtral\nconfig: {keys}\n")
    flags = "-m novel --model-spec spec.yaml --load-format dummy --device cpu"
    cli(f"bench latency {flags} --isl 20 --osl 2 --warmup 0")
    cli(f"bench layers {flags} --context 16 --steps 2 --routing-skew 1")
    lengths = "--num-requests 1 --input-mean 200 --output-mean 1"
    said = cli(f"bench prepare-dataset -m gemma2 token-norm-dist {lengths}")
    assert 240_000 < max(json.loads(said.out)["input_ids"]) < 256_000


def test_a_typed_flag_outranks_the_file_and_sections_merge(cli):
    text = f"{SMALL}max_batch_size: 3\nmax_num_tokens: 50\nkv_cache_config:\n  max_tokens: 640\n"
    Path("small.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    said = cli(
        "bench latency TINY --osl 2 --max_batch_size 5 --kv_cache_free_gpu_mem_fraction 0.5 "
        "--report-json r"
    )
    report = read_json("r")
    world = report["world_info"]
    assert (world["max_batch_size"], world["max_num_tokens"]) == (5, 50)
    assert (world["kv_cache_percentage"], report["engine"]["kv_cache_tokens"]) == (0.5, 640)
    assert "max_batch_size is 3 in small.yaml; using 5" in said.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\n\tb: 2\n", "line 2"),
        ("a:\xa01\nb: 2\n", "no-break spaces"),
        ("dtype: auto\ndtype: float16\n", "line 2: dtype is given twice"),
        ("- a\n", "name: value"),
        ("a: 1\n---\nb: 2\n", "line 2: expected a single document"),
        ("revision: 2025-13-01\n", "small.yaml: month"),
        ("max_batch: 2\n", "did you mean 'max_batch_size'"),
        ("kv_cache_config: 2\n", "kv_cache_config must be"),
        ("kv_cache_config: {event_buffer_max_size: on}", "must be an integer, not True"),
    ],
)
def test_a_bad_yaml_file_is_explained(cli, text, message):
    Path("small.yaml").write_text(text, encoding="utf-8")
    assert message in cli("bench latency TINY", status=1).err


def test_a_dataset_reads_as_people_save_it(cli):
    lines = [
        '{"task_id": 0, "input_ids": [7, 8.0], "output_tokens": 2.0}',
        " ",
        '{"logits": [7], "output_tokens": 3, "note": "ignored"}',
        '{"task_id": "c", "prompt": "red\u2028", "input_ids": null, "output_tokens": 1}',
    ]
    Path("d").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    cli("bench throughput TINY --dataset d --request-json r")
    found = {one["task_id"]: (one["input_tokens"], one["output_tokens"]) for one in read_json("r")}
    assert found == {0: (2, 2), 1: (1, 3), "c": (5, 1)}
    sent = json.dumps(read_prompts(Path("d"), None))  # by bench serve
    assert sent == json.dumps([[[7, 8], 2], [[7], 3], ["red\u2028", 1]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_ids": [7], "output_tokens": 2', "one JSON object a line"),
        ("[7]", "one JSON object a line"),
        ('{"task_id": NaN, "input_ids": [7], "output_tokens": 2}', '"task_id" must be'),
        ('{"input_ids": [7]}', '"output_tokens" is missing'),
        ('{"input_ids": [7], "output_tokens": 0}', "above 0"),
        ('{"input_ids": [], "output_tokens": 2}', 'needs "input_ids"'),
        (f'{{"input_ids": [{VOCAB}], "output_tokens": 2}}', f"{VOCAB} is not a token id"),
        ('{"input_ids": ["7"], "output_tokens": 2}', "'7' is not a token id"),
        ('{"input_ids": [7], "output_tokens": 2, "lora_request": {"a": 1}}', "lora_int_id"),
    ],
)
def test_a_bad_dataset_line_is_named_by_its_number(cli, line, message):
    Path("d").write_text(f'{{"input_ids": [7], "output_tokens": 2}}\n\n{line}\n')
    said = cli("bench throughput TINY --dataset d", status=1).err
    assert "d, line 3: " in said
    assert message in said


def test_prepared_datasets_have_the_lengths_asked_for(cli):
    def lengths(words):
        lines = map(json.loads, cli(f"bench -m DIR prepare-dataset {words}").out.splitlines())
        return [(len(line["input_ids"]), line["output_tokens"]) for line in lines]

    normal = "token-norm-dist --num-requests 200 --input-mean 20 --output-mean 3 --input-stdev 4"
    inputs, outputs = zip(*lengths(normal), strict=True)
    assert (round(sum(inputs) / 200), set(outputs)) == (20, {3})
    assert len(set(inputs)) > 10
    assert lengths(normal) == lengths(normal) != lengths(f"--random-seed 1 {normal}")
    uniform = "token-unif-dist --num-requests 50 --input-min 2 --input-max 3 --output-min 1"
    assert set(lengths(f"{uniform} --output-max 2")) == {(2, 1), (2, 2), (3, 1), (3, 2)}
    Path("qa").write_text('{"q": "red apple", "a": "red"}\n{"q": "too long", "a": "red"}\n')
    real = "real-dataset --dataset-name qa --dataset-input-key q --dataset-output-key a"
    assert lengths(f"{real} --max-input-len 3") == [(3, 1)]

    cli(f"bench -m DIR prepare-dataset --output d {normal}")
    cli("bench throughput TINY --dataset d --num_requests 7 --report-json r")
    assert read_json("r")["request_info"]["avg_input_length"] == sum(inputs[:7]) / 7


def test_bench_names_what_it_cannot_do(cli):
    Path("long").write_text('\n{"input_ids": [5], "output_tokens": 5000}\n')
    assert "long, line 2" in cli("bench throughput TINY --dataset long", status=1).err
    Path("echo").write_text("exclude_input_from_output: false")
    assert "exclude_input" in cli("bench throughput TINY --sampler-options echo", status=1).err


def test_bench_turns_on_what_its_other_settings_need(cli):
    text = f"{SMALL}enable_iter_perf_stats: false\nkv_cache_config:\n  host_cache_size: 1000000\n"
    Path("host.yaml").write_text(text)
    cli("bench throughput -m DIR --config host.yaml --num-requests 2 --osl 2 --iteration-log log")
    assert Path("log").read_text().count("iterLatencyMS") >= 2


def test_bench_uses_the_tokenizer_that_its_file_names_for_prompts_and_guides(cli):
    other = tiny.byte_fallback_tokenizer()
    tiny.write_model(Path("other"), other)
    Path("small.yaml").write_text(f"{SMALL}tokenizer: other\nguided_decoding_backend: xgrammar\n")
    Path("guide").write_text("guided_decoding: {regex: q}")
    Path("d").write_text('{"prompt": "zz", "output_tokens": 9}')
    cli(
        f"bench throughput TINY --dataset d --sampler-options guide --eos-id {tiny.EOS} "
        "--request-json requests --output-json tokens"
    )
    assert read_json("requests")[0]["input_tokens"] == 4  # The model's own gives 3.
    assert other.decode(read_json("tokens")[0]["output_ids"][0]) == "q"


def test_adapters_can_be_drawn_by_zipfs_law(cli):
    said = cli(
        "bench -m DIR prepare-dataset --lora-dir a --rand-task-id 5 7 --zipf-exponent 1 "
        "token-norm-dist --num-requests 1100 --input-mean 1 --output-mean 1"
    )
    ids = [json.loads(line)["lora_request"]["lora_int_id"] for line in said.out.splitlines()]
    assert [round(ids.count(number), -2) for number in (5, 6, 7)] == [600, 300, 200]


def test_bench_serve_refuses_a_line_with_an_adapter(cli):
    adapter = {"lora_name": "a", "lora_int_id": 1, "lora_path": "a"}
    line = {"input_ids": [5], "output_tokens": 1, "lora_request": adapter}
    Path("data").write_text(json.dumps(line))
    with pytest.raises(ValueError, match="line 1: bench serve cannot"):
        read_prompts(Path("data"), None)
