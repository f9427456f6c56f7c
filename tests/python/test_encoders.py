"""Real embedding models and a real reranker, against what sentence-transformers gave for them."""

import functools
import json
import os
import pickle
import re

import numpy as np
import pytest

from conftest import hub_model
from encoder_records import (
    LONG,
    MINILM,
    OTHER_EMBEDDERS,
    PAIRS,
    RECORDS,
    RERANKER,
    SHORT,
    TEXTS,
    VARIANTS,
    edited_copy,
)
from tokenmill import LLM
from tokenmill._encoders.options import EncodingOptions
from tokenmill.errors import CheckpointError

EXPECTED = np.load(RECORDS)
LEAST_COSINE = {"float32": 0.9999, "float16": 0.999, "bfloat16": 0.999}
MORE_MODELS = pytest.mark.skipif(
    not os.environ.get("TOKENMILL_MORE_ENCODERS"), reason="set TOKENMILL_MORE_ENCODERS=1"
)


def cosines(a, b):
    a, b = np.float64(a), np.float64(b)
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def embed(llm, inputs, **options):
    return np.array([one.outputs.embedding for one in llm.embed(inputs, **options)])


def skip_fp32_on_a_gpu(dtype, device):
    if (dtype, device) == ("float32", "cuda"):
        pytest.skip("float32 runs only on the CPU")


def ids_of(outputs):
    return [token for one in outputs for token in one.prompt_token_ids]


def assert_as_recorded(found, name, least=LEAST_COSINE["float32"]):
    assert cosines(found, EXPECTED[name]).min() >= least
    lengths = (np.linalg.norm(np.float64(one), axis=-1) for one in (found, EXPECTED[name]))
    np.testing.assert_allclose(*lengths, rtol=10 * (1 - least))


folder_of = functools.cache(hub_model)  # which asks the Hub about an encoder each time


def open_real(name, device="cpu", **arguments):
    if device == "cuda" and arguments.get("dtype") == "float32":
        pytest.skip("FP32 runs only on the CPU")
    return LLM(folder_of(name), device=device, cpu_threads=1, **arguments)


@pytest.fixture(scope="module")
def minilm():
    with open_real(MINILM) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker():
    with open_real(RERANKER) as llm:
        yield llm


def test_a_query_and_its_documents_reach_the_engine_together(minilm):
    """So no update of the weights can come between them."""
    work = minilm._encoder.score(["a"], ["b"] * 40, EncodingOptions())
    assert list(map(len, work.batches)) == [41]


def test_raw_logits_are_the_outputs_in_one_array(minilm):
    for dimensions in (None, 5):
        rows = [one.logits for one in minilm.encode(["a", "b c"], dimensions=dimensions)]
        raw = minilm.encode(["a", "b c"], return_raw_logits=True, dimensions=dimensions)
        np.testing.assert_array_equal(raw, rows, strict=True)
    assert minilm.encode([], return_raw_logits=True).shape == (0, 384)


def open_copy(folder, files, source=MINILM, **arguments):
    return open_real(edited_copy(folder_of(source), folder, files), **arguments)


@pytest.mark.parametrize("dtype", LEAST_COSINE)
@pytest.mark.parametrize(
    "name", [MINILM, *(pytest.param(name, marks=MORE_MODELS) for name in OTHER_EMBEDDERS)]
)
def test_embeddings_whatever_else_is_in_the_batch(name, dtype, device):
    skip_fp32_on_a_gpu(dtype, device)
    with open_real(name, device, dtype=dtype, auto_truncate=True) as llm:
        together = llm.encode(TEXTS)
        alone = [llm.encode(text).logits for text in TEXTS]
        assert llm.info["kv_cache_bytes"] == 0
    assert ids_of(together) == EXPECTED[f"{name} ids"].tolist()
    for found in ([one.logits for one in together], alone):
        assert_as_recorded(found, name, LEAST_COSINE[dtype])
    if device == "cpu":
        np.testing.assert_array_equal([one.logits for one in together], alone)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-3), ("float16", 0.05)])
def test_a_rerankers_scores(dtype, bound, device):
    skip_fp32_on_a_gpu(dtype, device)
    with open_real(RERANKER, device, dtype=dtype) as llm:
        outputs = llm.score(*zip(*PAIRS, strict=True), truncate_prompt_tokens=-1)
    assert ids_of(outputs) == EXPECTED[f"{RERANKER} ids"].tolist()
    scores = [one.outputs.score for one in outputs]
    np.testing.assert_allclose(scores, EXPECTED[RERANKER], atol=bound)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_files_of_sentence_transformers_are_followed(name, tmp_path):
    with open_copy(tmp_path, VARIANTS[name], auto_truncate=True) as llm:
        assert_as_recorded(embed(llm, SHORT), name)


def test_files_as_windows_saves_them_and_a_vocabulary_alone(tmp_path):
    folder = edited_copy(folder_of(MINILM), tmp_path, VARIANTS["prompt left out"])
    (folder / "tokenizer.json").unlink()
    for file in [*folder.rglob("*.json"), folder / "vocab.txt"]:
        text = file.read_text()
        file.unlink()
        file.write_text(f"{text}\n", encoding="utf-8-sig", newline="\r\n")
    with open_real(folder) as llm:
        assert_as_recorded(embed(llm, SHORT), "prompt left out")
        ids = llm.tokenizer.encode(SHORT[0])  # They have no instruction to leave out.
        assert (embed(llm, ids) == embed(llm, SHORT[0], instruction="")).all()


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("sentence_bert_config.json", {"max_seq_length": "many"}, "max_seq_length must be a whole"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "prompts must be an object"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "maxsim"}, "one of cosine"),
        ("config_sentence_transformers.json", {"activation_fn": "my.Sigmoid"}, "activation_fn"),
        ("modules.json", [{"type": "sentence_transformers.models.LSTM"}], "LSTM"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(tmp_path, file, content, named):
    with pytest.raises(CheckpointError, match=f"{file}.*{named}"):
        open_copy(tmp_path, {file: content})


def test_instructions_dimensions_and_similarity_from_the_files(minilm, tmp_path):
    settings = {"prompts": {"query": "Find: ", "passage": "Text: ", "none": None}}
    settings |= {"truncate_dim": 32, "similarity_fn_name": "euclidean"}
    with open_copy(tmp_path, {"config_sentence_transformers.json": settings}) as llm:
        query = embed(llm, "Berlin", prompt_name="query")
        assert (query == embed(minilm, "Find: Berlin", dimensions=32)).all()
        assert (query == embed(llm, "Berlin", instruction="Find: ")).all()
        [scored] = llm.score("Berlin", "Paris")
        distance = np.linalg.norm(query - embed(llm, "Text: Paris"))
        assert scored.outputs.score == pytest.approx(-distance, abs=1e-6)
        with pytest.raises(ValueError, match="'doc', and the model has query, passage, none"):
            llm.embed("a", prompt_name="doc")


def test_dimensions_cut_before_normalising(minilm):
    raw = embed(minilm, SHORT, normalize=False)
    assert (np.linalg.norm(raw, axis=1) > 2).all()
    expected = raw[:, :10] / np.linalg.norm(raw[:, :10], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(minilm, SHORT, dimensions=10), expected, atol=1e-6)


def test_an_embedding_model_scores_by_cosine(minilm):
    vectors = EXPECTED[MINILM][:3]
    for queries, expected in [(SHORT[0], vectors[0]), (SHORT[::-1], vectors[::-1])]:
        scores = [one.outputs.score for one in minilm.score(queries, SHORT)]
        np.testing.assert_allclose(scores, cosines(expected, vectors), atol=1e-3)


def test_a_single_logit_takes_a_sigmoid_unless_the_files_name_another_function(tmp_path):
    config = json.loads((folder_of(RERANKER) / "config.json").read_text())
    del config["sbert_ce_default_activation_function"]
    with open_copy(tmp_path, {"config.json": config}, RERANKER) as llm:
        [scored], [raw] = (llm.score(*PAIRS[1], use_activation=on) for on in (True, False))
        [classified] = llm.classify([PAIRS[1]])
    assert raw.outputs.score == pytest.approx(EXPECTED[RERANKER][1], abs=1e-3)
    assert [scored.outputs.score] == classified.outputs.probs
    assert scored.outputs.score == pytest.approx(1 / (1 + np.exp(-raw.outputs.score)), rel=1e-5)


def test_encode_takes_tensorrt_llms_forms(reranker):
    outputs = reranker.encode(PAIRS[:2])
    ids = [one.prompt_token_ids for one in outputs]
    types = [int(at > one.index(102)) for one in ids for at in range(len(one))]
    logits = reranker.encode(ids, return_raw_logits=True, token_type_ids=np.array(types))
    np.testing.assert_allclose(logits, EXPECTED[RERANKER][:2, None], atol=1e-3)
    assert not np.allclose(reranker.encode(ids[0]).logits, logits[0], atol=0.01)
    single = pickle.loads(pickle.dumps(reranker.encode({"prompt": "a"}, False)))
    assert (single.prompt, single.prompt_token_ids, single.logits.shape) == ("a", [1037], (1,))
    assert reranker.encode([]) == reranker.score("a", []) == []


def test_a_long_list_keeps_its_order(minilm):
    texts = [str(number % 7) for number in range(250)]
    assert (embed(minilm, texts) == embed(minilm, texts[:7])[np.arange(250) % 7]).all()


def test_too_long_an_input_is_refused_unless_it_may_be_cut(minilm):
    assert minilm.info["max_seq_len"] == 256
    fits = "a " * 254
    with pytest.raises(ValueError, match=r"input 1: it has 257 tokens, and the limit is 256"):
        minilm.embed([fits, fits + "a"])
    with pytest.raises(ValueError, match=r"document 0: it has at least \d+ tokens") as refusal:
        minilm.score("a", "a " * 10**6)
    assert 256 < int(re.findall(r"\d+", str(refusal.value))[1]) <= 10**6
    ids = minilm.tokenizer.encode(LONG)
    for given in (LONG, ids, " " * 10**5 + LONG):
        assert minilm.encode(given, truncate_prompt_tokens=9).prompt_token_ids == [*ids[:8], 102]
    with open_real(MINILM, max_seq_len=300) as longer:
        assert len(longer.encode(LONG, truncate_prompt_tokens=-1).prompt_token_ids) == 300


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda llm: llm.embed(["a"] * 40 + [None]), "input 40: .* not NoneType"),
        (lambda llm: llm.embed([[1]] * 40 + [[30522]]), "input 40: .*30522"),
        (lambda llm: llm.embed(["a", "\ud800"]), "input 1: .* not valid Unicode"),
        (lambda llm: llm.embed("", add_special_tokens=False), "input 0: it is empty"),
        (lambda llm: llm.embed([1], instruction="a"), "instruction goes with plain text"),
        (lambda llm: llm.embed("a", instruction="a" * 10**6), "instruction is too long"),
        (lambda llm: llm.embed("a", dimensions=385), "385, and the model has 384"),
        (lambda llm: llm.embed("a", dimension=3), "dimensions"),
        (lambda llm: llm.embed("a b", truncate_prompt_tokens=2), "no room"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=257), "257, and the limit is 256"),
        (lambda llm: llm.encode("a", token_type_ids=[0]), "1 entries for 3 tokens"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "2 queries for 1 documents"),
        (lambda llm: llm.score("a", ["b", 1]), "documents must be text, and item 1 is int"),
        (lambda llm: llm.classify("a"), "no head"),
        (lambda llm: llm.generate("a"), "cannot generate"),
    ],
)
def test_a_mistake_is_named_and_harms_nothing(minilm, call, named):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=named):
        call(minilm)
    assert cosines(embed(minilm, SHORT[0]), EXPECTED[MINILM][0]) > 0.9999


def test_a_task_that_the_model_cannot_do_is_refused(reranker, cpu_llm):
    with pytest.raises(ValueError, match="logits, not embeddings"):
        reranker.embed("a")
    with pytest.raises(ValueError, match="dimensions is for embeddings"):
        reranker.encode("a", dimensions=1)
    with pytest.raises(RuntimeError, match="encode_only=True"):
        cpu_llm.embed("a")
