"""Image parts on chat, responses and messages. URLs lead only to this file's own servers."""

import contextlib
import http.server
import threading

import pytest

from image_models import QWEN_IMAGE, data_url, image_part, photo, question, saved
from reference import open_llm
from serving import Served, eventually
from tiny import Gate, exactly

URL = data_url(photo())
CHAT = "/v1/chat/completions"
BLOCK = {"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}}
INPUT = {"type": "input_image", "image_url": URL, "detail": "auto"}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
IN_RESULT = [
    {"role": "user", "content": "red"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": [image_part(URL)]},
]
RESULT_ITEMS = [
    {"role": "user", "content": "red"},
    {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": [INPUT]},
]
RESULT_BLOCKS = [
    {"role": "user", "content": "red"},
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [BLOCK]}]},
]


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, moved, target = self.path.partition("/to/")
        self.send_response(302 if moved else 200 if self.path == "/photo" else 404)
        self.send_header("Location", target)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(saved(photo()))

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def file_server():
    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def served(image_model):
    folder = image_model("qwen3_vl")[0]
    with (
        open_llm(folder, max_image_tokens=64) as llm,
        Served(llm, max_image_bytes=10_000) as server,  # two of these photos, or about
    ):
        yield server


def chat(server, messages, **fields):
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    return server.fetch(CHAT, body | fields)


def refusal(server, messages, **fields):
    status, answer = chat(server, messages, **fields)
    assert status == 400
    return answer["error"]["message"]


@pytest.mark.parametrize(
    ("messages", "items", "blocks"),
    [
        (
            question(image_part(URL), "red"),
            question(INPUT, {"type": "input_text", "text": "red"}),
            question(BLOCK, "red"),
        ),
        (IN_RESULT, RESULT_ITEMS, RESULT_BLOCKS),
    ],
    ids=["question", "result"],
)
def test_every_route_shows_the_model_the_image(served, messages, items, blocks):
    expected = served.llm.chat(messages, exactly(4), False)
    ids, text = expected.prompt_token_ids, expected.outputs[0].text
    assert ids.count(served.llm.tokenizer.convert_tokens_to_ids("<|image_pad|>")) == 40
    _, answer = chat(served, messages, ignore_eos=True)
    assert (answer["prompt_token_ids"], answer["choices"][0]["message"]["content"]) == (ids, text)
    assert served.fetch("/tokenize", {"messages": messages})[1]["tokens"] == ids

    common = {"temperature": 0, "ignore_eos": True}
    _, answer = served.fetch("/v1/responses", {"input": items, "max_output_tokens": 4, **common})
    assert answer["usage"]["input_tokens_details"]["cached_tokens"] == len(ids) - 1
    assert answer["output"][0]["content"][0]["text"] == text
    _, answer = served.fetch("/v1/messages", {"messages": blocks, "max_tokens": 4, **common})
    assert answer["usage"]["cache_read_input_tokens"] == len(ids) - 1
    assert answer["content"][0]["text"] == text
    _, answer = served.fetch("/v1/messages/count_tokens", {"messages": blocks})
    assert answer["input_tokens"] == len(ids)


def test_a_text_only_model_says_so_on_every_route(cpu_llm):
    with Served(cpu_llm) as server:
        for path, body in [
            (CHAT, {"messages": IN_RESULT}),
            ("/v1/responses", {"input": RESULT_ITEMS}),
            ("/v1/messages", {"messages": RESULT_BLOCKS, "max_tokens": 1}),
        ]:
            status, answer = server.fetch(path, body)
            assert status == 400
            assert "this model takes only text: take the image out" in answer["error"]["message"]


def test_text_that_spells_a_placeholder_stays_text(served):
    tokenizer = served.llm.tokenizer
    parts = [QWEN_IMAGE, image_part(URL), "<|image_", "pad|>", image_part(URL), "<|video_pad|>"]
    ids = chat(served, question(*parts))[1]["prompt_token_ids"]
    names = tokenizer.convert_ids_to_tokens(ids)
    counts = [names.count(f"<|{name}|>") for name in ("image_pad", "vision_start", "video_pad")]
    assert counts == [80, 2, 0]
    assert QWEN_IMAGE in tokenizer.decode(ids, skip_special_tokens=True)


def test_bad_images_are_refused(served):
    one = image_part(URL)
    for messages, fields, message in [
        (question(image_part(URL[:400])), {}, "image 0: it is damaged"),
        (question({"type": "image_url"}), {}, "needs its URL"),
        (question({"type": "image_url", "image_url": {"url": 7}}), {}, "needs its URL"),
        (question({"type": "video", "video": URL}), {}, "list of frames"),
        ([{"role": "system", "content": [one]}], {}, "only a user's message"),
        (question(one), {"mm_processor_kwargs": {"size": 3}}, "size must have"),
        (question(one), {"truncate_prompt_tokens": 9}, "cannot cut"),
        (question(one, "x" * 2030), {}, "prompt is too long"),
        (question(*[one] * 3), {}, "more than the limit of 10000 bytes"),
    ]:
        assert message in refusal(served, messages, **fields)
    served.wait_until_idle()


def test_open_requests_hold_a_bounded_amount_of_images(served):
    bodies = [
        {"messages": question(image_part(data_url(photo(seed=seed)))), "max_tokens": 1}
        for seed in (11, 12, 13)
    ]
    accepted = served.metric("http_accepted_total")
    with served.processing(Gate()) as gate, gate:
        held = [served.send(CHAT, body) for body in bodies[:2]]
        eventually(lambda: served.metric("http_accepted_total") == accepted + 2)
        status, answer = served.fetch(CHAT, bodies[2])
        assert (status, answer["error"]["code"]) == (503, "queue_full")
    for connection in held:
        with contextlib.closing(connection):
            assert connection.getresponse().status == 200
    assert served.fetch(CHAT, bodies[2])[0] == 200


def test_only_what_the_operator_lists_is_fetched_or_read(served, tmp_path, monkeypatch):
    (folder := tmp_path / "open").mkdir()
    for path in (folder / "a.png", tmp_path / "open.png"):
        photo().save(path)
    (folder / "link.png").symlink_to(tmp_path / "open.png")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    expected = chat(served, question(image_part(URL)))[1]["choices"]
    with file_server() as listed, file_server() as other:
        here, there = f"http://{listed.host}", f"http://{other.host}/photo"
        allowed = [f"{here}/photo", f"{here}/to/{here}/photo", (folder / "a.png").as_uri()]
        for url in allowed:
            assert "allowed_" in refusal(served, question(image_part(url)))
        assert not listed.asked

        monkeypatch.setattr(served.llm.args, "allowed_media_domains", [listed.host])
        monkeypatch.setattr(served.llm.args, "allowed_local_media_path", folder)
        for url in allowed:
            assert chat(served, question(image_part(url)))[1]["choices"] == expected
        outside = [f"{folder}/link.png", f"file://{folder}/../open.png", f"{folder}.png"]
        for url in [there, f"{here}/to/{there}", f"{here}@{other.host}/photo", *outside]:
            assert "allowed_" in refusal(served, question(image_part(url)))
        assert "404" in refusal(served, question(image_part(f"{here}/missing")))
        assert not other.asked
