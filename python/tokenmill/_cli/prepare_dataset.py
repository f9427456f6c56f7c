"""`tokenmill bench prepare-dataset`."""

import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from tokenmill._bench.dataset import Task, format_tasks, json_lines, random_tasks
from tokenmill._bench.random_weights import write_random_adapter
from tokenmill._bench.writing import check_can_write, replacing
from tokenmill._cli.bench_flags import ModelFlags
from tokenmill._cli.options import with_flag_groups
from tokenmill.executor import LoRARequest

app = typer.Typer(rich_markup_mode=None)
Count = Annotated[int, Option(min=1, help="How many requests.")]
Length = Annotated[int, Option(min=1, help="Tokens.")]
Spread = Annotated[float, Option(min=0, help="Tokens.")]


@dataclass
class _Settings:
    model: ModelFlags
    output: Path | None
    seed: int
    lora_dir: Path | None
    adapter_ids: tuple[int, int]  # the least and the greatest
    zipf_exponent: float
    random_adapter: Path | None  # the folder of every id, if it is set

    def write_random(self, context: typer.Context, lengths: list[tuple[int, int]]) -> None:
        with self.model.open(context) as model:
            # A dataset may be for a model that runs only from a spec file, or on another server.
            config = model.config()
            inner = config.get("text_config")
            size = (config | inner if isinstance(inner, dict) else config).get("vocab_size")
            if not isinstance(size, int) or size < 1:
                size = model.sizes({}).vocabulary
            self.write(random_tasks(lengths, size, self.seed))

    def draw_adapter_ids(self, count: int) -> list[int]:
        source, (least, greatest) = random.Random(self.seed), self.adapter_ids
        if self.zipf_exponent == 0:
            return [source.randint(least, greatest) for _ in range(count)]
        weights = [place**-self.zipf_exponent for place in range(1, greatest - least + 2)]
        return source.choices(range(least, greatest + 1), weights, k=count)

    def write(self, tasks: list[Task]) -> None:
        if self.lora_dir is not None:
            for task, number in zip(tasks, self.draw_adapter_ids(len(tasks)), strict=True):
                folder = self.random_adapter or self.lora_dir / str(number)
                task.adapter = LoRARequest(f"lora_{number}", number, str(folder))
        if self.output is None:
            sys.stdout.writelines(format_tasks(tasks))
            return
        with replacing(self.output) as file:
            file.writelines(line.encode() for line in format_tasks(tasks))
        print(f"Wrote {len(tasks):,} requests to {self.output}")


@app.callback(invoke_without_command=True)
@with_flag_groups
def _prepare(
    *,
    context: typer.Context,
    model_flags: ModelFlags,
    output: Annotated[Path | None, Option(help="Default: standard output.")] = None,
    stdout: Annotated[bool, Option("--stdout", hidden=True)] = False,
    random_seed: Annotated[int, Option(min=0, help="For lengths and token ids.")] = 420,
    task_id: Annotated[int, Option(min=-1, help="The id of every request's adapter.")] = -1,
    rand_task_id: Annotated[
        tuple[int, int] | None, Option(help="The least and greatest of random adapter ids.")
    ] = None,
    lora_dir: Annotated[
        Path | None, Option(help="Holds a folder named by each adapter id.")
    ] = None,
    zipf_exponent: Annotated[
        float, Option(min=0, help="The nth of --rand-task-id's ids has the weight 1 / n ** this.")
    ] = 0,
    random_lora_rank: Annotated[
        int | None,
        Option(min=1, max=256, help="Writes a random adapter into --lora-dir, for all the ids."),
    ] = None,
) -> None:
    """Write a workload for --dataset."""
    if (task_id != -1) + (rand_task_id is not None) != (lora_dir is not None):
        raise ValueError("--lora-dir goes with either --task-id or --rand-task-id")
    if rand_task_id and not 0 <= rand_task_id[0] <= rand_task_id[1]:
        raise ValueError("--rand-task-id takes the least id, from 0, and then the greatest")
    if zipf_exponent != 0 and not (rand_task_id and rand_task_id[1] - rand_task_id[0] < 10**6):
        raise ValueError("--zipf-exponent needs --rand-task-id, with at most a million ids")
    if random_lora_rank and lora_dir is None:
        raise ValueError("--random-lora-rank needs --lora-dir")
    if stdout and output:
        raise ValueError("give either --output or --stdout")
    if context.invoked_subcommand is None:
        raise ValueError("name a kind of dataset: token-norm-dist, token-unif-dist or real-dataset")
    check_can_write(output)
    random_adapter = None
    if random_lora_rank and lora_dir:
        with model_flags.open(context) as model:
            random_adapter = write_random_adapter(lora_dir, model.config(), random_lora_rank)
    ids = rand_task_id or (task_id, task_id)
    context.obj = _Settings(
        model_flags, output, random_seed, lora_dir, ids, zipf_exponent, random_adapter
    )


def _normal(source: random.Random, mean: float, stdev: float) -> int:
    if not math.isfinite(mean + stdev):
        raise ValueError(f"lengths cannot have mean {mean} and standard deviation {stdev}")
    return max(1, round(source.gauss(mean, stdev)))


@app.command()
def token_norm_dist(
    context: typer.Context,
    num_requests: Count,
    input_mean: Length,
    output_mean: Length,
    input_stdev: Spread = 0,
    output_stdev: Spread = 0,
) -> None:
    """Random token ids, with normally distributed lengths."""
    source = random.Random(context.obj.seed)
    lengths = [
        (_normal(source, input_mean, input_stdev), _normal(source, output_mean, output_stdev))
        for _ in range(num_requests)
    ]
    context.obj.write_random(context, lengths)


@app.command()
def token_unif_dist(
    context: typer.Context,
    num_requests: Count,
    input_min: Length,
    input_max: Length,
    output_min: Length,
    output_max: Length,
) -> None:
    """Random token ids, with uniformly distributed lengths."""
    for name, low, high in (("input", input_min, input_max), ("output", output_min, output_max)):
        if low > high:
            raise ValueError(f"--{name}-min ({low}) is above --{name}-max ({high})")
    draw = random.Random(context.obj.seed).randint
    lengths = [
        (draw(input_min, input_max), draw(output_min, output_max)) for _ in range(num_requests)
    ]
    context.obj.write_random(context, lengths)


@app.command()
def real_dataset(
    context: typer.Context,
    dataset_name: Annotated[Path, Option(help="A file of JSON lines.")],
    dataset_input_key: Annotated[str, Option(help="The field that holds the prompt.")],
    dataset_output_key: Annotated[
        str | None, Option(help="The field whose length is the output's.")
    ] = None,
    output_len_dist: Annotated[
        str | None, Option(help="MEAN,STDEV of output lengths, instead of that field.")
    ] = None,
    dataset_prompt: Annotated[str | None, Option(help="Text to put before each prompt.")] = None,
    num_requests: Annotated[int | None, Option(min=1, help="Default: all.")] = None,
    max_input_len: Annotated[int | None, Option(min=1, help="Skip longer prompts.")] = None,
) -> None:
    """Real text, tokenised with the model's tokenizer."""
    if (dataset_output_key is None) == (output_len_dist is None):
        raise ValueError("give either --dataset-output-key or --output-len-dist")
    try:
        mean, stdev = map(float, (output_len_dist or "0,0").split(","))
    except ValueError:
        raise ValueError(f"--output-len-dist takes MEAN,STDEV, not {output_len_dist!r}") from None
    settings: _Settings = context.obj
    source = random.Random(settings.seed)
    tasks: list[Task] = []
    with settings.model.open(context) as model:
        encode = model.tokenizer().encode
        for where, entry in json_lines(dataset_name):
            text = _text_field(entry, dataset_input_key, where)
            ids = encode(f"{dataset_prompt} {text}" if dataset_prompt else text)
            if dataset_output_key is None:
                length = _normal(source, mean, stdev)
            else:
                answer = _text_field(entry, dataset_output_key, where)
                length = len(encode(answer, add_special_tokens=False))
            if len(ids) <= (max_input_len or len(ids)):
                tasks.append(Task(len(tasks), ids, length))
            if len(tasks) == num_requests:
                break
    if not tasks:
        raise ValueError(f"{dataset_name} holds no prompt that can be used")
    settings.write(tasks)


def _text_field(entry: dict[str, Any], key: str, where: str) -> str:
    value = entry.get(key)
    if not (isinstance(value, str) and value):
        raise ValueError(f"{where}: no text in {key!r}; the fields are {', '.join(entry)}")
    return value
