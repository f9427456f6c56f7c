"""A real model, used as the manual shows."""

import asyncio

import pydantic
import pytest

from tokenmill import LLM, SamplingParams
from tokenmill.llmapi import GuidedDecodingParams

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def real(smollm2, device):
    with LLM(smollm2, device=device, kv_cache_config={"max_tokens": 8192}) as llm:
        yield llm


def test_chat_answers_and_ends_by_itself(real, smollm2):
    from transformers import AutoTokenizer

    result = real.chat(QUESTION)
    assert result.prompt_token_ids == AutoTokenizer.from_pretrained(smollm2).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    output = result.outputs[0]
    assert (output.text, output.finish_reason) == ("The capital of France is Paris.", "stop")


def test_a_stream_stops_at_a_stop_string(real):
    async def read():
        stream = real.generate_async("1, 2, 3, 4,", SamplingParams(stop=", 8"), streaming=True)
        return [news.outputs[0].text_diff async for news in stream]

    assert "".join(asyncio.run(read())) == " 5, 6, 7"


def test_a_model_with_nothing_to_say_in_json_soon_ends_it(real):
    guide = GuidedDecodingParams(json=pydantic.create_model("Answer", ok=(bool, ...)))
    params = SamplingParams(max_tokens=19, guided_decoding=guide)
    output = real.chat([{"role": "user", "content": "Name three rivers."}], params).outputs[0]
    assert output.finish_reason == "stop"


def test_the_automatic_device_is_announced(make_llm, capfd):
    llm = make_llm("auto")
    said = capfd.readouterr().err
    assert said.count(llm.info["device_name"]) == 1
    assert llm.info["device_note"] in said
