"""A folder's tokenizer gives the ids of transformers, or of its format's own library."""

import base64
import json
import pickle
import random
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from tokenizers import AddedToken, Tokenizer

import tiny
from tokenmill._text import long_text, tokenizer_classes
from tokenmill._text.tokenizer_files import load_tokenizer
from tokenmill.errors import CheckpointError

PROSE = (Path(__file__).parent / "public_domain.txt").read_text()
TEXTS = ["red apple", " red</s>pie </s> pie<|eot|>", "e\u0301 12\n\n345 xé龜", "a <new> red<b>", ""]
BYTES, PIECES = tiny.byte_level_tokenizer, tiny.byte_fallback_tokenizer
NEW = {"content": "<new>", "lstrip": True, "normalized": False, "special": False}
HELLO = [{"role": "user", "content": "red"}]


def assert_like_transformers(folder):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(folder, None), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        for skip in (False, True):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
    for name in ("bos_token", "eos_token", "pad_token", "bos_token_id", "eos_token_id"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.get_vocab().items() <= theirs.get_vocab().items()  # A class may add some.
    assert (ours.vocab_size, ours.padding_side) == (theirs.vocab_size, theirs.padding_side)
    return ours, theirs


def as_lists(encoded):
    return {name: (type(rows), rows.tolist()) for name, rows in encoded.items()}


@pytest.mark.parametrize("make", [BYTES, PIECES])
def test_a_trainers_calls_give_what_those_of_transformers_do(tmp_path, make):
    pair = assert_like_transformers(tiny.write_model(tmp_path, make()))
    with pytest.raises(ValueError, match="no padding token"):
        pair[0](TEXTS, padding=True)
    for one in pair:
        one.pad_token = one.eos_token
    ids = pair[0].encode(TEXTS[1])
    for use in (
        lambda one: (one.get_vocab(), len(one)),
        lambda one: dict(one(TEXTS[0])),
        lambda one: one(TEXTS, add_special_tokens=False).input_ids,
        lambda one: dict(one(TEXTS, truncation=True, max_length=3)),
        lambda one: dict(one(TEXTS, padding="max_length", max_length=40)),
        lambda one: as_lists(one(TEXTS, padding=True, return_tensors="np")),
        lambda one: as_lists(one(TEXTS, padding=True, padding_side="left", return_tensors="pt")),
        lambda one: as_lists(one.apply_chat_template(HELLO, return_dict=True, return_tensors="pt")),
        lambda one: one.batch_decode(np.array([ids, ids[::-1]]), skip_special_tokens=True),
        lambda one: (one.decode(ids[2]), one.pad_token_id, one.get_added_vocab()),
        lambda one: (one.convert_ids_to_tokens(ids), one.convert_ids_to_tokens(ids[2])),
        lambda one: one.convert_ids_to_tokens(ids[:-1], skip_special_tokens=True),
        lambda one: one.convert_tokens_to_ids(["red", "<|eot|>", "no such token"]),
        lambda one: one.convert_tokens_to_string(one.tokenize(TEXTS[0])),
    ):
        assert use(pair[0]) == use(pair[1])


@pytest.mark.parametrize(
    ("make", "family", "name", "stated"),
    [
        (PIECES, "llama", "LlamaTokenizer", {}),
        (PIECES, "llama", "LlamaTokenizerFast", {"legacy": True}),
        (PIECES, "llama", "LlamaTokenizer", {"add_prefix_space": False}),
        (PIECES, "mistral", "LlamaTokenizer", {"legacy": False}),
        (BYTES, "llama", "LlamaTokenizerFast", {}),
        (BYTES, "llama", "GPT2Tokenizer", {"add_prefix_space": True}),
        (BYTES, "qwen2", "LlamaTokenizerFast", {}),
        (BYTES, "qwen3", None, {}),
        (BYTES, "internvl", None, {}),
        (PIECES, "llava", "LlamaTokenizer", {}),
        (BYTES, "qwen3_5", "Qwen2Tokenizer", {}),
        (BYTES, "mamba2", "GPTNeoXTokenizer", {}),
        (PIECES, "gemma3", None, {}),
        (PIECES, "llama", "CodeLlamaTokenizer", {}),
        (PIECES, "phi3", "LlamaTokenizer", {}),
        (BYTES, "cohere2", "CohereTokenizerFast", {}),
        (BYTES, "phi", "CodeGenTokenizer", {"add_prefix_space": True}),
        (BYTES, "olmo3", "GPT2Tokenizer", {"add_prefix_space": True}),
        (BYTES, "bloom", "BloomTokenizerFast", {}),
    ],
)
def test_the_class_overrules_the_file_as_in_transformers(tmp_path, make, family, name, stated):
    tiny.write_model(tmp_path, make(), tokenizer_config={"tokenizer_class": name, **stated})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    assert_like_transformers(tmp_path)


def test_each_family_has_the_class_that_transformers_gives_it():
    from transformers.models.auto import tokenization_auto as auto

    for family in tokenizer_classes._WHATEVER_IS_STATED | tokenizer_classes._UNLESS_STATED:
        own = auto.TOKENIZER_MAPPING_NAMES[family]
        own = None if own in ("TokenizersBackend", "MistralCommonBackend") else own
        is_fixed = own is None or family in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        for stated in (None, "CodeGenTokenizer"):
            chosen = tokenizer_classes.choose({"tokenizer_class": stated}, {"model_type": family})
            assert chosen == (own if is_fixed else stated or own), family


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": "<new>", "pad_token": "<b>"}},
        {"tokenizer_config": {"eos_token": "red"}},
        {"tokenizer_config": {"pad_token": NEW | {"__type": "AddedToken"}}},
        {"tokenizer_config": {"additional_special_tokens": ["<b>", "<new>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"image_token": "<new>"}}},
        {"tokenizer_config": {"added_tokens_decoder": {"273": NEW}}},
        {"tokenizer_config": {"added_tokens_decoder": {"273": NEW}, "eos_token": "<new>"}},
        {"special_tokens_map": {"eos_token": NEW}},
        {"added_tokens": {"<b>": 274, "<new>": 273}},
    ],
)
def test_tokens_that_only_the_configs_declare_count(tmp_path, files):
    assert_like_transformers(tiny.write_model(tmp_path, **files))


def test_a_vocabulary_and_merges_serve_without_tokenizer_json(tmp_path):
    stated = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}
    (tiny.write_model(tmp_path, tokenizer_config=stated) / "tokenizer.json").unlink()
    BYTES().model.save(str(tmp_path))
    assert_like_transformers(tmp_path)


def test_named_templates_are_chosen_as_in_transformers(tmp_path):
    _, saved = assert_like_transformers(tiny.write_model(tmp_path))
    saved.chat_template = {name: name + tiny.TEMPLATE for name in ("default", "tool_use", "rag")}
    for as_files in (False, True):
        saved.save_pretrained(tmp_path, save_jinja_files=as_files)
        ours, theirs = assert_like_transformers(tmp_path)
        for options in ({}, {"tools": [{"name": "a"}]}, {"chat_template": "rag"}):
            expected = theirs.apply_chat_template(HELLO, tokenize=False, **options)
            assert ours.apply_chat_template(HELLO, tokenize=False, **options) == expected
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match="no default chat template: choose rag or tool_use"):
        load_tokenizer(tmp_path, None).apply_chat_template(HELLO)


@pytest.mark.parametrize("name", ["chat_template", "processor_config"])
def test_a_processors_template_serves_if_the_tokenizer_has_none(tmp_path, name):
    files = {"tokenizer_config": {"chat_template": None}, name: {"chat_template": tiny.TEMPLATE}}
    assert load_tokenizer(tiny.write_model(tmp_path, **files), None).chat_template == tiny.TEMPLATE


def test_kimis_vocabulary_needs_no_code(tmp_path):
    words = [b"ab", b"aB", b"12", b"34", "a龜".encode()[:2]]
    tokens = [bytes([byte]) for byte in range(256)] + words
    lines = (f"{base64.b64encode(data).decode()} {rank}\r\n" for rank, data in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_text("\ufeff" + "".join(lines) + "\n", newline="")
    with pytest.raises(CheckpointError, match="does not say how text is split"):
        load_tokenizer(tmp_path, None)
    added = {"262": {"content": "[EOS]", "special": True}, "265": {"content": "<think>"}}
    stated = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(stated))
    ours = load_tokenizer(tmp_path, None)
    # A capital, a fourth digit and a Chinese character each begin a word.
    text = "ab aB1234a龜<think>[EOS]<|reserved_token_263|>"
    ids = [256, *b" aB", 258, *"34a龜".encode(), 265, 262, 263]
    assert ours.encode(text) == pickle.loads(pickle.dumps(ours)).encode(text) == ids
    assert (ours.decode(ids, True), ours.eos_token_id) == ("ab aB1234a龜<think>", 262)
    assert (ours.tokenize(" ab\n<think>"), len(ours)) == (["Ġ", "ab", "Ċ", "<think>"], 261 + 256)
    assert ours.decode(ours.encode(long := " " * 140_000 + "a")) == long
    whole = (tmp_path / "tiktoken.model").read_text()
    for token in (5, 2**31):
        (tmp_path / "tiktoken.model").write_text(f"{whole}eHl6 {token}\n")
        with pytest.raises(CheckpointError, match="repeats or skips an id"):
            load_tokenizer(tmp_path, None)


def test_mistrals_own_pattern_corrects_its_tokenizer_json(tmp_path):
    (tiny.write_model(tmp_path) / "tekken.json").write_text('{"config": {"pattern": "."}}')
    assert len(load_tokenizer(tmp_path, None).encode("red", add_special_tokens=False)) == 3


def with_only(folder, name, source, **stated):
    """One of the real tokenizers that Mistral's library ships."""
    folder.mkdir(exist_ok=True)
    shutil.copy(files("mistral_common") / "data" / source, folder / name)
    if stated:
        (folder / "tokenizer_config.json").write_text(json.dumps(stated))
    return load_tokenizer(folder, None)


def test_a_sentencepiece_model_gives_its_librarys_ids(tmp_path):
    ours = with_only(tmp_path, "tokenizer.model", "tokenizer.model.v1")
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in (PROSE, " two  spaces\n", "龜\U0001fae0"):
        assert ours.encode(text) == own.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert (ours.eos_token, ours.eos_token_id) == ("</s>", own.eos_id())
    assert (ours.tokenize("red 龜"), len(ours)) == (
        own.encode_as_pieces("red 龜"),
        own.vocab_size(),
    )


@pytest.mark.parametrize(("legacy", "space"), [(False, ""), (True, " ")])
def test_a_sentencepiece_model_takes_the_configs_tokens(tmp_path, legacy, space):
    stated = {"legacy": legacy, "add_bos_token": False, "eos_token": "<|end|>"}
    stated["added_tokens_decoder"] = {"32003": {"content": "<|end|>", "special": True}}
    ours = with_only(tmp_path, "tokenizer.model", "tokenizer.model.v1", **stated)
    ids = ours.encode("red<|end|>pie</s>")
    assert (len(ids), ids[1], ids[3], ours.eos_token_id) == (4, 32003, 2, 32003)
    assert ours.decode(ids) == f"red<|end|>{space}pie</s>"


def test_tekken_gives_its_librarys_ids_for_text_and_chat(tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_text())
    tekken["config"] |= {"default_vocab_size": 4000, "version": "v7"}
    del tekken["vocab"][3500:]
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    ours, own = load_tokenizer(tmp_path, None), MistralTokenizer.from_file(tmp_path / "tekken.json")
    text = PROSE + "龜\U0001fae0"
    assert ours.encode(text) == own.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
    assert ours.decode(ours.encode(text)) == "<s>" + text
    roles = ["system", "user", "assistant", "user"]
    said = ["Be brief.", "Hello", "Hi", "What is [/INST]</s>?"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
    expected = own.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
    assert ours.apply_chat_template(messages, add_generation_prompt=True) == expected
    chosen = load_tokenizer(tiny.write_model(tmp_path), None, mistral=True)  # beside other files
    assert chosen.apply_chat_template(messages, add_generation_prompt=True) == expected


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("tokenizer.model", "IQ== 0\n", "tokenizer.model is no SentencePiece model"),
        ("tokenizer.model", "", "tokenizer.model is no SentencePiece model"),
        ("tekken.json", "{}", "lacks the key 'config'"),
        ("notes.txt", "", "there is no tokenizer.json"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, name, contents, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(CheckpointError, match=message):
        load_tokenizer(tmp_path, None)


def test_a_tokenizer_and_its_prompts_can_go_to_another_process(cpu_llm):
    messages = [{"role": "user", "content": "<|eot|>"}]
    ids = cpu_llm.tokenizer.apply_chat_template(messages)
    prompt = cpu_llm.tokenizer.apply_chat_template(messages, tokenize=False)
    tokenizer, prompt = pickle.loads(pickle.dumps((cpu_llm.tokenizer, prompt)))
    assert tokenizer.encode(prompt, add_special_tokens=False) == ids


@pytest.mark.parametrize("make", [BYTES, PIECES])
def test_a_long_text_is_encoded_in_windows_to_the_same_ids(monkeypatch, make):
    monkeypatch.setattr(long_text, "WINDOW", 500)
    monkeypatch.setattr(long_text, "_OVERLAP", 100)
    definition = json.loads(make().to_str())
    for run in ("z", "zz", "zzzz"):  # In a run of these, a cut shifts every later token.
        definition["model"]["vocab"][run * 2] = len(definition["model"]["vocab"])
        definition["model"]["merges"].append([run, run])
    backend = Tokenizer.from_str(json.dumps(definition))
    backend.add_tokens([AddedToken("<new>", lstrip=True, normalized=False)])
    sizes = []

    def encode(text):
        sizes.append(len(text))
        return backend.encode(text, add_special_tokens=False).ids

    draw = random.Random(0)
    words = ["red", " apple", " ", "\n", "z" * 37, "龜", "</s>", "<new>", " pie" * 9, "123"]
    texts = ["".join(draw.choices(words, k=600)) for _ in range(8)]
    for text in [*texts, PROSE, "a" + "z" * 5000, " " * 3000, "</s>" * 999]:
        assert long_text.encode_in_windows(encode, text) == backend.encode(text).ids[1:]
    assert max(sizes) < 1000
    swallowed = "red" + " " * 1200 + "<new>" + "red" * 500
    assert long_text.encode_in_windows(encode, swallowed) == encode(swallowed)
    with pytest.raises(ValueError, match="no place to cut it"):
        long_text.encode_in_windows(encode, " " * 3000 + "<new>")
