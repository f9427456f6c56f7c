"""Prefix reuse, the host tier and preemption, for models whose state is recurrent."""

import json

import pytest

from test_speculation import provided
from tiny import TEMPLATE, VOCAB, exactly, prompt_of, write_model
from tokenmill._cli.main import run

SMALL = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 16384}
CONFIGS = {
    "nemotron_h": SMALL
    | {"hybrid_override_pattern": "M*", "head_dim": 16, "mamba_num_heads": 8, "n_groups": 1}
    | {"mamba_head_dim": 16, "ssm_state_size": 32},
    "qwen3_5_text": SMALL
    | {"full_attention_interval": 2, "head_dim": 32, "num_attention_heads": 1}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
# The prompt opens a reasoning block, which later turns leave out of that reply.
FORGETFUL_TEMPLATE = (
    "{% for message in messages %}"
    "[{{ message.role }}]{{ message.content.split('</think>')[-1] }}<|eot|>"
    "{% endfor %}[assistant]<think>\n"
)
GREEDY = exactly(8, temperature=0, logprobs=0)


@pytest.fixture(params=CONFIGS)
def open_hybrid(request, tmp_path, make_llm):
    config = CONFIGS[request.param] | {"model_type": request.param, "architectures": None}
    write_model(tmp_path, config=config, tokenizer_config={"chat_template": FORGETFUL_TEMPLATE})

    def open_with(policy="GUARANTEED_NO_EVICT", speculation=None, **cache):
        cache = {"max_tokens": 16384, "tokens_per_block": 64} | cache
        arguments = {"max_batch_size": 4, "max_seq_len": cache["max_tokens"]}
        arguments["scheduler_config"] = {"capacity_scheduler_policy": policy}
        arguments["speculative_config"] = speculation
        arguments["enable_iter_perf_stats"] = True
        return make_llm(folder=tmp_path, kv_cache_config=cache, **arguments)

    return open_with


def text_of(length, seed):
    """A token per character."""
    return "".join(str(token % 10) for token in prompt_of(length, seed))


def common_length(one, other):
    same = [left == right for left, right in zip(one, other, strict=False)]
    return [*same, False].index(False)


def answer(output):
    return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob


def test_a_chat_resumes_near_the_end_of_what_its_turns_share(open_hybrid):
    llm = open_hybrid()
    messages, earlier, shared, cached = [], [], 0, 0
    for turn in range(10):
        messages.append({"role": "user", "content": text_of(900, turn)})
        output = llm.chat(messages, GREEDY)
        shared += common_length(earlier, output.prompt_token_ids)
        cached += output.cached_tokens
        earlier = output.prompt_token_ids + output.outputs[0].token_ids
        reply = f"{output.outputs[0].text}</think>{text_of(81, turn + 10)}"
        messages.append({"role": "assistant", "content": reply})
    assert shared > 44000
    assert cached >= 0.9 * shared
    cold = open_hybrid(enable_block_reuse=False)
    assert answer(output) == answer(cold.generate(output.prompt_token_ids, GREEDY))


@pytest.mark.parametrize("drafts", [0, 4])
def test_a_chat_that_keeps_its_replies_resumes_at_their_ends(open_hybrid, drafts):
    cold = open_hybrid(enable_block_reuse=False)
    digits = [cold.tokenizer.encode(digit, False)[0] for digit in "0123456789"]
    bias = [50.0 * (token in digits) for token in range(VOCAB)]  # so a reply's text gives its ids
    params = exactly(203, temperature=1, seed=0, logprobs=0, embedding_bias=bias)
    right = []
    llm = open_hybrid(
        speculation=provided(lambda ids: right[len(ids) :], drafts) if drafts else None
    )
    messages, computed = [], 0
    for turn in range(3):
        messages.append({"role": "user", "content": text_of(100, turn)})
        expected = cold.chat(messages, params, chat_template=TEMPLATE)
        right[:] = expected.prompt_token_ids + expected.outputs[0].token_ids
        output = llm.chat(messages, params, chat_template=TEMPLATE)
        assert (answer(output), output.cached_tokens) == (answer(expected), computed)
        assert output.avg_decoded_tokens_per_iter > 0.9 * (1 + drafts)
        # The reply's last step accepts a draft, which a chunk of one token replays.
        first_chunk = llm.get_stats()[0]["inflightBatchingStats"]["numCtxTokens"]
        assert (first_chunk == 1) == bool(drafts and turn)
        computed = len(right) - 1
        messages.append({"role": "assistant", "content": output.outputs[0].text})


def test_snapshots_are_reported_as_they_are_stored_moved_and_dropped(open_hybrid):
    llm = open_hybrid(max_tokens=512, host_cache_size=1 << 20, event_buffer_max_size=4096)
    llm.generate(prompt_of(200), GREEDY)
    events = [event["data"] for event in llm.get_kv_cache_events()]
    blocks = [event["blocks"][0]["block_hash"] for event in events if event["type"] == "stored"]
    for seed in range(1, 40):
        llm.generate(prompt_of(200, seed), GREEDY)
    events += [event["data"] for event in llm.get_kv_cache_events()]
    assert [
        (event["type"], event["cache_level"])
        for event in events
        if event["type"].startswith("snapshot") and event["block_hash"] == blocks[2]
    ] == [("snapshot_stored", 0), ("snapshot_updated", 1), ("snapshot_removed", 1)]


def test_yaml_sets_the_states_type(open_hybrid, tmp_path):
    def cache_tokens(dtype):
        """The size of a pool for 64 states, as tokens."""
        config, report = tmp_path / "a.yaml", tmp_path / "report.json"
        cache = f"{{mamba_ssm_cache_dtype: {dtype}, max_tokens: 64}}"
        config.write_text(f"load_format: dummy\ndevice: cpu\nkv_cache_config: {cache}")
        flags = f"--config {config} --max-batch-size 64 --isl 2 --osl 2 --report-json {report}"
        assert run(f"bench -m {tmp_path} throughput --num-requests 1 {flags}".split()) == 0
        return json.loads(report.read_text())["engine"]["kv_cache_tokens"]

    assert cache_tokens("bfloat16") < 0.7 * cache_tokens("float32")


def test_a_long_system_prompt_is_a_hit_from_its_third_use(open_hybrid):
    llm, system = open_hybrid(), {"role": "system", "content": text_of(4000, 0)}
    chats = [[system, {"role": "user", "content": text_of(300, seed)}] for seed in range(1, 5)]
    outputs = [llm.chat(chat, GREEDY) for chat in chats]
    assert [output.cached_tokens for output in outputs] == [0, 0, 3968, 3968]
    cold = open_hybrid(enable_block_reuse=False)
    assert answer(outputs[-1]) == answer(cold.chat(chats[-1], GREEDY))


def test_prompts_of_one_batch_each_leave_their_own_state(open_hybrid):
    llm, cold = open_hybrid(), open_hybrid(enable_block_reuse=False)
    llm.generate([prompt_of(300, 1), prompt_of(450, 2)], GREEDY)
    longer = prompt_of(450, 2) + prompt_of(30, 3)
    warm = llm.generate(longer, GREEDY)
    assert warm.cached_tokens == 448
    assert answer(warm) == answer(cold.generate(longer, GREEDY))


@pytest.mark.parametrize(("host_bytes", "cached"), [(None, 0), (8 << 20, 192)])
def test_an_evicted_snapshot_comes_back_only_from_the_host(open_hybrid, host_bytes, cached):
    llm = open_hybrid(max_tokens=512, host_cache_size=host_bytes)
    outputs = [llm.generate(prompt_of(200, seed), GREEDY) for seed in [*range(12), 0]]
    assert outputs[-1].cached_tokens == cached
    assert answer(outputs[-1]) == answer(outputs[0])


def test_preempted_sequences_end_as_they_would_alone(open_hybrid):
    llm = open_hybrid("MAX_UTILIZATION", max_tokens=512)
    prompts, params = [prompt_of(70, seed) for seed in range(4)], exactly(400, logprobs=0, seed=1)
    crowded = llm.generate(prompts, params)
    assert llm.get_stats()[-1]["numPreemptions"] > 0
    alone = open_hybrid(enable_block_reuse=False).generate(prompts, params)
    assert list(map(answer, crowded)) == list(map(answer, alone))
