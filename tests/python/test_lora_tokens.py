"""An adapter's added tokens and tokenizer, through `LLM` and the server."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import AddedToken

from checkpoints import save_adapter
from serving import Served
from tiny import CONFIG, TEMPLATE, VOCAB, byte_level_tokenizer, exactly, say, write_model
from tokenmill import SamplingParams
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import GuidedDecodingParams, LoRARequest

PEAR, STOP = VOCAB, VOCAB + 1  # the adapter's own
ROWS = "token_adapter.trainable_tokens_delta"


def write_adapter(folder, fruit="<pear>"):
    """It has only rows for two added tokens, and its tokenizer's template and end use them."""
    rows = np.random.default_rng(0).normal(0, 0.1, (2, 2, CONFIG["hidden_size"]))
    names = ["model.embed_tokens", "lm_head"]
    tensors = {f"base_model.model.{name}.{ROWS}": rows[i] for i, name in enumerate(names)}
    save_adapter(folder, tensors, {"trainable_token_indices": dict.fromkeys(names, (PEAR, STOP))})
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<unused{i}>" for i in range(tokenizer.get_vocab_size(), VOCAB)])
    tokenizer.add_tokens([fruit, AddedToken("<stop>", special=True)])
    settings = {"eos_token": "<stop>", "chat_template": TEMPLATE + fruit}
    write_model(folder, tokenizer, tokenizer_config=settings)
    (folder / "config.json").unlink()
    return folder


@pytest.fixture
def pear(tmp_path):
    return LoRARequest("pear", 1, write_adapter(tmp_path / "pear"))


def test_only_its_own_requests_read_and_write_its_tokens(make_llm, device, pear):
    llm = make_llm(device, speculative_config={"decoding_type": "NGram", "max_draft_len": 3})
    hot = exactly(200, temperature=1e4, seed=0, n=4, return_generation_logits=True)
    own, plain = llm.generate(["a<pear>"] * 2, hot, False, [pear, None])
    assert own.prompt_token_ids[-1] == PEAR > max(plain.prompt_token_ids)
    assert "<pear>" in "".join(choice.text for choice in own.outputs)
    assert max(max(choice.token_ids) for choice in plain.outputs) < VOCAB
    assert own.outputs[0].generation_logits.shape == (200, VOCAB + 2)
    assert plain.outputs[0].generation_logits.shape == (200, VOCAB)
    for token, adapter in [(PEAR, None), (STOP + 1, pear)]:
        with pytest.raises(ValueError, match=f"token id {token} .* from 0 to {token - 1}"):
            llm.generate([5, token], exactly(1), False, adapter)


def test_its_tokenizer_gives_the_template_the_end_and_the_grammars_tokens(make_llm, pear):
    llm = make_llm()
    own, plain = llm.chat([[{"role": "user", "content": "<stop>"}]] * 2, lora_request=[pear, None])
    assert own.prompt_token_ids == [*plain.prompt_token_ids, PEAR]

    scripted = SamplingParams(logits_processor=say([5], [PEAR, STOP, PEAR]), logprobs=1)
    [choice] = llm.generate([5], scripted, False, pear).outputs
    assert (choice.text, choice.finish_reason) == ("<pear>", "stop")

    bias = np.zeros(VOCAB + 2)
    bias[PEAR] = 100
    guide = GuidedDecodingParams(regex="a(<pear>){2}")
    guided = SamplingParams(guided_decoding=guide, embedding_bias=bias)
    [choice] = llm.generate("red", guided, False, pear).outputs
    assert (choice.text, choice.token_ids[1:3]) == ("a<pear><pear>", [PEAR, PEAR])


def test_the_tokenizer_follows_what_the_id_stands_for(make_llm, pear, tmp_path):
    llm = make_llm()

    def spelling(request):
        params = exactly(1, logits_processor=say([5], [PEAR]))
        return llm.generate([5], params, False, request).outputs[0].text

    llm.load_lora_adapter(pear)
    write_adapter(pear.lora_path, "<plum>")
    assert spelling(LoRARequest("", 1)) == "<pear>"
    assert spelling(pear) == spelling(LoRARequest("", 1)) == "<plum>"
    shutil.rmtree(pear.lora_path)
    assert spelling(pear) == "<plum>"

    broken = write_adapter(tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"tokenizer in .*broken cannot be read"):
        llm.load_lora_adapter(LoRARequest("", 1, broken))
    assert spelling(LoRARequest("", 1)) == "<plum>"


def test_a_copy_of_the_models_tokenizer_changes_nothing(make_llm, tmp_path):
    tensors = {f"base_model.model.model.embed_tokens.{ROWS}": np.ones((1, CONFIG["hidden_size"]))}
    folder = save_adapter(tmp_path, tensors, {"trainable_token_indices": [9]})
    write_model(folder, tokenizer_config={"chat_template": "other"})
    chats = [[{"role": "user", "content": "red"}]] * 2
    own, plain = make_llm().chat(chats, exactly(1), lora_request=[LoRARequest("", 1, folder), None])
    assert own.prompt == plain.prompt


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_extra_vocab_size": 1}, "adds 2 tokens .* lora_extra_vocab_size is 1"),
        ({"lora_target_modules": ["attn_q"]}, "lora_target_modules leaves out; add embed_tokens"),
    ],
)
def test_limits_take_effect(make_llm, pear, settings, message):
    with pytest.raises(CheckpointError, match=message):
        make_llm(lora_config=settings).load_lora_adapter(pear)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([PEAR, STOP], "lm_head.* does not say for which tokens"),
        ({"embed_tokens": [PEAR], "lm_head": [PEAR]}, r"is \[2, 128\], .* \[1, 128\]"),
        ({"embed_tokens": [5, STOP], "lm_head": [PEAR, STOP]}, "lacks their rows of model.embed"),
        ({"embed_tokens": [-1, 5]}, "trainable_token_indices"),
    ],
)
def test_rows_that_do_not_fit_their_config_are_refused(cpu_llm, pear, tokens, message):
    config = json.dumps({"trainable_token_indices": tokens})
    (pear.lora_path / "adapter_config.json").write_text(config)
    with pytest.raises(CheckpointError, match=message):
        cpu_llm.load_lora_adapter(pear)


def test_the_server_uses_the_tokenizer_of_the_model_that_is_asked_for(make_llm, pear):
    with Served(make_llm(lora_config={"lora_dir": pear.lora_path})) as served:
        shutil.rmtree(pear.lora_path)
        fields = {"logit_bias": {PEAR: 100}, "max_tokens": 2}
        [choice] = served.chat(model="pear", logprobs=True, **fields).choices
        assert choice.message.content == "<pear><pear>"
        assert choice.logprobs.content[0].token == "<pear>"
        chunks = served.complete([STOP], "pear", stream=True, **fields)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "<pear><pear>"
        assert served.fetch("/v1/completions", {"prompt": "red", **fields})[0] == 400
        for name, status in [("pear", 200), ("tiny", 400)]:
            tokens = served.fetch("/tokenize", {"model": name, "prompt": "<pear>"})[1]["tokens"]
            assert (PEAR in tokens) == (name == "pear")
            assert served.fetch("/detokenize", {"model": name, "tokens": [PEAR]})[0] == status
            assert served.fetch("/v1/completions", {"model": name, "prompt": [PEAR]})[0] == status
