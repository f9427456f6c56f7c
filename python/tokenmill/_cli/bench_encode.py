"""`tokenmill bench encode`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from tokenmill._bench.writing import check_can_write, write_text
from tokenmill._cli.bench_flags import ModelFlags, ReportJson
from tokenmill._cli.options import EngineFlags, load, with_flag_groups

_USUAL_LENGTHS = 16, 512


@with_flag_groups
def encode(
    *,
    context: typer.Context,
    model_flags: ModelFlags,
    dataset: Annotated[
        Path | None, Option(help='JSON lines with "prompt" or "input_ids". Long ones are cut.')
    ] = None,
    num_requests: Annotated[
        int, Option(min=0, help="0: the whole dataset, or 256 random inputs.")
    ] = 0,
    min_isl: Annotated[
        int | None, Option(min=1, help="Without --dataset: the shortest input. Default: 16.")
    ] = None,
    isl: Annotated[
        int | None, Option(min=1, help="The longest. Default: 512, or the model's limit.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Times to run them; the median counts.")] = 1,
    query_length: Annotated[int, Option(min=1, help="Tokens of a query that runs alone.")] = 16,
    num_queries: Annotated[int, Option(min=0, help="Such queries to time.")] = 100,
    random_seed: Annotated[int, Option(min=0, help="For the inputs.")] = 420,
    tokenizer: Annotated[
        str | None, Option(help="A folder or a Hub id, so that a shape gets text too.")
    ] = None,
    load_format: Annotated[
        Literal["auto", "dummy"] | None, Option(help="dummy makes random weights.")
    ] = None,
    report_json: ReportJson = None,
    engine: EngineFlags,
) -> None:
    """An encoder's sequences per second, and the time of one query."""
    from tokenmill._bench import encoding
    from tokenmill._bench.report import describe_engine, to_json

    if dataset and (min_isl or isl):
        raise ValueError("give either --dataset or --min-isl and --isl")
    check_can_write(report_json)
    inputs = encoding.dataset_inputs(dataset, num_requests) if dataset else []
    with model_flags.open(context) as model:
        defaults = {"load_format": "dummy" if model.is_preset else "auto", "encode_only": True}
        typed = {"revision": model.revision, "tokenizer": tokenizer, "load_format": load_format}
        with load(model.source, engine.llm_arguments(defaults, **typed)) as llm:
            limit = llm.info["max_seq_len"]
            most = isl or max(min(_USUAL_LENGTHS[1], limit), min_isl or 0)
            least = min_isl or min(_USUAL_LENGTHS[0], most)
            if least > most:
                raise ValueError(f"--min-isl is {least}, which is above --isl")
            if (longest := max(most, query_length)) > limit:
                raise ValueError(f"an input has {longest} tokens, and max_seq_len is {limit}")
            if not dataset:
                lengths = encoding.mixed_lengths(num_requests or 256, least, most, random_seed)
                inputs = encoding.random_inputs(llm, lengths, random_seed)
            queries = encoding.random_inputs(llm, [query_length] * num_queries, random_seed)
            figures = encoding.measure(llm, inputs, queries, rounds)
    report = describe_engine(llm, model.name) | figures
    print(encoding.format_encoding(report))
    if report_json:
        write_text(report_json, to_json(report))
