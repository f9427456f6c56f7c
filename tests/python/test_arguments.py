"""The docs' lists of arguments and of public names are complete and true."""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

from tiny import exactly
from tokenmill import LLM, LlmArgs, SamplingParams, _core, llmapi
from tokenmill._options import decoding_configs, settings, tuning

DOCS = Path(__file__).parents[2] / "docs"
PAGES = "".join(page.read_text() for page in DOCS.glob("*.md"))
NAMED = set(re.findall(r"\w+", " ".join(re.findall(r"(?<!`)`([^`\n]+)`", PAGES))))
REFERENCE = runpy.run_path(DOCS.parent / "scripts/arguments.py")
REQUIRED = {LlmArgs: {"model": "."}, llmapi.Eagle3DecodingConfig: {"speculative_model": "."}}
OTHER_VALUES = {
    "tokenizer_mode": "slow",
    "postprocess_tokenizer_dir": ".",
    "use_kv_cache_manager_v2": True,
    "pp_partition": [1, 1],
    "env_overrides": {"TRTLLM_ENABLE_PDL": 1},
}


def marked(mark, kinds=REFERENCE["CLASSES"]):
    return [(kind, field.name) for kind in kinds for field in REFERENCE["fields"](kind, mark)]


def another_value(kind, name):
    default = kind.__dataclass_fields__[name].default
    if isinstance(default, bool):
        return not default
    if name.endswith("_config"):
        return {"allowed_backends": []} if name in ("nvfp4_gemm_config", "cp_config") else {}
    return OTHER_VALUES.get(name, "other" if isinstance(default, str) else 2)


def construct(kind, name):
    return kind(**REQUIRED.get(kind, {}), **{name: another_value(kind, name)})


def test_the_reference_is_current():
    assert REFERENCE["page"]() == (DOCS / "arguments.md").read_text(), "run scripts/arguments.py"
    exported = [kind for kind in vars(llmapi).values() if hasattr(kind, "__dataclass_fields__")]
    checked = {kind for kind in exported if issubclass(kind, settings.Settings)}
    for kind in checked - set(REFERENCE["CLASSES"]):
        assert kind.__module__ == tuning.__name__
        assert kind.__name__ in NAMED


def test_whatever_works_has_a_meaning_and_is_read_somewhere():
    package = Path(inspect.getfile(LLM)).parents[1]
    readers = [*package.glob("_[egiorl]*/*.py"), package / "llmapi/llm.py"]
    declaring = ("llm_args.py", "decoding_configs.py")
    source = "".join(path.read_text() for path in readers if path.name not in declaring)
    source += inspect.getsource(llmapi.RequestOutput)
    source += inspect.getsource(llmapi.KvCacheConfig._refuse_sinks)
    # An alias is read by moving it to the field that it stands for.
    source += str(re.findall(r'_take_alias\("\w+", "(\w+)"\)', inspect.getsource(decoding_configs)))
    for kind, name in marked(None):
        about = kind.__dataclass_fields__[name].metadata
        assert about["meaning"], name
        assert "path" in about or re.search(rf"[.'\"]{name}\b", source), name


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kv_cache": {"max_token": 1}}, "kv_cache has no field max_token"),
        ({"scheduler": {"queue": "lifo"}}, "queue cannot be 'lifo'"),
        ({"graphs": {"sizes": [1, 0]}}, "graphs.sizes is 0; it must be at least 1$"),
        ({"lora": {"device_memory_fraction": 0}}, "is 0; it must be above 0 and at most 1"),
        ({"speculation": {"ngram": {"max_size": 33}}}, "ngram.max_size is 33"),
    ],
)
def test_the_core_refuses_what_its_tables_do_not_allow(config, message):
    with pytest.raises(ValueError, match=message):
        _core.check_config({"model": "."} | config)


def test_the_switches_of_the_scheduler_reach_the_core():
    given = llmapi.SchedulerConfig(enable_pacing=False)
    scheduler = settings.to_core(given)["scheduler"]
    assert (scheduler["pacing"], scheduler["batch_trimming"]) == (False, True)


@pytest.mark.parametrize(("kind", "name"), marked("no_effect"))
def test_what_has_no_effect_says_so_once(kind, name, capfd):
    settings.say_no_effect.cache_clear()
    for _ in range(2):
        construct(kind, name)
    assert len(re.findall(f"{name} .* has no effect", capfd.readouterr().err)) == 1


@pytest.mark.parametrize(("kind", "name"), marked("not_built"))
def test_what_is_not_built_raises_by_name(kind, name):
    with pytest.raises(NotImplementedError, match=name):
        construct(kind, name)


def test_the_docs_name_the_options_of_generate_and_what_else_is_not_built(cpu_llm):
    options = {*inspect.signature(LLM.generate).parameters}
    options |= {*inspect.signature(LLM.generate_async).parameters}
    assert options - {"self", "not_built"} <= NAMED
    assert "scheduling_params" in NAMED
    with pytest.raises(NotImplementedError, match="scheduling_params"):
        cpu_llm.generate([7], scheduling_params=object())
    with pytest.raises(NotImplementedError, match="context_only"):
        cpu_llm.generate(
            [7], disaggregated_params=llmapi.DisaggregatedParams(request_type="context_only")
        )


def test_the_public_modules_are_those_listed_and_export_what_they_define():
    root = Path(inspect.getfile(LLM)).parents[2]
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.glob("tokenmill/**/*.py")
    }
    public = {name: path for name, path in files.items() if "._" not in name}
    paths = re.findall(r"`(\.[\w.]+)`", (DOCS / "tensorrt-llm.md").read_text().split("\n## ")[0])
    assert set(public) == {f"tokenmill{path}" for path in ["", ".errors", *paths]}
    for name, path in public.items():
        defined = re.findall(
            r"(?m)^(?:class |def |(?=\w+ = |\w+: ))([A-Za-z]\w*)", path.read_text()
        )
        module = importlib.import_module(name)
        assert set(defined) <= set(module.__all__) <= set(vars(module))


def test_the_docs_name_every_public_member(cpu_llm):
    result = cpu_llm.generate([7], exactly(1))
    for thing in (cpu_llm, cpu_llm.tokenizer, cpu_llm.get_stats_async(), result, *result.outputs):
        assert {name for name in dir(thing) if not name.startswith("_")} <= NAMED


def test_arguments_without_effect_change_no_result(make_llm, cpu_llm):
    def others(kind):
        return {name: another_value(kind, name) for _, name in marked("no_effect", [kind])}

    llm = make_llm(kv_cache_config=others(llmapi.KvCacheConfig), **others(LlmArgs))
    result = llm.generate("red", exactly(8, **others(SamplingParams)))
    assert result.outputs == cpu_llm.generate("red", exactly(8)).outputs


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_batchsize": 4}, ValueError, "no setting 'max_batchsize'; did you mean 'max_batch_s"),
        ({"kv_cache_config": {"fraction": 1}}, ValueError, "KvCacheConfig has no setting"),
        ({"kv_cache_config": {"max_tokens": "9"}}, ValueError, "KvCacheConfig.max_tokens must be"),
        ({"kv_cache_config": {"tokens_per_block": 24}}, ValueError, "tokens_per_block"),
        ({"kv_cache_config": {"dtype": "nvfp4"}}, NotImplementedError, "nvfp4"),
        ({"cuda_graph_config": {"batch_sizes": [4], "max_batch_size": 8}}, ValueError, "largest"),
        ({"scheduler_config": {"waiting_queue_policy": "x"}}, ValueError, "'fcfs' or 'priority'"),
        ({"speculative_config": "NGram"}, ValueError, "speculative_config must be"),
        ({"device": "gpu"}, ValueError, "device must be 'auto' or 'cuda' or 'cpu'"),
        ({"max_seq_len": 2**40}, ValueError, "max_seq_len must be at most"),
        ({"model_kwargs": {"a": {1}}}, ValueError, "model_kwargs"),
        ({"model_kwargs": {"rope_thetta": 1}}, ValueError, "model_kwargs .* rope_thetta"),
        ({"model_kwargs": {"text_config": {"layers": 1}}}, ValueError, "the key layers"),
        ({"model_kwargs": {"rope_scaling": {"factr": 2}}}, ValueError, r"rope_scaling\.factr"),
        ({"model_kwargs": {"sliding_window": 9}}, ValueError, "sliding_window, which this model"),
        ({"revision": "main"}, ValueError, "needs a Hub id"),
    ],
)
def test_a_bad_argument_is_refused_by_name(tiny_folder, arguments, error, message):
    with pytest.raises(error, match=message):
        LLM(tiny_folder, load_format="dummy", **arguments)


def test_model_kwargs_may_name_what_the_config_leaves_out(make_llm):
    known = {"attention_bias": True, "torch_dtype": "float16", "use_cache": False}
    assert make_llm(model_kwargs=known, dtype="auto").info["dtype"] == "float16"


def test_sink_tokens_are_refused_wherever_a_window_would_drop_them(make_llm):
    sinks = {"sink_token_length": 4}
    assert make_llm(kv_cache_config=sinks).info["attention_window"] == 0
    with pytest.raises(NotImplementedError, match=r"sink_token_length .*here 64"):
        llmapi.KvCacheConfig(max_attention_window=[64], **sinks)
    mistral = {"model_type": "mistral", "sliding_window": 9}
    with pytest.raises(NotImplementedError, match=r"sink_token_length .*here 9"):
        make_llm(kv_cache_config=sinks, model_kwargs=mistral)
