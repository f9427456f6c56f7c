"""The tokenizers of BERT and its relatives, against transformers', and the cache of words."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from encoder_records import LONG, MINILM, OTHER_EMBEDDERS, PAIRS, TEXTS
from test_encoders import MORE_MODELS
from tokenmill._encoders import words
from tokenmill._encoders.conventions import read_conventions
from tokenmill._encoders.tokens import Framer
from tokenmill._files import find_model
from tokenmill._text.tokenizer_files import load_tokenizer
from tokenmill.errors import CheckpointError

LETTERS = "abcdefghijklmnopqrstuvwxyzBE"
PIECES = [
    " ",
    "  ",
    "\n",
    "\t",
    "\x0b",
    "\x1f",
    "\x85",
    "\xa0",
    "\u0301",
    "\u0340",
    "\u200d",
    "\uff9e",
]
PIECES += ["[SEP]", "<mask>", "</s>", "the", "Σ", "東", "▁", "##", "a" * 101]


def write_files(folder, family):
    """Only what the first checkpoints of each family came with."""
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    if family == "roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokens += ["Ġa", "<mask>"]
        (folder / "vocab.json").write_text(json.dumps({it: at for at, it in enumerate(tokens)}))
        (folder / "merges.txt").write_text("#version: 0.2\nĠ a\n")
    elif family == "xlm-roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁a", *LETTERS, "<mask>"]
        unigram = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 3))
        unigram.save(str(folder / "tokenizer.json"))
    else:
        tokens = ["<s>", "<pad>", "</s>", "<mask>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens += [*LETTERS, *(f"##{letter}" for letter in LETTERS)]
        (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    return folder


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("bert", {"do_lower_case": False, "strip_accents": True, "truncation_side": "left"}),
        ("distilbert", {}),
        ("mpnet", {}),
        ("roberta", {}),
        ("xlm-roberta", {}),
    ],
)
def test_texts_and_pairs_are_framed_and_cut_as_in_transformers(tmp_path, family, config):
    (write_files(tmp_path, family) / "tokenizer_config.json").write_text(json.dumps(config))
    theirs, ours = AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path, None)
    inputs = [
        *TEXTS,
        *(pair for pair in PAIRS[:-1] if pair[1]),
        ("a" * 9, "b b " * 9),
        ("a " * 9, "b"),
    ]
    for limit in (12, 13, 64):
        framer = Framer(ours, read_conventions(tmp_path, {}), limit, truncates=True)
        for one, found in zip(inputs, framer(inputs), strict=True):
            texts = [one] if isinstance(one, str) else one
            expected = theirs(*texts, truncation=True, max_length=limit)
            assert found.ids == expected.input_ids, (one, limit)
            if family == "bert":
                assert (found.types or [0] * len(found.ids)) == expected.token_type_ids


def test_a_list_of_tokens_for_another_class_is_refused(tmp_path):
    config = {"tokenizer_class": "BertJapaneseTokenizer"}
    (write_files(tmp_path, "bert") / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="BertJapaneseTokenizer is not built"):
        load_tokenizer(tmp_path, None)


@pytest.mark.parametrize(
    "name", [MINILM, *(pytest.param(name, marks=MORE_MODELS) for name in OTHER_EMBEDDERS)]
)
def test_the_cache_of_words_changes_no_id(name, monkeypatch):
    monkeypatch.setattr(words, "_MOST_BYTES", 2**14)
    tokenizer = load_tokenizer(find_model(name, None, weights=False), None)
    encode = words.encoder_of(tokenizer)

    @settings(max_examples=100)
    @given(st.lists(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join)))
    def check(texts):
        assert encode(texts) == [tokenizer.encode(text, False) for text in texts]

    check()
    assert encode([LONG]) == [tokenizer.encode(LONG, False)]
    assert words._CACHES[tokenizer]._bytes


def test_a_token_that_spans_words_turns_the_cache_off(tmp_path):
    (write_files(tmp_path, "bert") / "added_tokens.json").write_text('{"a b": 65}')
    assert words.encoder_of(load_tokenizer(tmp_path, None))(["a b"]) == [[65]]
