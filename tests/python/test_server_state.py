"""Over HTTP, no request gets state that is not its own, and a full pool harms none."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from serving import HELLO, Served, eventually
from test_lora import write_adapter
from test_recurrent_reuse import CONFIGS
from tiny import BOS, Gate, prompt_of, write_model

BLOCK = 16


def ask(served, prompt, model="tiny", max_tokens=6):
    """Each choice's log-probabilities, and the cached tokens."""
    fields = {"temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    reply = served.complete(prompt, model, max_tokens=max_tokens, **fields)
    scores = [choice.logprobs.token_logprobs for choice in reply.choices]
    return scores, reply.usage.prompt_tokens_details.cached_tokens


def load(served, name, folder):
    body = {"lora_name": name, "lora_path": str(folder)}
    assert served.fetch("/v1/load_lora_adapter", body, "operator")[0] == 200


def test_an_adapter_replaced_under_its_name_meets_none_of_the_old_prefixes(make_llm, tmp_path):
    prompt = prompt_of(2 * BLOCK + 1)
    with Served(make_llm(), operator_key="operator") as served:
        load(served, "a", write_adapter(tmp_path, seed=0))
        old, _ = ask(served, prompt, "a")
        assert ask(served, prompt, "a") == (old, 2 * BLOCK)
        load(served, "a", write_adapter(tmp_path, seed=1))
        new, cached = ask(served, prompt, "a")
        assert cached == 0
        assert new != old


def test_adapters_take_turns_in_one_place_and_a_queued_client_can_leave(make_llm, tmp_path):
    llm = make_llm(lora_config={"max_loras": 1})
    with Served(llm, operator_key="operator") as served, ThreadPoolExecutor(3) as clients:
        for seed, name in enumerate("xy"):
            load(served, name, write_adapter(tmp_path / name, seed))

        def scores(name):
            return ask(served, "red", name)[0]

        alone = [scores(name) for name in "xyx"]
        assert alone[0] != alone[1]
        for _ in range(3):
            assert list(clients.map(scores, "xyx")) == alone

        with served.processing(Gate(free=1)) as gate, gate:
            running = clients.submit(scores, "x")
            gate.reached.wait()
            with contextlib.closing(served.send("/v1/completions", {"model": "y", "prompt": "a"})):
                eventually(lambda: served.metric("queued_requests") == 1)
                queued = list(llm._dispatcher._open.by_id.values())[-1]
            eventually(queued.aborted)
        assert running.result() == alone[0]
        assert scores("y") == alone[1]
        assert served.fetch("/v1/unload_lora_adapter", {"lora_name": "y"}, "operator")[0] == 200
        served.wait_until_idle()
        assert served.ended("abandoned") == 1


def test_recurrent_state_belongs_to_its_own_prompt_however_that_was_cut(make_llm, tmp_path):
    config = CONFIGS["nemotron_h"] | {"model_type": "nemotron_h", "architectures": None}
    write_model(tmp_path, config=config)
    common = {"folder": tmp_path, "max_seq_len": 512, "max_batch_size": 2}
    both, longer = [prompt_of(300, 1), prompt_of(450, 2)], prompt_of(450, 2) + prompt_of(30, 3)
    cold = make_llm(**common, kv_cache_config={"enable_block_reuse": False})
    with Served(cold) as whole, Served(make_llm(**common, max_num_tokens=100)) as cut:
        assert ask(cut, both) == ask(whole, both)
        assert ask(cut, longer) == (ask(whole, longer)[0], 448)


def test_a_small_pool_refuses_what_cannot_fit_and_finishes_the_rest(make_llm):
    policy = {"capacity_scheduler_policy": "MAX_UTILIZATION"}
    llm = make_llm(kv_cache_config={"max_tokens": 6 * BLOCK}, scheduler_config=policy)
    prompts = [prompt_of(BLOCK, seed) for seed in range(3)]
    with Served(llm) as served:
        with pytest.raises(openai.BadRequestError, match=r"maximum context length is \d+"):
            served.complete(prompt_of(7 * BLOCK), stream=True)
        together, _ = ask(served, prompts, max_tokens=3 * BLOCK)
        assert served.metric("preemptions_total") > 0
        assert together == [ask(served, one, max_tokens=3 * BLOCK)[0][0] for one in prompts]
        served.wait_until_idle()


def test_every_route_gives_the_model_one_bos_and_leaves_ids_alone(cpu_llm):
    seen = []
    with Served(cpu_llm) as served, served.processing(lambda *row: seen.append(row[2][0])):
        served.chat(HELLO, max_tokens=1)
        served.complete("red", max_tokens=1)
        served.complete([7, 8], max_tokens=1)
        served.complete([7] * 3000 + [8], max_tokens=1, extra_body={"truncate_prompt_tokens": 2})
        seen.append(served.fetch("/tokenize", {"prompt": "red"})[1]["tokens"])
    assert [ids.count(BOS) for ids in seen] == [1, 1, 0, 0, 1]
    assert seen[2] == seen[3] == [7, 8]
