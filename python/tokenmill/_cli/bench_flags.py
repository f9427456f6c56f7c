"""The groups of flags that `tokenmill bench` commands share."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer
from typer import Option

from tokenmill import SamplingParams, _core
from tokenmill._bench import presets
from tokenmill._bench.dataset import Task, random_tasks, read_tasks
from tokenmill._cli.options import LogLevel, flag, set_log_level
from tokenmill._files import find_model, find_vocabulary, read_model_json, read_yaml
from tokenmill._options.engine_config import engine_config
from tokenmill._options.llm_args import LlmArgs
from tokenmill._options.settings import say_no_effect
from tokenmill._text.tokenizer import Tokenizer
from tokenmill._text.tokenizer_files import load_tokenizer

_SHAPES = ", ".join(presets.SHAPES)
_Policy = Literal["guaranteed_no_evict", "max_utilization", "static_batch"]
Dataset = Annotated[Path | None, Option(help="JSON lines, as prepare-dataset writes them.")]
NumRequests = Annotated[int, Option(min=0, help="0: the whole dataset, or 256 random requests.")]
ReportJson = Annotated[Path | None, Option(help="Write the figures here.")]
Warmup = Annotated[int, Option(min=0, help="Short requests to run first, untimed.")]


class Sizes(NamedTuple):
    vocabulary: int
    experts: int  # in a layer
    experts_per_token: int


@dataclass
class Model:
    name: str  # for reports
    source: str | Path  # for LLM
    revision: str | None
    is_preset: bool

    @functools.cached_property
    def _folder(self) -> Path:
        return find_model(self.source, self.revision, weights=False)

    def tokenizer(self, source: Any = None, revision: str | None = None) -> Tokenizer:
        """Its own, unless `LLM`'s arguments `tokenizer` and `tokenizer_revision` name another."""
        if source is not None or revision is not None:
            return load_tokenizer(self.source if source is None else source, revision)
        if find_vocabulary(self._folder) is None:
            raise ValueError(f"text needs a tokenizer, and {self.name} has none")
        return load_tokenizer(self._folder, None)

    def config(self) -> dict[str, Any]:
        return read_model_json(self._folder / "config.json")

    def sizes(self, arguments: dict[str, Any]) -> Sizes:
        """In an LLM with these arguments."""
        changes = {name: arguments.get(name) for name in ("model_kwargs", "model_spec")}
        args = LlmArgs._from_mapping({"model": self.source, **changes})
        return Sizes(*_core.model_sizes(engine_config(args, self._folder, None)))


@dataclass
class ModelFlags:
    """They may come before the command, as in trtllm-bench, or after it."""

    model: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            help=f"A folder, a Hub id, or a shape to fill with random weights: {_SHAPES}; the "
            "16-bit ones also with -fp8 after them.",
        ),
    ] = None
    model_path: Annotated[
        str | None, Option(help="The checkpoint's folder, if --model is only its name.")
    ] = None
    revision: Annotated[str | None, Option(help="The Hub's branch, tag or commit.")] = None
    workspace: Annotated[str | None, Option("--workspace", "-w", hidden=True)] = None
    log_level: LogLevel = None

    @contextlib.contextmanager
    def open(self, context: typer.Context) -> Iterator[Model]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        flags = dataclasses.replace(context.find_object(ModelFlags) or self, **given)
        set_log_level(flags.log_level)
        if flags.workspace is not None:
            say_no_effect("--workspace")
        source = flags.model_path or flags.model
        if source is None:
            raise ValueError(f"give --model: a folder, a Hub id or one of {_SHAPES}")
        if presets.is_preset(source):
            with presets.preset_folder(source) as folder:
                yield Model(source, folder, flags.revision, is_preset=True)
        elif "/" not in source and not Path(source).exists():
            raise ValueError(
                f"{source!r} is not a folder, a Hub id (owner/name) or one of {_SHAPES}"
            )
        else:
            yield Model(flags.model or source, source, flags.revision, is_preset=False)


@dataclass
class WorkloadFlags:
    dataset: Dataset = None
    isl: Annotated[
        int | None, Option(min=1, help="Without --dataset: random prompts this long. Default: 128.")
    ] = None
    osl: Annotated[
        int | None,
        Option(min=1, help="Without --dataset: tokens to generate. Default: 128; latency, 256."),
    ] = None
    random_seed: Annotated[int, Option(min=0, help="For prompts and arrival times.")] = 420
    warmup: Warmup = 2
    eos_id: Annotated[int, Option(help="The end token; -1 ignores end tokens.")] = -1
    sampler_options: Annotated[
        Path | None, Option(help="A YAML file of SamplingParams. Default: greedy.")
    ] = None

    def tasks(
        self,
        model: Model,
        arguments: dict[str, Any],
        count: int,
        default_count: int,
        default_osl: int,
    ) -> list[Task]:
        """For an LLM with these arguments. A `count` of 0 is the whole dataset."""
        vocab_size = model.sizes(arguments).vocabulary
        if self.dataset is None:
            lengths = (self.isl or 128, self.osl or default_osl)
            return random_tasks([lengths] * (count or default_count), vocab_size, self.random_seed)
        if self.isl or self.osl:
            raise ValueError("give either --dataset or --isl and --osl")
        named = arguments.get("tokenizer"), arguments.get("tokenizer_revision")
        tokenizer = functools.cache(lambda: model.tokenizer(*named))  # Ids need none.
        return read_tasks(
            self.dataset, vocab_size, lambda text: tokenizer().encode(text), count or None
        )

    def params(self, beam_width: int | None) -> SamplingParams:
        options = read_yaml(self.sampler_options) if self.sampler_options else {}
        if "max_tokens" in options:
            raise ValueError(f"{self.sampler_options}: max_tokens comes from --osl or --dataset")
        if options.get("exclude_input_from_output") is False:
            raise ValueError(
                f"{self.sampler_options}: exclude_input_from_output must stay on, or prompts would "
                "count as output"
            )
        defaults = {"end_id": self.eos_id, "detokenize": False, "max_tokens": None}
        if (beam_width or 1) > 1:
            defaults |= {"use_beam_search": True, "best_of": beam_width}
        return SamplingParams._from_mapping(defaults | options)


@dataclass
class SchedulingFlags:
    """trtllm-bench's remaining engine flags."""

    scheduler_policy: _Policy | None = flag(
        "scheduler_config.capacity_scheduler_policy", "--scheduler-policy"
    )
    chunked_context: bool | None = flag(
        "enable_chunked_prefill", "--enable-chunked-context/--disable-chunked-context"
    )
    load_format: Literal["auto", "dummy"] | None = flag("load_format")
    backend: str | None = flag("backend")
    beam_width: int | None = flag("max_beam_width", "--beam-width")
    tp: int | None = flag("tensor_parallel_size", "--tp")
    pp: int | None = flag("pipeline_parallel_size", "--pp")
    ep: int | None = flag("moe_expert_parallel_size", "--ep")


@dataclass
class ReportFlags:
    report_json: ReportJson = None
    request_json: Annotated[Path | None, Option(help="Write each request's times here.")] = None
    output_json: Annotated[Path | None, Option(help="Write each request's tokens here.")] = None
    iteration_log: Annotated[Path | None, Option(help="Write a JSON line for each step.")] = None
