"""The docs' lists of arguments and of public names are complete and true."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

from tiny import exactly
from tokenmill import LLM, LlmArgs, SamplingParams, llmapi
from tokenmill._options import llm_args, settings
from tokenmill.llmapi.llm_args import DecodingBaseConfig
from tokenmill.lora_helper import LoraConfig

DOCS = Path(__file__).parents[2] / "docs"
CLASSES = {
    "LLM": LlmArgs,
    "SamplingParams": SamplingParams,
    "GuidedDecodingParams": llmapi.GuidedDecodingParams,
    "KvCacheConfig": llmapi.KvCacheConfig,
    "SchedulerConfig": llmapi.SchedulerConfig,
    "CudaGraphConfig": llmapi.CudaGraphConfig,
    "KvCacheRetentionConfig": llmapi.KvCacheRetentionConfig,
    "TokenRangeRetentionConfig": llmapi.KvCacheRetentionConfig.TokenRangeRetentionConfig,
    "LoraConfig": LoraConfig,
    "PeftCacheConfig": llmapi.PeftCacheConfig,
    "DecodingBaseConfig": DecodingBaseConfig,
    **{kind.__name__: kind for kind in DecodingBaseConfig.__subclasses__()},
}
REQUIRED = {"LLM": {"model": "."}, "Eagle3DecodingConfig": {"speculative_model": "."}}


def read_table():
    """(owner, name, class) for each name of each row."""
    pattern = r"^\| `?([\w ]+)`? \| (.*?) \| (works|no effect|not built) \|"
    rows = re.findall(pattern, (DOCS / "tensorrt-llm.md").read_text(), re.MULTILINE)
    return [
        (owner, name, kind) for owner, names, kind in rows for name in re.findall("`(.+?)`", names)
    ]


TABLE = read_table()


def listed(kind, owners):
    return [(owner, name) for owner, name, its in TABLE if its == kind and owner in owners]


def another_value(owner, name):
    default = CLASSES[owner].__dataclass_fields__[name].default
    if isinstance(default, bool):
        return not default
    return {"tokenizer_mode": "slow", "postprocess_tokenizer_dir": "."}.get(
        name, "other" if isinstance(default, str) else 2
    )


def construct(owner, **values):
    return CLASSES[owner](**REQUIRED.get(owner, {}), **values)


@pytest.mark.parametrize("owner", CLASSES)
def test_every_field_is_listed_once_in_its_class(owner):
    def kind(field):
        marks = [mark for mark in ("no_effect", "not_built") if mark in field.metadata]
        return marks[0].replace("_", " ") if marks else "works"

    own = inspect.get_annotations(CLASSES[owner])
    fields = [
        (owner, field.name, kind(field))
        for field in dataclasses.fields(CLASSES[owner])
        if field.name in own
    ]
    assert sorted(row for row in TABLE if row[0] == owner) == sorted(fields)


def test_every_option_of_generate_is_listed():
    options = {*inspect.signature(LLM.generate).parameters}
    options |= {*inspect.signature(LLM.generate_async).parameters}
    assert options - {"self", "not_built"} <= {row[1] for row in TABLE if row[0] == "generate"}


def test_whatever_works_is_read_somewhere():
    package = Path(inspect.getfile(LLM)).parents[1]
    readers = [*package.glob("_[gorl]*/*.py"), *package.glob("_*.py"), package / "llmapi/llm.py"]
    source = "".join(path.read_text() for path in readers if path.name != "llm_args.py")
    # An alias is read by moving it to the field that it stands for.
    aliases = re.findall(r'_take_alias\("\w+", "(\w+)"\)', inspect.getsource(llm_args))
    source += "".join(f".{alias}" for alias in aliases)
    source += "".join(f".{key}" for key in re.findall(r'"(\w+_parallel_size)"', source))
    source += inspect.getsource(llmapi.KvCacheConfig._refuse_sinks)
    assert [name for _, name in listed("works", CLASSES) if f".{name}" not in source] == []


@pytest.mark.parametrize(("owner", "name"), listed("no effect", CLASSES))
def test_what_has_no_effect_says_so_once(owner, name, capfd):
    settings.say_no_effect.cache_clear()
    for _ in range(2):
        construct(owner, **{name: another_value(owner, name)})
    assert len(re.findall(f"{name} .* has no effect", capfd.readouterr().err)) == 1


@pytest.mark.parametrize(("owner", "name"), listed("not built", CLASSES))
def test_what_is_not_built_raises_by_name(owner, name):
    with pytest.raises(NotImplementedError, match=name):
        construct(owner, **{name: another_value(owner, name)})


@pytest.mark.parametrize(("owner", "name"), listed("not built", ["generate", "class"]))
def test_options_and_classes_that_are_not_built_raise_by_name(cpu_llm, owner, name):
    uses = {
        "generate": lambda: cpu_llm.generate([7], **{name: object()}),
        "class": lambda: getattr(llmapi, name)(),
    }
    with pytest.raises(NotImplementedError, match=name):
        uses[owner]()


def test_every_class_that_is_not_built_is_listed():
    names = {name for _, name in listed("not built", ["class"])}
    assert {kind.__name__ for kind in settings.NotBuilt.__subclasses__()} == names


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
    pages = "".join(page.read_text() for page in DOCS.glob("*.md"))
    named = set(re.findall(r"\w+", " ".join(re.findall(r"(?<!`)`([^`\n]+)`", pages))))
    result = cpu_llm.generate([7], exactly(1))
    for thing in (cpu_llm, cpu_llm.tokenizer, cpu_llm.get_stats_async(), result, *result.outputs):
        assert {name for name in dir(thing) if not name.startswith("_")} <= named


def test_arguments_without_effect_change_no_result(make_llm, cpu_llm):
    def others(owner):
        return {name: another_value(owner, name) for _, name in listed("no effect", [owner])}

    llm = make_llm(kv_cache_config=others("KvCacheConfig"), **others("LLM"))
    result = llm.generate("red", exactly(8, **others("SamplingParams")))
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
