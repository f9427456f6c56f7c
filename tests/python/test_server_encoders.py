"""Embeddings and reranking over HTTP, and `bench encode`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiktoken

from encoder_records import LONG, MINILM, PAIRS, RERANKER, SHORT
from serving import Served, eventually
from test_cli import cli as cli
from test_cli import read_json
from test_encoders import EXPECTED, cosines, embed, open_real
from test_encoders import minilm as minilm
from test_encoders import reranker as reranker
from tokenmill._bench import presets


@pytest.fixture(scope="module")
def embedder(minilm):
    with Served(minilm, api_keys=("key",), operator_key="root") as served:
        yield served
        served.wait_until_idle()


def vectors(served, given, **fields):
    reply = served.client.embeddings.create(model="tiny", input=given, **fields)
    assert [one.index for one in reply.data] == list(range(len(reply.data)))
    return np.array([one.embedding for one in reply.data])


def test_the_openai_client_gets_what_python_gets(embedder, minilm):
    expected, ids = embed(minilm, SHORT), list(map(minilm.tokenizer.encode, SHORT))
    assert (vectors(embedder, SHORT) == expected).all()  # It asks for base64.
    assert (vectors(embedder, SHORT[0], encoding_format="float", user="me") == expected[0]).all()
    assert (vectors(embedder, ids) == expected).all()
    framed = vectors(embedder, ids[0][1:-1], extra_body={"add_special_tokens": True})
    assert (framed == expected[0]).all()
    assert (vectors(embedder, SHORT, dimensions=8) == embed(minilm, SHORT, dimensions=8)).all()
    cut = vectors(embedder, LONG, extra_body={"truncate": True})
    assert cosines(cut, EXPECTED[MINILM][-1]) > 0.9999
    reply = embedder.client.embeddings.create(model="tiny", input=SHORT)
    assert (reply.model, reply.usage.prompt_tokens) == ("tiny", sum(map(len, ids)))
    assert embedder.client.models.retrieve("tiny").max_model_len == 256
    assert embedder.fetch("/health_generate")[0] == 200


def test_langchain_sends_text_or_openais_ids(embedder, minilm, monkeypatch):
    from langchain_openai import OpenAIEmbeddings

    # A stand-in for both sides, since tiktoken would download the vocabulary.
    ranks = {bytes([byte]): byte + 200 for byte in range(256)}
    stand_in = tiktoken.Encoding("bytes", pat_str="(?s).", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", stand_in)
    expected = embed(minilm, SHORT)
    client = OpenAIEmbeddings(
        model="tiny", base_url=embedder.url, api_key="key", check_embedding_ctx_length=False
    )
    assert (client.embed_documents(SHORT) == expected).all()
    with Served(minilm, openai_token_ids=True) as served:
        client = OpenAIEmbeddings(model="tiny", base_url=served.url, api_key="none")
        assert (client.embed_documents(SHORT) == expected).all()
        assert (client.embed_query(SHORT[0]) == expected[0]).all()
        assert (vectors(served, minilm.tokenizer.encode(SHORT[0])) == expected[0]).all()
        assert served.fetch("/v1/embeddings", {"input": [999]})[0] == 400


def test_a_bidirectional_model_shows_no_kv_cache(embedder):
    vectors(embedder, "a")
    assert "kvCacheStats" not in str(embedder.fetch("/metrics", key="root"))
    text = embedder.fetch("/prometheus/metrics", key="root")[1]
    assert "vllm:num_requests_running" in text
    assert not re.search("_block|cache_config", text)
    assert re.search(r"(?m)^vllm:kv_cache_usage_perc\S* 0.0$", text)


@pytest.mark.parametrize(
    ("framing", "ids"),
    [
        (([], []), [9906, 1917]),  # "Hello world" in cl100k_base
        (([1], []), [1, 9906, 1]),  # '"Hello"'
        (([0], [2]), [0, 356, 2]),  # "! C#"
    ],
)
def test_ids_that_may_be_openais_need_a_word_from_the_client(
    embedder, minilm, monkeypatch, framing, ids
):
    monkeypatch.setattr(minilm.tokenizer, "_framing", framing)
    status, reply = embedder.fetch("/v1/embeddings", {"input": [ids]})
    assert (status, "another tokenizer's" in reply["error"]["message"]) == (400, True)
    expected = embed(minilm, [ids])
    for adds in (False, True):
        assert (vectors(embedder, [ids], extra_body={"add_special_tokens": adds}) == expected).all()
    assert embedder.fetch("/pooling", {"input": [ids]})[1]["data"][0]["data"] == list(expected[0])


def test_a_pause_asks_the_client_to_try_again(embedder, minilm):
    minilm.pause_generation(hold=True)  # The request stays open until the second pause.
    try:
        with ThreadPoolExecutor() as pool:
            asking = pool.submit(embedder.fetch, "/v1/embeddings", {"input": SHORT})
            eventually(minilm._dispatcher.open_requests)
            assert embedder.fetch("/pause", b"", "root")[0] == 200
            status, reply = asking.result()
    finally:
        minilm.resume_generation()
    assert (status, reply["error"]["code"]) == (503, "engine_not_ready")


def test_an_embedding_model_reranks_by_cosine(embedder):
    _, reply = embedder.fetch("/v1/rerank", {"query": SHORT[0], "documents": SHORT[::-1]})
    assert [one["index"] for one in reply["results"]] == [2, 1, 0]
    assert reply["results"][0]["relevance_score"] == pytest.approx(1)


def test_a_reranker_ranks_and_scores(reranker):
    query, documents = PAIRS[0][0], [document for _, document in PAIRS[2::-1]]
    scores = [pytest.approx(score, abs=1e-3) for score in EXPECTED[RERANKER][2::-1].tolist()]
    with Served(reranker) as served:
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            given = [*documents[:2], {"text": documents[2]}]
            _, reply = served.fetch(path, {"query": query, "documents": given, "top_n": 1})
            best = {"index": 2, "relevance_score": scores[2], "document": {"text": documents[2]}}
            assert reply["results"] == [best]
        body = {"query": query, "documents": documents, "return_documents": False}
        results = served.fetch("/v1/rerank", body)[1]["results"]
        order = np.argsort(-EXPECTED[RERANKER][2::-1])
        assert results == [{"index": at, "relevance_score": scores[at]} for at in order]
        for body in (
            {"text_1": query, "text_2": documents},
            {"queries": [query] * 3, "documents": documents},
        ):
            assert [one["score"] for one in served.fetch("/v1/score", body)[1]["data"]] == scores
        assert served.fetch("/v1/embeddings", {"input": "a"})[0] == 400
        body = {"query": query, "documents": ["berlin is big", "berlin is small"]}
        a, b = served.fetch("/v2/rerank", body | {"max_tokens_per_doc": 2})[1]["results"]
        assert a["relevance_score"] == b["relevance_score"]
        assert [a["document"]["text"], b["document"]["text"]] == body["documents"]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        (
            "/v1/embeddings",
            {"input": ["a", LONG]},
            400,
            "input 1: it has .*context_length_exceeded",
        ),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [101, 30522, 102]}, 400, "30522"),
        ("/v1/embeddings", {"input": []}, 400, "input is invalid"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "at most 2048"),
        ("/v1/embeddings", {"input": ["a", 1]}, 400, "input"),
        ("/v1/embeddings", {}, 400, "input is required"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "the model has 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, 400, "prompt_name"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "there is no model"),
        ("/v1/rerank", {"query": "a", "documents": [""] * 2049}, 400, "are 2049 inputs"),
        ("/v1/score", {"text_1": "a", "text_2": [""] * 2049}, 400, "are 2049 inputs"),
        ("/v1/rerank", {"query": "a", "documents": []}, 400, "documents"),
        ("/v1/score", {"queries": ["a", "b"], "documents": "c"}, 400, "2 queries for 1"),
        ("/v1/score", {"queries": "a"}, 400, "documents is required"),
        ("/classify", {"input": "a"}, 400, "no head"),
        ("/v1/completions", {"prompt": "a"}, 400, "use /v1/embeddings"),
    ],
)
def test_a_bad_request_is_refused_by_name(embedder, path, body, status, named):
    found, reply = embedder.fetch(path, body)
    assert found == status
    assert re.search(named, json.dumps(reply))


def test_a_key_is_needed_and_a_model_that_generates_says_so(embedder, cpu_llm):
    assert embedder.fetch("/v1/embeddings", {"input": "a"}, key="wrong")[0] == 401
    with Served(cpu_llm) as served:
        status, reply = served.fetch("/v1/embeddings", {"input": "a"})
    assert (status, "--encode-only" in reply["error"]["message"]) == (400, True)


def test_more_inputs_than_could_ever_wait_are_not_told_to_try_again():
    with open_real(MINILM, scheduler_config={"max_queued_requests": 2}) as llm, Served(llm) as one:
        assert [one.fetch("/v1/embeddings", {"input": [""] * n})[0] for n in (2, 3)] == [200, 400]


def test_bench_encode(cli):
    flags = f"-m {MINILM} --device cpu --num-queries 2 --report-json r"
    assert "Sequences/s" in cli(f"bench encode {flags} --num-requests 9 --min-isl 20 --isl 20").out
    lengths, query = read_json("r")["dataset"]["isl_stats"], read_json("r")["query"]
    assert (lengths["minimum"], lengths["maximum"], query["length"]) == (20, 20, 16)
    Path("d").write_text('{"prompt": "a b"}\r\n\r\n{"input_ids": [1, 2]}\r\n', "utf-8-sig")
    cli(f"bench encode {flags} --dataset d")
    assert read_json("r")["request_info"]["avg_input_length"] == 3
    refusal = cli(f"bench throughput -m {MINILM} --device cpu --isl 2 --osl 2", status=1).err
    assert "bench encode" in refusal


@pytest.mark.parametrize("name", presets.ENCODERS)
def test_a_named_shape_runs_when_shrunk(cli, name):
    shrunk = {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 256}
    Path("c.yaml").write_text(json.dumps({"model_kwargs": shrunk, "device": "cpu"}))
    report = cli(f"bench encode -m {name} --config c.yaml --num-requests 1 --num-queries 0").out
    assert "given as token ids" in report
