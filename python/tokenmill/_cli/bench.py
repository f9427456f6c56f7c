"""`tokenmill bench`. Commands import what needs numpy themselves, so that --help is quick."""

import json
import math
import re
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from tokenmill import LlmArgs
from tokenmill._bench.dataset import Task
from tokenmill._bench.driver import Load, Run, measure, warm_up
from tokenmill._bench.writing import check_can_write, write_text
from tokenmill._cli import bench_encode, bench_serve, prepare_dataset
from tokenmill._cli.bench_flags import (
    Model,
    ModelFlags,
    NumRequests,
    ReportFlags,
    ReportJson,
    SchedulingFlags,
    WorkloadFlags,
)
from tokenmill._cli.bench_routing import ReplayFlags, expert_counts
from tokenmill._cli.options import EngineFlags, load, with_flag_groups
from tokenmill.llmapi import KvCacheConfig

app = typer.Typer(rich_markup_mode=None)
app.add_typer(prepare_dataset.app, name="prepare-dataset")
app.command("serve")(bench_serve.serve)
app.command("encode")(bench_encode.encode)
Duration = Annotated[
    float | None, Option(min=0, max=1e6, help="Send no more after this many seconds.")
]


@app.callback(invoke_without_command=True)
@with_flag_groups
def _bench(context: typer.Context, model: ModelFlags) -> None:
    """Measure throughput, latency and kernels."""
    context.obj = model
    if context.invoked_subcommand is None:
        print(context.get_help())


def _llm_arguments(
    model: Model,
    engine: EngineFlags,
    scheduling: SchedulingFlags,
    files: ReportFlags | None = None,
    **defaults: Any,
) -> dict[str, Any]:
    load_format = "dummy" if model.is_preset else "auto"
    common: dict[str, Any] = {"load_format": load_format, "kv_cache_config": {}}
    typed = {"revision": model.revision, **(_logging(files) if files else {})}
    arguments = engine.llm_arguments(common | defaults, scheduling, **typed)
    if isinstance(cache := arguments["kv_cache_config"], dict):
        cache.setdefault("enable_block_reuse", bool(cache.get("host_cache_size")))
    return arguments


class _Session:
    """A warm LLM, sized for a workload."""

    def __init__(
        self,
        model: Model,
        arguments: dict[str, Any],
        workload: WorkloadFlags,
        scheduling: SchedulingFlags,
        tasks: list[Task],
    ) -> None:
        from tokenmill._bench import report

        self._params = params = workload.params(scheduling.beam_width)
        if params.use_beam_search:
            arguments = {"max_beam_width": params._sequences} | arguments
        self._dataset = str(workload.dataset or "random token ids")
        longest = max(tasks, key=lambda task: len(task.input_ids) + task.output_tokens)
        needed = len(longest.input_ids) + longest.output_tokens

        started = time.monotonic()
        try:
            self.llm = load(model.source, {"max_seq_len": needed} | arguments)
        except ValueError as error:
            if "max_seq_len" in arguments or not re.search("max_seq_len (is|must)", str(error)):
                raise
            raise ValueError(f"{longest.source} takes {needed} tokens: {error}") from None
        self._load_seconds = time.monotonic() - started
        if self.llm._encoder:
            raise ValueError(
                f"{model.name} is an encoder: measure it with `tokenmill bench encode`"
            )
        if (limit := self.llm.info["max_seq_len"]) < needed:
            raise ValueError(
                f"{longest.source} takes {needed} tokens, and a sequence can have {limit}"
            )
        first_token = warm_up(self.llm, tasks, params, workload.warmup)
        self._first_token_seconds = first_token and first_token - started
        self._engine = report.describe_engine(self.llm, model.name)

    def measure(self, tasks: list[Task], load: Load) -> tuple[Run, dict[str, Any]]:
        from tokenmill._bench import report

        run = measure(self.llm, tasks, self._params, load)
        if self._first_token_seconds is None:
            wait = min(one.first_token - one.sent for one in run.timings)
            self._first_token_seconds = self._load_seconds + wait
        return run, report.summarise(run, self._dataset, len(self.llm.info["ranks"]))

    def describe(self) -> dict[str, Any]:
        startup = {
            "load_s": self._load_seconds,
            "first_token_s": self._first_token_seconds,
            "phases_s": self.llm.info["startup"],
        }
        return self._engine | {"startup": startup}

    def run_and_report(self, tasks: list[Task], load: Load, files: ReportFlags) -> None:
        from tokenmill._bench import report

        with self.llm:
            run, figures = self.measure(tasks, load)
        figures = self.describe() | figures
        print(report.format_run(figures))
        if files.report_json:
            write_text(files.report_json, report.to_json(figures))
        if files.request_json:
            write_text(files.request_json, report.to_json(report.request_records(run)))
        if files.output_json:
            write_text(files.output_json, json.dumps(report.output_records(run)) + "\n")
        if files.iteration_log:
            write_text(files.iteration_log, "".join(f"{json.dumps(it)}\n" for it in run.iterations))


def _logging(files: ReportFlags) -> dict[str, Any]:
    check_can_write(*vars(files).values())
    return {"enable_iter_perf_stats": True, "max_stats_len": 2**20} if files.iteration_log else {}


@app.command()
@with_flag_groups
def throughput(
    *,
    context: typer.Context,
    model_flags: ModelFlags,
    workload: WorkloadFlags,
    num_requests: NumRequests = 0,
    concurrency: Annotated[int, Option(min=-1, help="Requests open at once; -1: all.")] = -1,
    request_rate: Annotated[
        float, Option(help="Poisson arrivals a second; inf: all at once.")
    ] = math.inf,
    duration: Duration = None,
    streaming: Annotated[bool, Option("--streaming", help="Read tokens as they come.")] = False,
    files: ReportFlags,
    engine: EngineFlags,
    scheduling: SchedulingFlags,
) -> None:
    """Output tokens per second over a queue of requests."""
    if concurrency == 0 or not request_rate > 0:
        raise ValueError(f"--{'request-rate' if concurrency else 'concurrency'} must be above 0")
    if duration is not None and concurrency < 0 and request_rate == math.inf:
        raise ValueError("--duration needs --concurrency or --request-rate: all are sent at once")
    sending = Load(
        concurrency=None if concurrency < 0 else concurrency,
        request_rate=None if request_rate == math.inf else request_rate,
        duration=duration,
        streaming=streaming,
        seed=workload.random_seed,
    )
    with model_flags.open(context) as model:
        arguments = _llm_arguments(model, engine, scheduling, files)
        tasks = workload.tasks(model, arguments, num_requests, default_count=256, default_osl=128)
        _Session(model, arguments, workload, scheduling, tasks).run_and_report(
            tasks, sending, files
        )


@app.command()
@with_flag_groups
def latency(
    *,
    context: typer.Context,
    model_flags: ModelFlags,
    workload: WorkloadFlags,
    num_requests: Annotated[
        int, Option(min=0, help="0: the whole dataset, or 3 random requests.")
    ] = 0,
    concurrency: Annotated[int, Option(min=1, help="Streams at once.")] = 1,
    duration: Duration = None,
    files: ReportFlags,
    engine: EngineFlags,
    scheduling: SchedulingFlags,
) -> None:
    """Time to the first token, and the speed of one stream."""
    sending = Load(concurrency, duration=duration, streaming=True, seed=workload.random_seed)
    with model_flags.open(context) as model:
        batch = concurrency * workload.params(scheduling.beam_width)._sequences
        arguments = _llm_arguments(model, engine, scheduling, files, max_batch_size=batch)
        tasks = workload.tasks(
            model, arguments, num_requests, default_count=3 * concurrency, default_osl=256
        )
        _Session(model, arguments, workload, scheduling, tasks).run_and_report(
            tasks, sending, files
        )


@app.command()
@with_flag_groups
def sweep(
    *,
    context: typer.Context,
    model_flags: ModelFlags,
    workload: WorkloadFlags,
    concurrency: Annotated[str, Option(help="The levels, between commas.")] = "1,4,16,64,256",
    rounds: Annotated[int, Option(min=1, help="Requests for each unit of concurrency.")] = 2,
    plot: Annotated[Path | None, Option(help="Draw the curve in a .png, .svg or .pdf.")] = None,
    report_json: ReportJson = None,
    engine: EngineFlags,
    scheduling: SchedulingFlags,
) -> None:
    """Throughput against one user's speed, at several levels of concurrency."""
    from tokenmill._bench.report import to_json
    from tokenmill._bench.sweep import check_can_plot, format_sweep, plot_sweep

    words = concurrency.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise ValueError(f"--concurrency takes levels such as 1,4,16, not {concurrency!r}")
    levels = sorted({int(word) for word in words})
    if plot:
        check_can_plot(plot)
    check_can_write(plot, report_json)
    with model_flags.open(context) as model:
        arguments = _llm_arguments(model, engine, scheduling)
        # Each level repeats the last one's requests, whose replies NGram's pool would give away.
        drafter = arguments.get("speculative_config")
        if isinstance(drafter, dict) and str(drafter.get("decoding_type")).lower() == "ngram":
            drafter.setdefault("is_public_pool", False)
        count = rounds * levels[-1]
        tasks = workload.tasks(model, arguments, count, default_count=count, default_osl=128)
        session = _Session(model, arguments, workload, scheduling, tasks)
        with session.llm:
            loads = {level: Load(level, seed=workload.random_seed) for level in levels}
            figures = [session.measure(tasks[: rounds * n], loads[n])[1] for n in levels]
    report = session.describe() | {"levels": figures}
    print(format_sweep(report))
    if report_json:
        write_text(report_json, to_json(report))
    if plot:
        plot_sweep(report, plot)


@app.command()
@with_flag_groups
def layers(
    *,
    command: typer.Context,
    model_flags: ModelFlags,
    phase: Annotated[Literal["decode", "prompt"], Option(help="The kind of step.")] = "decode",
    batch_size: Annotated[int, Option(min=1, help="Sequences.")] = 1,
    context: Annotated[
        int, Option(min=1, help="Tokens of each; decode rounds it up to whole blocks.")
    ] = 256,
    steps: Annotated[int, Option(min=2, help="Decode steps to average.")] = 16,
    bandwidth: Annotated[
        float | None, Option(min=0, max=1e9, help="The device's TB/s. Known for the H100 SXM.")
    ] = None,
    tflops: Annotated[
        float | None, Option(min=0, max=1e9, help="The device's TFLOP/s. Known for the H100 SXM.")
    ] = None,
    report_json: ReportJson = None,
    replay: ReplayFlags,
    engine: EngineFlags,
    scheduling: SchedulingFlags,
) -> None:
    """Each kernel's time in a step, beside its floor from bytes and FLOPs."""
    from tokenmill._bench import layers as profiling
    from tokenmill._bench.report import describe_engine, to_json

    check_can_write(report_json)
    with model_flags.open(command) as model:
        defaults: dict[str, Any] = {
            "kv_cache_config": {"enable_block_reuse": phase == "decode"},
            "scheduler_config": {"enable_pacing": False},  # It would cut the step to profile.
        }
        arguments = _llm_arguments(model, engine, scheduling, max_batch_size=batch_size, **defaults)
        if phase == "decode":
            checked = LlmArgs._from_mapping({"model": model.source, **arguments})
            block = (checked.kv_cache_config or KvCacheConfig()).tokens_per_block
            context = math.ceil(context / block) * block
        arguments = {"max_seq_len": context + 1 + steps} | arguments
        tokens, passes = (batch_size, steps) if phase == "decode" else (batch_size * context, 1)
        kind = profiling.profiled_llm(replay.routing(model, arguments, tokens, passes))
        with load(model.source, arguments, kind) as llm:
            limits = profiling.Ceilings(bandwidth, tflops).or_measured(llm)
            if phase == "decode":
                figures = profiling.profile_decoding(llm, batch_size, context, steps, limits)
            else:
                figures = profiling.profile_prompts(llm, batch_size, context, limits)
    shape = {"phase": phase, "batch_size": batch_size, "context": context}
    report = describe_engine(llm, model.name) | shape | figures
    print(profiling.format_layers(report))
    if report_json:
        write_text(report_json, to_json(report))


@app.command()
@with_flag_groups
def routing(
    *,
    context: typer.Context,
    model_flags: ModelFlags,
    dataset: Annotated[Path, Option(help="JSON lines, as prepare-dataset writes them.")],
    calibration_file_path: Annotated[Path, Option(help="Write the routing here.")],
    batch_size: Annotated[int, Option(min=1, help="The dataset's first requests to run.")] = 1,
    steps: Annotated[int, Option(min=1, help="Decode steps to record.")] = 16,
    engine: EngineFlags,
    scheduling: SchedulingFlags,
) -> None:
    """Record the experts that real prompts take, for `layers` to replay."""
    from tokenmill._bench.routing import collect, to_calibration

    check_can_write(calibration_file_path)
    with model_flags.open(context) as model:
        arguments = _llm_arguments(model, engine, scheduling, max_batch_size=batch_size)
        experts, _ = expert_counts(model, arguments)
        tasks = WorkloadFlags(dataset=dataset).tasks(model, arguments, batch_size, 0, 0)
        prompts = [task.input_ids for task in tasks]
        arguments = {"max_seq_len": max(map(len, prompts)) + 1 + steps} | arguments
        with load(model.source, arguments) as llm:
            recorded = collect(llm, prompts, steps)
    write_text(calibration_file_path, to_calibration(recorded, experts))
    print(
        f"Wrote {calibration_file_path}: iteration 0 has {recorded[0].shape[1]} prompt tokens, and "
        f"iterations 1 to {steps} decode {len(prompts)} each."
    )
