"""Each kernel's time in a step, beside the least that its bytes and FLOPs allow."""

from dataclasses import dataclass

from tokenmill import LLM, SamplingParams
from tokenmill._bench.dataset import random_tasks
from tokenmill._bench.report import Report, figure, format_engine, table
from tokenmill._bench.routing import Routing


def profiled_llm(routing: Routing | None) -> type[LLM]:
    """With a routing, its tokens take those experts."""
    replayed = [] if routing is None else routing.reshape(len(routing), -1).tolist()
    config = {"profile_kernels": True, "replayed_routes": replayed}
    return type("ProfiledLLM", (LLM,), {"_extra_config": config})


@dataclass(frozen=True)
class Ceilings:
    terabytes_per_second: float | None
    teraflops: float | None

    def or_measured(self, llm: LLM) -> "Ceilings":
        """Fills gaps with the sustained rates measured on an H100 SXM, if this is one."""
        info = llm.info
        if "H100 80GB HBM3" not in info["device_name"]:
            return self
        teraflops = 1300 if info["quantization"] == "fp8" else 700
        return Ceilings(self.terabytes_per_second or 3.23, self.teraflops or teraflops)

    def floor_us(self, moved: float, flops: float) -> float | None:
        limits = ((moved, self.terabytes_per_second), (flops, self.teraflops))
        return max((work / rate / 1e6 for work, rate in limits if work and rate), default=None)


def profile_decoding(llm: LLM, batch: int, context: int, steps: int, limits: Ceilings) -> Report:
    """The contexts are put in the prefix cache first, so that every timed step only decodes."""
    prompts = _prompts(llm, batch, context + 1, seed=0)
    _generate(llm, prompts, 1)
    _generate(llm, prompts, 2)  # A kernel's first call loads it.
    report = _profile(llm, prompts, steps, limits)
    if report["steps"] != steps:
        raise ValueError(
            f"{batch} sequences of {context} tokens did not run as one batch: lower --batch-size "
            "or --context, or give the KV cache more memory"
        )
    return report


def profile_prompts(llm: LLM, batch: int, context: int, limits: Ceilings) -> Report:
    _generate(llm, _prompts(llm, batch, context, seed=0), 1)
    return _profile(llm, _prompts(llm, batch, context, seed=1), 1, limits)


def _prompts(llm: LLM, batch: int, length: int, seed: int) -> list[list[int]]:
    tasks = random_tasks([(length, 1)] * batch, llm.info["vocab_size"], seed)
    return [task.input_ids for task in tasks]


def _generate(llm: LLM, prompts: list[list[int]], tokens: int) -> None:
    llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False))


def _profile(llm: LLM, prompts: list[list[int]], tokens: int, limits: Ceilings) -> Report:
    engine = llm._dispatcher.engine
    engine.take_kernel_times()
    before = engine.statistics()["steps"]
    _generate(llm, prompts, tokens)
    steps = engine.statistics()["steps"] - before
    kernels = [
        {
            "name": kernel["name"],
            "calls": kernel["calls"] / steps,
            "time_us": 1e6 * kernel["seconds"] / steps,
            "floor_us": limits.floor_us(kernel["bytes"] / steps, kernel["flops"] / steps),
            "bytes": kernel["bytes"] / steps,
            "flops": kernel["flops"] / steps,
        }
        for kernel in engine.take_kernel_times()
        if kernel["calls"] and kernel["name"] != "replay_routes"
    ]
    kernels.sort(key=lambda kernel: -kernel["time_us"])
    return {"steps": steps, "ceilings": vars(limits), "kernels": kernels}


def format_layers(report: Report) -> str:
    kernels, limits = report["kernels"], report["ceilings"]
    summed = ("calls", "time_us", "floor_us", "bytes", "flops")
    total: Report = {key: sum(kernel[key] or 0 for kernel in kernels) for key in summed}
    total["name"] = "Step"
    rows = [("Kernel", "Calls", "Time us", "Share", "Floor us", "Floor/time", "GB/s", "TFLOP/s")]
    for kernel in [*kernels, total]:
        time, floor = max(kernel["time_us"], 1e-3), kernel["floor_us"] or None
        rows.append(
            (
                kernel["name"],
                figure(kernel["calls"]),
                figure(time),
                f"{time / max(total['time_us'], 1e-3):.1%}",
                figure(floor),
                f"{floor / time:.0%}" if floor else "-",
                figure(kernel["bytes"] / time / 1e3 or None),
                figure(kernel["flops"] / time / 1e6 or None, 2),
            )
        )
    floors = "give --bandwidth and --tflops for floors on this device"
    if any(limits.values()):
        floors = (
            f"floors at {figure(limits['terabytes_per_second'], 2)} TB/s and "
            f"{figure(limits['teraflops'])} TFLOP/s"
        )
    return (
        f"{format_engine(report)}\nOne {report['phase']} step at batch {report['batch_size']} and "
        f"context {report['context']}, the mean of {report['steps']}; {floors}\n\n{table(rows)}"
    )
