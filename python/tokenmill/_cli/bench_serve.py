"""`tokenmill bench serve`."""

import itertools
import json
import math
import os
import random
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer
from typer import Option

from tokenmill._bench.http_workload import Prompt, random_prompts, read_prompts
from tokenmill._bench.writing import check_can_write, write_text
from tokenmill._cli.bench_flags import Dataset, ModelFlags, NumRequests, ReportJson, Warmup
from tokenmill._cli.options import with_flag_groups

_CLIENTS_PER_PROCESS = 64
_WARMUP_TOKENS = 16


@dataclass
class RequestFlags:
    endpoint: Annotated[
        Literal["completions", "chat", "responses", "messages"], Option(help="The route.")
    ] = "completions"
    dataset: Dataset = None
    isl: Annotated[int | None, Option(min=1, help="Words or ids a prompt. Default: 128.")] = None
    osl: Annotated[int | None, Option(min=1, help="Tokens to generate. Default: 128.")] = None
    vocab_size: Annotated[
        int | None, Option(min=1, help="Send random ids below this, in place of words.")
    ] = None
    num_requests: NumRequests = 0
    ignore_eos: Annotated[
        bool, Option("--ignore-eos/--no-ignore-eos", help="Sends ignore_eos, which OpenAI lacks.")
    ] = True
    extra_body: Annotated[str, Option(help="JSON fields for every request; null drops one.")] = "{}"

    def prompts(self, draw: random.Random) -> list[Prompt]:
        if self.dataset is None:
            lengths = (self.isl or 128, self.osl or 128)
            prompts = random_prompts(self.num_requests or 256, lengths, self.vocab_size, draw)
        elif self.isl or self.osl or self.vocab_size:
            raise ValueError("give either --dataset or --isl, --osl and --vocab-size")
        else:
            prompts = read_prompts(self.dataset, self.num_requests or None)
        if self.endpoint != "completions" and any(isinstance(one.input, list) for one in prompts):
            raise ValueError(f"--endpoint {self.endpoint} takes text, not token ids")
        return prompts

    def common_fields(self) -> dict[str, Any]:
        try:
            extra = {**json.loads(self.extra_body)}
        except (ValueError, TypeError):
            raise ValueError(f"--extra-body must be a JSON object, not {self.extra_body}") from None
        fields: dict[str, Any] = {"temperature": 0, "stream": True}
        if self.endpoint in ("completions", "chat"):
            fields["stream_options"] = {"include_usage": True}
        return fields | {"ignore_eos": self.ignore_eos or None} | extra

    def body(self, prompt: Prompt, common: dict[str, Any]) -> bytes:
        given: dict[str, Any] = {"messages": [{"role": "user", "content": prompt.input}]}
        if self.endpoint in ("completions", "responses"):
            given = {"prompt" if self.endpoint == "completions" else "input": prompt.input}
        limit = "max_output_tokens" if self.endpoint == "responses" else "max_tokens"
        fields = given | {limit: prompt.output_tokens} | common
        return json.dumps({name: one for name, one in fields.items() if one is not None}).encode()


@with_flag_groups
def serve(
    *,
    context: typer.Context,
    base_url: Annotated[str, Option(help="Such as http://localhost:8000/v1.")],
    model: Annotated[
        str | None, Option("--model", "-m", help="Default: the first that the endpoint lists.")
    ] = None,
    api_key: Annotated[str | None, Option(envvar="TOKENMILL_API_KEY", help="Its key.")] = None,
    requests: RequestFlags,
    concurrency: Annotated[int, Option(min=1, help="Requests open at once.")] = 64,
    request_rate: Annotated[
        float, Option(help="Poisson arrivals a second; inf: as fast as --concurrency allows.")
    ] = math.inf,
    processes: Annotated[
        int | None, Option(min=1, help="Client processes. Default: one for 64 open requests.")
    ] = None,
    warmup: Warmup = 2,
    random_seed: Annotated[
        int | None, Option(help="Default: a fresh one, so that no run meets another's cache.")
    ] = None,
    timeout: Annotated[
        float, Option(min=0.01, max=1e6, help="Seconds of silence that fail one.")
    ] = 600,
    report_json: ReportJson = None,
) -> None:
    """Throughput and latency of any OpenAI-style endpoint, through streaming clients."""
    try:
        from tokenmill._bench import http_client, http_report
    except ModuleNotFoundError as error:
        raise ValueError(f"this needs {error.name}: pip install 'tokenmill[serve]'") from None
    from tokenmill._bench.report import to_json

    if not request_rate > 0:
        raise ValueError("--request-rate must be above 0")
    if not base_url.startswith(("http://", "https://")):
        raise ValueError(f"--base-url must begin with http:// or https://, unlike {base_url!r}")
    check_can_write(report_json)
    draw = random.Random(random_seed)
    prompts, common = requests.prompts(draw), requests.common_fields()
    route = "chat/completions" if requests.endpoint == "chat" else requests.endpoint
    target = http_client.Target(base_url.rstrip("/"), route, api_key, timeout)
    model = model or (context.find_object(ModelFlags) or ModelFlags()).model
    common = {"model": model or http_client.first_model(target)} | common

    short = random_prompts(warmup, (_WARMUP_TOKENS, _WARMUP_TOKENS), requests.vocab_size, draw)
    for prompt in short:
        call = http_client.Call(0, requests.body(prompt, common))
        if failure := http_client.send(target, [call], concurrency=1, processes=1)[0].error:
            raise ValueError(f"the warm-up failed: {failure}")
    arrivals = itertools.accumulate((draw.expovariate(request_rate) for _ in prompts), initial=0.0)
    calls = [http_client.Call(next(arrivals), requests.body(prompt, common)) for prompt in prompts]
    processes = processes or min(math.ceil(concurrency / _CLIENTS_PER_PROCESS), os.cpu_count() or 1)
    outcomes = http_client.send(target, calls, concurrency, processes)

    url = f"{target.base_url}/{route}"
    endpoint = {"url": url, "model": common["model"], "concurrency": concurrency}
    report = {"endpoint": endpoint} | http_report.summarise(outcomes)
    if report_json:
        write_text(report_json, to_json(report))
    if report["request_info"]["num_requests"]:
        print(http_report.format_run(report))
    if errors := [one.error for one in outcomes if one.error]:
        raise ValueError(f"{len(errors)} of {len(outcomes)} requests failed, one with {errors[0]}")
