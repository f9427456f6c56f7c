"""What speculative decoding costs and gains, through the public API.

    python benchmarks/speculation.py [cost] [editing] [--model llama-3.1-8b]

cost     on random weights: a step with three drafts against a plain one, and what the default draft
         length loses with useless drafts, alone and in a large batch
editing  on real weights: NGram against plain decoding, one request at a time
"""

import argparse
import functools
import json
import time
from pathlib import Path

import numpy as np
from local_server import change_config
from steps import milliseconds, open_for_steps, steps_of, whole_steps

from tokenmill import LLM, RequestOutput, SamplingParams
from tokenmill._bench.presets import preset_folder
from tokenmill.llmapi import Eagle3DecodingConfig, NGramDecodingConfig

Drafts = Eagle3DecodingConfig | NGramDecodingConfig | None
Case = tuple[int, int]  # a batch size and a temperature
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = json.loads(Path(__file__).with_name("speculation_prompts.json").read_text())


def loops(tokens: list[int]) -> bool:
    """An output that repeats itself flatters every drafter."""
    runs = [tuple(tokens[at : at + 6]) for at in range(len(tokens) - 5)]
    return len(set(runs)) < 0.85 * len(runs)


def decode(llm: LLM, options: argparse.Namespace, batch: int, heat: int) -> tuple[float, float]:
    """Milliseconds and tokens per sequence, for a step of the whole batch."""
    random = np.random.default_rng(0)
    for tokens in (options.steps // 2, options.steps):  # The first turn captures the graphs.
        prompts = random.integers(llm.info["vocab_size"], size=(batch, options.context)).tolist()
        steps = steps_of(llm, prompts, tokens, temperature=heat)
    full = whole_steps(steps, batch)
    gained = [step["inflightBatchingStats"]["numGenTokens"] / batch for step in full]
    return np.mean(milliseconds(full)), np.mean(gained)


def cost(options: argparse.Namespace) -> None:
    def measure(config: Drafts, *cases: Case) -> dict[Case, tuple[float, float]]:
        shape = options.model, options.device, options.batch, options.context + options.steps
        with open_for_steps(*shape, speculative_config=config) as llm:
            return {case: decode(llm, options, *case) for case in cases}

    def compare(name: str, config: Drafts, *cases: Case) -> None:
        for case, (spent, tokens) in measure(config, *cases).items():
            print(
                f"{name}, batch {case[0]}: {spent:.3f} ms a step, against {plain[case][0]:.3f} "
                f"({spent / plain[case][0]:.3f} times); {tokens:.2f} tokens a step",
                flush=True,
            )

    # Random weights loop when they are greedy, which would make NGram's drafts useful.
    greedy, sampled = ([(1, heat), (options.batch, heat)] for heat in (0, 1))
    plain = measure(None, *sorted(greedy + sampled))
    with preset_folder(options.model.lower().removesuffix("-fp8")) as head:
        change_config(head, num_hidden_layers=1, draft_vocab_size=32000, model_type="llama")
        eagle3 = functools.partial(Eagle3DecodingConfig, speculative_model=head)
        compare("Eagle3, three drafts", eagle3(max_concurrency=1), greedy[0])
        compare("NGram, three drafts", NGramDecodingConfig(max_concurrency=1), greedy[0])
        compare("Eagle3, default length", eagle3(), *greedy)
        compare("NGram, default length", NGramDecodingConfig(), *sampled)


def editing(options: argparse.Namespace) -> None:
    tasks = [edit.format(passage) for edit in PROMPTS["edits"] for passage in PROMPTS["passages"]]

    def measure(config: Drafts) -> list[tuple[float, RequestOutput]]:
        """Each task's seconds and result. Salts keep one task out of another's cache and pool."""
        limits = {"max_batch_size": 1, "max_seq_len": 512, "kv_cache_config": {"max_tokens": 4096}}
        limits |= {"device": options.device, "speculative_config": config}
        with LLM(options.real_model, **limits) as llm:

            def timed(task: str, salt: str) -> tuple[float, RequestOutput]:
                start, messages = time.perf_counter(), [{"role": "user", "content": task}]
                result = llm.chat(messages, SamplingParams(max_tokens=160), False, cache_salt=salt)
                return time.perf_counter() - start, result

            for task in tasks[: options.warmup]:
                timed(task, "warm-up")
            return [timed(task, str(index)) for index, task in enumerate(tasks)]

    runs = measure(None), measure(NGramDecodingConfig(max_draft_len=7, max_matching_ngram_size=4))
    outputs = [[result.outputs[0].token_ids for _, result in run] for run in runs]
    kept = [at for at in range(len(tasks)) if not any(loops(tokens[at]) for tokens in outputs)]
    plain, drafted = (
        sum(len(tokens[at]) for at in kept) / sum(run[at][0] for at in kept)
        for run, tokens in zip(runs, outputs, strict=True)
    )
    same = sum(outputs[0][at] == outputs[1][at] for at in kept)
    gain = np.mean([runs[1][at][1].avg_decoded_tokens_per_iter for at in kept])
    print(
        f"editing, {len(kept)} of {len(tasks)} tasks that do not loop, {same} with equal tokens: "
        f"{plain:,.1f} tokens/s plain, {drafted:,.1f} with NGram ({drafted / plain:.2f} times), "
        f"{gain:.2f} tokens a step",
        flush=True,
    )


def main() -> None:
    parts = {"cost": cost, "editing": editing}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="Default: all.")
    parser.add_argument("--model", default="llama-3.1-8b", help="A shape, for cost.")
    parser.add_argument("--real-model", default=SMOLLM2, help="A checkpoint, for editing.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--steps", type=int, default=192)
    parser.add_argument("--warmup", type=int, default=6, help="Untimed editing tasks.")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
