"""Prompt ids equal the reference's, and every declared end token ends the reply."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

import tiny
from tiny import BOS, END_OF_TURN, EOS, MAX_SEQ_LEN, VOCAB, exactly, say
from tokenmill import LLM, RequestOutput, SamplingParams
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import LoRARequest

ONE = exactly(1)
HELLO = [{"role": "user", "content": "red apple"}]


def test_every_form_of_a_prompt_gives_the_same_request(cpu_llm):
    ids = cpu_llm.tokenizer.encode("red apple")
    forms = ["red apple", {"prompt": "red apple"}, ids, tuple(ids), np.array(ids)]
    forms += [{"prompt_token_ids": ids}, [np.int64(token) for token in ids]]
    alone = [cpu_llm.generate(form, exactly(4)) for form in forms]
    assert all(isinstance(result, RequestOutput) for result in alone)
    for result in alone + cpu_llm.generate(forms, exactly(4)):
        assert (result.prompt_token_ids, result.outputs) == (ids, alone[0].outputs)
    assert [result.prompt for result in alone[:3]] == ["red apple", "red apple", None]
    assert len(cpu_llm.generate(np.array([ids, ids]), ONE)) == 2
    assert cpu_llm.generate([]) == []


def test_bos_comes_once_at_every_entry_point(cpu_llm):
    assert cpu_llm.generate("red", ONE).prompt_token_ids.count(BOS) == 1
    assert cpu_llm.generate_async("red", ONE).prompt_token_ids.count(BOS) == 1
    assert cpu_llm.chat(HELLO, ONE).prompt_token_ids.count(BOS) == 1
    assert [one.prompt_token_ids.count(BOS) for one in cpu_llm.chat((HELLO,) * 2, ONE)] == [1, 1]
    rendered = cpu_llm.tokenizer.apply_chat_template(HELLO, tokenize=False)
    assert cpu_llm.generate(rendered, ONE).prompt_token_ids.count(BOS) == 1
    assert BOS not in cpu_llm.generate("red", exactly(1, add_special_tokens=False)).prompt_token_ids
    assert cpu_llm.generate([7, 8], ONE).prompt_token_ids == [7, 8]


def test_truncation_keeps_the_end_and_leaves_the_callers_list(cpu_llm):
    prompt = [7, 8, 9, 10]
    result = cpu_llm.generate(prompt, exactly(3, truncate_prompt_tokens=2))
    assert (result.prompt_token_ids, prompt) == ([9, 10], [7, 8, 9, 10])
    assert result.outputs == cpu_llm.generate([9, 10], exactly(3)).outputs


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ("", ValueError, "empty"),
        ([], ValueError, "empty"),
        ([7, -1], ValueError, "-1"),
        ([VOCAB], ValueError, str(VOCAB)),
        ([2**40], ValueError, "not a token id"),
        ([7, 1.5], ValueError, "1.5 at position 1"),
        ([7] * MAX_SEQ_LEN, ValueError, f"max_seq_len {MAX_SEQ_LEN}"),
        ("a\ud800", ValueError, "not valid Unicode"),
        (None, TypeError, "not NoneType"),
        (b"red", TypeError, "not bytes"),
        ({"prompt": 3}, TypeError, "expected text"),
        (HELLO[0], ValueError, "use chat"),
        ({"prompt": "a", "multi_modal_data": {"image": b""}}, ValueError, "takes only text"),
    ],
)
def test_a_bad_prompt_is_named_by_its_index(cpu_llm, prompt, error, message):
    with pytest.raises(error, match=f"^prompt 2: .*{message}"):
        cpu_llm.generate(["red", [7], prompt, "pie"], ONE)
    with pytest.raises(error, match=f"^(?!prompt \\d|request \\d).*{message}"):
        cpu_llm.generate_async(prompt, ONE)


def test_options_are_one_for_all_or_one_for_each(cpu_llm):
    results = cpu_llm.generate(["red", "pie"], [exactly(2), exactly(5)])
    assert [result.outputs[0].length for result in results] == [2, 5]
    with pytest.raises(ValueError, match="sampling_params has 1 entries for 2 prompts"):
        cpu_llm.generate(["red", "pie"], [ONE])
    with pytest.raises(TypeError, match=r"pass SamplingParams\(max_tokens"):
        cpu_llm.generate("red", max_tokens=3)
    with pytest.raises(TypeError, match="use_tqdm must be true or false, not a LoRARequest"):
        cpu_llm.generate("red", ONE, LoRARequest("", 1))
    with pytest.raises(TypeError, match="takes one prompt"):
        cpu_llm.generate_async(["red", "pie"])


TOOL_TEMPLATE = """\
{{ bos_token }}
{% for tool in tools or [] %}
    {{ tool | tojson }}|{{ tool | tojson(ensure_ascii=True, indent=2) }}
{% endfor %}
{% for message in messages %}
    {% if message.role == 'skipped' %}{% continue %}{% endif %}
    {% generation %}{{ message.role }}: {{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ strftime_now('%%') }} {{ mood | default('calm') }} {{ documents is none }}
{% if add_generation_prompt %}assistant:{% endif %}
"""
TOOLS = [{"name": "z", "about": "a < b & é", "parameters": {"b": 1, "a": None}}]


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"chat_template": TOOL_TEMPLATE, "tools": TOOLS, "add_generation_prompt": True},
        {"chat_template": TOOL_TEMPLATE, "mood": "<b>", "continue_final_message": True},
    ],
)
def test_templates_render_as_in_transformers(cpu_llm, tiny_folder, options):
    messages = [
        {"role": "system", "content": "{{ 1 + 1 }} <b>é</b>\r\n"},
        {"role": "skipped", "content": ""},
        {"role": "assistant", "content": "red apple "},
    ]
    theirs, ours = AutoTokenizer.from_pretrained(tiny_folder), cpu_llm.tokenizer
    for tokenize in (False, True):
        assert ours.apply_chat_template(
            messages, tokenize=tokenize, **options
        ) == theirs.apply_chat_template(messages, tokenize=tokenize, return_dict=False, **options)


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.byte_fallback_tokenizer])
@pytest.mark.parametrize("stated", [{}, {"add_bos_token": False, "add_eos_token": True}])
def test_text_is_tokenised_as_in_transformers(make_llm, tmp_path, make, stated):
    tokenizer = make()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    folder = tiny.write_model(tmp_path, tokenizer, tokenizer_config=stated)
    texts = ["red apple pie and more", " red<|eot|> é\n", "\x00"]
    results = make_llm(folder=folder).generate(texts, ONE)
    reference = AutoTokenizer.from_pretrained(folder)
    assert [one.prompt_token_ids for one in results] == [reference.encode(text) for text in texts]


def test_a_transformers_tokenizer_can_be_passed(make_llm, cpu_llm, tiny_folder):
    llm = make_llm(tokenizer=AutoTokenizer.from_pretrained(tiny_folder))
    assert llm.chat(HELLO, exactly(4)).outputs == cpu_llm.chat(HELLO, exactly(4)).outputs


def test_a_template_file_comes_first_and_reads_like_a_clean_one(make_llm, tmp_path):
    folder = tiny.write_model(tmp_path)
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfA\r\n{{ messages[0].content }}")
    assert make_llm(folder=folder).chat(HELLO, ONE).prompt == "A\nred apple"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_is_sandboxed_and_its_errors_are_passed_on(cpu_llm, template, message):
    with pytest.raises(ValueError, match=f"chat template failed: .*{message}"):
        cpu_llm.chat(HELLO, chat_template=template)


def test_a_bad_conversation_is_named(cpu_llm):
    with pytest.raises(ValueError, match='conversation 1: message 0 has no "content"'):
        cpu_llm.chat([HELLO, [{"role": "user"}]])
    with pytest.raises(ValueError, match="a conversation is a list"):
        cpu_llm.chat("red")
    with pytest.raises(ValueError, match=r"Jinja text, not 'chat\.jinja'"):
        cpu_llm.chat(HELLO, chat_template="chat.jinja")


def test_content_in_parts_is_joined_if_all_are_text(cpu_llm):
    parts = [{"type": "text", "text": "red"}, {"type": "text", "text": "pie"}]
    messages = [{"role": "user", "content": parts}]
    assert cpu_llm.chat(messages, ONE).prompt == "<s>[user]red\npie<|eot|>[assistant]"
    parts.append({"type": "image_url", "image_url": {"url": "a.png"}})
    with pytest.raises(ValueError, match="takes only text"):
        cpu_llm.chat(messages)


def test_every_declared_end_token_ends_the_reply(make_llm, device, tmp_path):
    folder = tiny.write_model(
        tmp_path,
        config={"eos_token_id": 40},
        generation_config={"eos_token_id": [40, 41]},
        tokenizer_config={"eos_token": {"content": "<|eot|>"}},
    )
    llm = make_llm(device, folder)
    red = llm.tokenizer.encode("red", add_special_tokens=False)

    def reply(end, **options):
        script = say([7], [*red, end, *red])
        params = SamplingParams(max_tokens=3, logits_processor=script, **options)
        return llm.generate([7], params).outputs[0]

    for end, options in [(40, {}), (41, {}), (END_OF_TURN, {}), (50, {"end_id": 50})]:
        output = reply(end, **options)
        assert (output.text, output.token_ids) == ("red", [*red, end])
        assert (output.finish_reason, output.stop_reason) == ("stop", None)
    assert reply(EOS).finish_reason == "length"
    assert reply(41, ignore_eos=True).finish_reason == "length"
    assert reply(41, end_id=-1).finish_reason == "length"


def test_without_a_tokenizer_ids_work_and_text_is_refused(make_llm):
    llm = make_llm(skip_tokenizer_init=True)
    output = llm.generate([7, 8], exactly(3)).outputs[0]
    assert (output.length, output.text, llm.tokenizer) == (3, "", None)
    for call in (
        lambda: llm.generate("red"),
        lambda: llm.chat(HELLO),
        lambda: llm.generate([7], SamplingParams(stop="a")),
        lambda: llm.generate([7], SamplingParams(bad="a")),
    ):
        with pytest.raises(ValueError, match="needs a tokenizer, and skip_tokenizer_init is set"):
            call()


def test_a_model_that_cannot_be_loaded_says_why(tmp_path):
    with pytest.raises(CheckpointError, match="there is no folder"):
        LLM(tmp_path / "absent")
    folder = tiny.write_model(tmp_path)
    with pytest.raises(CheckpointError, match="is a file: give the model's folder"):
        LLM(folder / "config.json")
    with pytest.raises(CheckpointError, match="safetensors"):
        LLM(folder, device="cpu")
    (folder / "tokenizer.json").write_text(json.dumps({"model": 3}))
    with pytest.raises(CheckpointError, match=r"the tokenizer in .* cannot be read"):
        LLM(folder, load_format="dummy")
