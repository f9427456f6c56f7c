"""Real grammars among every drafter, adapters, reuse, preemption and cancellation.

Each reply must match its schema, and equal its run alone on a cold engine: exactly on the CPU, and
on a GPU by its log-probabilities under teacher forcing.
"""

import json
import random

import jsonschema
import pytest

from schemas import SCHEMAS
from test_lora import CONFIG, make_tensors
from test_speculation import Drafter
from tiny import VOCAB, prompt_of, write_model
from tokenmill import SamplingParams
from tokenmill.llmapi import GuidedDecodingParams, LoRARequest

GPU_BOUND = 0.03  # as in mix_test.cpp: FP16 moves thousandths, and a wrong context tenths
HYBRID = {
    "model_type": "qwen3_5_text",
    "architectures": None,
    "full_attention_interval": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
}
DRAFTERS = ["NGram", "SA", "Eagle3", "MTP", "Draft_Target", "User_Provided"]


def adapter(number):
    return LoRARequest(str(number), number, tensors=make_tensors(number, 0.1), config=CONFIG)


def speculation(kind, folder, known):
    """`known` are the sequences that the user's drafter follows, with a mistake now and then."""
    if kind == "Eagle3":
        head = write_model(
            folder / "head", config={"num_hidden_layers": 1, "draft_vocab_size": VOCAB}
        )
        return {"speculative_model": head, "eagle3_layers_to_capture": [0, 1]}

    def guess(tokens):
        rest = next((one[len(tokens) :] for one in known if one[: len(tokens)] == tokens), [])
        return [(token + (token % 5 == 0)) % VOCAB for token in rest[:3]]

    return {
        "SA": {"enable_global_pool": True},
        "Draft_Target": {"speculative_model": folder},
        "User_Provided": {"drafter": Drafter(guess)},
    }.get(kind, {})


def workload(draw):
    """Every schema and some free requests, twice, so that the drafters' pools have them."""
    adapters, requests = [None, adapter(1), adapter(2)], []
    for schema in [*SCHEMAS, None, None]:
        params = SamplingParams(
            max_tokens=48,
            temperature=1,
            seed=draw.randrange(100),
            n=draw.choice([1, 1, 2]),
            logprobs=0,
            logprobs_simple_format=True,
            return_perf_metrics=True,
            guided_decoding=schema and GuidedDecodingParams(json=schema),
        )
        prompt = prompt_of(32) + prompt_of(draw.randint(1, 9), len(requests) + 1)
        requests.append((prompt, params, draw.choice(adapters)))
    return requests * 2


def forced_logprobs(cold, prompt, tokens, lora):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, prompt_logprobs_simple_format=True)
    scores = cold.generate(prompt + tokens, params, False, lora).outputs[0].prompt_logprobs
    return scores[len(prompt) - 1 : -1]


@pytest.mark.parametrize("kind", DRAFTERS)
def test_guided_requests_in_a_mix_equal_their_runs_alone(make_llm, device, tmp_path, kind):
    draw = random.Random(kind)
    write_model(tmp_path, config=HYBRID if kind in ("MTP", "SA") else {})
    common = {"folder": tmp_path, "dtype": "float32" if device == "cpu" else "float16"}
    cold = make_llm(device, **common, kv_cache_config={"enable_block_reuse": False})
    requests = workload(draw)
    alone = [cold.generate(prompt, params, False, lora) for prompt, params, lora in requests[:12]]
    known = [one.prompt_token_ids + choice.token_ids for one in alone for choice in one.outputs]
    llm = make_llm(
        device,
        **common,
        max_batch_size=8,
        max_num_tokens=40,
        max_seq_len=96,
        kv_cache_config={"max_tokens": 160, "tokens_per_block": 8},
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
        lora_config={"max_loras": 2},
        speculative_config={"decoding_type": kind, "draft_len_schedule": {8: 3}}
        | speculation(kind, tmp_path, known),
    )

    results = [llm.generate_async(*request, streaming=True) for request in requests]
    results[-1].abort()
    for result in draw.sample(results[12:], 4):
        next(result)
        result.abort()
    complete = accepted = 0
    for result, expected, (prompt, params, lora) in zip(results, alone * 2, requests, strict=True):
        guide = params.guided_decoding
        for choice, wanted in zip(result.result().outputs, expected.outputs, strict=True):
            if guide and choice.finish_reason == "stop":
                jsonschema.validate(json.loads(choice.text), guide.json)
                complete += 1
            if device == "cpu":
                count = choice.length if choice.finish_reason == "cancelled" else None
                assert choice.token_ids == wanted.token_ids[:count]
                assert choice.logprobs == wanted.logprobs[:count]
            if choice.token_ids:
                forced = forced_logprobs(cold, prompt, choice.token_ids, lora)
                assert choice.logprobs == pytest.approx(forced, abs=GPU_BOUND)
        if guide and (metrics := result.outputs[0].request_perf_metrics):
            accepted += metrics.speculative_decoding.total_accepted_draft_tokens

    llm._dispatcher.engine.audit()
    totals = llm._dispatcher.engine.statistics()
    assert min(complete, accepted, totals["preemptions"], totals["cached_tokens"]) > 0
    assert totals["accepted_drafts"] < totals["drafted_tokens"]
    assert any(choice.finish_reason == "cancelled" for one in results for choice in one.outputs)
