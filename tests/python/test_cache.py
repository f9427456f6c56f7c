"""Reuse, chunking and preemption change speed only; statistics and events say what happened."""

import asyncio
import json
import statistics
from datetime import timedelta

import numpy as np
import pytest

from tiny import exactly, prompt_of
from tokenmill.errors import OutOfMemoryError
from tokenmill.llmapi import CapacitySchedulerPolicy, KvCacheRetentionConfig

BLOCK = 16
PROMPT = prompt_of(2 * BLOCK + 1)
LOGITS = exactly(1, return_generation_logits=True)


def assert_same_logits(device, left, right):
    left, right = (result.outputs[0].generation_logits for result in (left, right))
    # BF16 keeps 8 bits, and a GPU's sums depend on the step's shape.
    tolerance = 0 if device == "cpu" else 2**-5 * np.abs(left).max()
    np.testing.assert_allclose(left, right, rtol=0, atol=tolerance)


def test_pages_are_shared_only_under_the_same_salt(llm, device):
    results = [llm.generate(PROMPT, LOGITS, cache_salt=salt) for salt in ("p", "q", "p")]
    assert [result.cached_tokens for result in results] == [0, 0, 2 * BLOCK]
    assert_same_logits(device, results[0], results[2])
    for salt in ("", "é" * 129):
        with pytest.raises(ValueError, match="cache_salt must be 1 to 256 bytes"):
            llm.generate(PROMPT, cache_salt=salt)


@pytest.mark.parametrize(
    ("config", "cached"),
    [({}, BLOCK + 5), ({"enable_partial_reuse": False}, BLOCK), ({"enable_block_reuse": False}, 0)],
)
def test_how_much_of_a_prefix_is_reused(make_llm, device, config, cached):
    llm = make_llm(device, kv_cache_config=config)
    llm.generate(PROMPT, exactly(1))
    branch = [*PROMPT[: BLOCK + 5], 0, 0, 0]
    warm = llm.generate(branch, LOGITS)
    assert warm.cached_tokens == cached
    assert_same_logits(device, warm, llm.generate(branch, LOGITS, cache_salt="cold"))


def test_requests_that_arrive_together_compute_their_prefix_once(llm):
    prompts = [[*prompt_of(4 * BLOCK), 10 + index] for index in range(4)]
    results = llm.generate(prompts, exactly(2), cache_salt="together")
    assert sorted(result.cached_tokens for result in results) == [0] + [4 * BLOCK] * 3


def flood(llm, count=4):
    for seed in range(1, 1 + count):
        llm.generate(prompt_of(3 * BLOCK + 1, seed), exactly(1))


@pytest.mark.parametrize(("host_bytes", "cached"), [(None, 0), (2**22, 2 * BLOCK)])
def test_evicted_pages_come_back_from_the_host(make_llm, device, host_bytes, cached):
    llm = make_llm(device, kv_cache_config={"max_tokens": 8 * BLOCK, "host_cache_size": host_bytes})
    cold = llm.generate(PROMPT, LOGITS)
    flood(llm)
    again = llm.generate(PROMPT, LOGITS)
    assert again.cached_tokens == cached
    assert_same_logits(device, cold, again)


@pytest.mark.parametrize(("duration", "cached"), [(None, BLOCK), (timedelta(0), 0)])
def test_retention_keeps_a_range_while_it_lasts(make_llm, duration, cached):
    llm = make_llm(kv_cache_config={"max_tokens": 8 * BLOCK})
    keep = KvCacheRetentionConfig.TokenRangeRetentionConfig(0, BLOCK, 100, duration)
    llm.generate(PROMPT, exactly(1), kv_cache_retention_config=KvCacheRetentionConfig([keep]))
    flood(llm)
    assert llm.generate(PROMPT, exactly(1)).cached_tokens == cached


def test_a_prompt_that_can_never_fit_is_refused_and_the_next_runs(make_llm, device):
    pool = {"max_tokens": 4 * BLOCK}
    llm = make_llm(device, kv_cache_config=pool)  # A sequence's last token takes no room.
    with pytest.raises(ValueError, match=f"KV cache holds sequences of at most {4 * BLOCK + 1}"):
        llm.generate(prompt_of(5 * BLOCK))
    assert llm.generate(PROMPT, exactly(4)).outputs[0].length == 4
    with pytest.raises(OutOfMemoryError, match="KV cache"):
        make_llm(device, kv_cache_config=pool, fail_fast_on_attention_window_too_large=True)


@pytest.mark.parametrize("policy", CapacitySchedulerPolicy)
def test_requests_that_outgrow_the_pool_all_finish(make_llm, cpu_llm, device, policy):
    llm = make_llm(
        device,
        kv_cache_config={"max_tokens": 6 * BLOCK},
        scheduler_config={"capacity_scheduler_policy": policy},
        enable_iter_perf_stats=True,
    )
    prompts = [prompt_of(BLOCK, seed) for seed in range(3)]
    params = exactly(3 * BLOCK - 1, temperature=1, seed=0)
    outputs = [result.outputs[0] for result in llm.generate(prompts, params)]
    assert [output.length for output in outputs] == [3 * BLOCK - 1] * 3
    if device == "cpu":
        assert outputs == [result.outputs[0] for result in cpu_llm.generate(prompts, params)]
    last = llm.get_stats()[-1]
    assert (last["numPreemptions"] > 0) == (policy == "MAX_UTILIZATION")
    assert (last["kvCacheStats"]["usedNumBlocks"], last["numActiveRequests"]) == (0, 0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_num_tokens": 24},
        {"max_num_tokens": 40, "scheduler_config": {"context_chunking_policy": "EQUAL_PROGRESS"}},
        {"scheduler_config": {"context_chunking_policy": "FORCE_CHUNK"}},
        {"enable_chunked_prefill": False},
        {"disable_overlap_scheduler": True, "cuda_graph_config": None},
        {"cuda_graph_config": {"batch_sizes": [1, 2], "enable_padding": False}},
        {"sampler_force_async_worker": True},
    ],
    ids=str,
)
def test_speed_settings_change_no_result(make_llm, llm, device, arguments):
    prompts = [prompt_of(70, 1), prompt_of(45, 2)]
    tuned = make_llm(device, **arguments).generate(prompts, LOGITS)
    for left, right in zip(tuned, llm.generate(prompts, LOGITS), strict=True):
        assert_same_logits(device, left, right)


def test_settings_reach_the_engine(make_llm):
    llm = make_llm(
        dtype="torch.bfloat16",
        max_seq_len=40,
        max_input_len=30,
        model_kwargs={"vocab_size": 400},
        sampler_force_async_worker=True,
        kv_cache_config={"max_gpu_total_bytes": 2**16, "dtype": "fp8"},
    )
    info = llm.info
    assert (info["dtype"], info["vocab_size"], info["async_readback"]) == ("bfloat16", 400, True)
    assert 2**15 < info["kv_cache_bytes"] <= 2**16
    assert "8" in info["kv_cache_dtype"]
    assert llm.generate([7] * 30, exactly(None)).outputs[0].length == 10
    with pytest.raises(ValueError, match="max_input_len"):
        llm.generate([7] * 31)
    assert "fp8" in make_llm(dtype="bfloat16", quantization="fp8").info["quantization"].lower()


def test_a_window_hides_what_is_behind_it(make_llm):
    llm = make_llm(kv_cache_config={"max_attention_window": [8]})
    tail = prompt_of(20)  # further than two layers can see
    left, right = llm.generate([[7] * 10 + tail, [8] * 10 + tail], LOGITS)
    assert_same_logits("cpu", left, right)


def test_statistics_cover_every_step(make_llm, device):
    llm = make_llm(device, enable_iter_perf_stats=True, enable_iter_req_stats=True)
    results = llm.generate([PROMPT, [7]], exactly(4))
    steps = json.loads(json.dumps(llm.get_stats()))
    batches = [step["inflightBatchingStats"] for step in steps]
    assert [batch["numContextRequests"] for batch in batches[:4]] == [2, 0, 0, 0]
    assert [batch["numGenRequests"] for batch in batches[:4]] == [0, 2, 2, 2]
    assert sum(batch["numCtxTokens"] for batch in batches) == len(PROMPT) + 1
    assert sum(step["numCompletedRequests"] for step in steps) == 2
    assert {part["id"] for part in steps[1]["requestStats"]} == {one.request_id for one in results}
    assert steps[0]["kvCacheStats"]["tokensPerBlock"] == BLOCK
    assert llm.get_stats(timeout=0) == []


def test_a_gpu_rests_the_few_sequences_that_would_open_a_tile(make_llm, device):
    llm = make_llm(
        device,
        max_batch_size=131,
        enable_iter_perf_stats=True,
        kv_cache_config={"max_tokens": 16384},
    )
    results = llm.generate([[7]] * 131, exactly(40))
    assert {result.outputs[0].length for result in results} == {40}
    rows = [step["inflightBatchingStats"]["numGenRequests"] for step in llm.get_stats()]
    assert statistics.mode(rows) == (128 if device == "cuda" else 131)


def test_records_can_be_read_asynchronously(make_llm):
    llm = make_llm(
        enable_iter_perf_stats=True, max_stats_len=3, kv_cache_config={"event_buffer_max_size": 9}
    )

    async def main():
        await llm.generate_async([7], exactly(5))
        steps = [step async for step in llm.get_stats_async(timeout=0)]
        return steps, await llm.get_kv_cache_events_async()

    steps, events = asyncio.run(main())
    assert len(steps) == 3
    assert events[0]["data"]["type"] == "created"
    llm.shutdown()
    llm.get_stats(timeout=None)
    assert llm.get_stats(timeout=None) == []


def test_records_that_are_off_say_so(cpu_llm, capfd):
    assert cpu_llm.get_stats(timeout=None) == cpu_llm.get_kv_cache_events(timeout=None) == []
    assert "enable_iter_perf_stats" in capfd.readouterr().err


def test_events_follow_the_blocks(make_llm):
    llm = make_llm(kv_cache_config={"max_tokens": 8 * BLOCK, "event_buffer_max_size": 1000})
    llm.generate(PROMPT, exactly(1))
    flood(llm)
    events = json.loads(json.dumps(llm.get_kv_cache_events()))
    assert [event["event_id"] for event in events] == list(range(len(events)))
    created, first, second, *later = (event["data"] for event in events)
    assert created["num_blocks_per_cache_level"][0] == 8
    blocks = first["blocks"] + second["blocks"]
    assert [token["token_id"] for block in blocks for token in block["tokens"]] == PROMPT[:-1]
    assert (first["parent_hash"], second["parent_hash"]) == (None, blocks[0]["block_hash"])
    removed = {one for data in later if data["type"] == "removed" for one in data["block_hashes"]}
    assert {block["block_hash"] for block in blocks} <= removed
