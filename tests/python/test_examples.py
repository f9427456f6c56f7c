"""Every example in the README and docs/ runs, with tiny models in place of the large ones."""

import io
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tiny
from checkpoints import save_adapter, write_checkpoint
from conftest import SMOLLM2, keep_ray_local
from image_models import photo
from serving import Served
from test_lora import CONFIG, A, B, write_adapter
from test_server_process import started
from tokenmill import LLM
from tokenmill._cli.main import run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands that this file cannot run, and what does.
RUN_ELSEWHERE = {
    "scripts/test": "the test check",
    "scripts/run": "the readme check",
    "scripts/wheel": "a release",
    "cmake": "the example check",
    "pip": "the package check",
    "mpirun": "nothing, since it names two machines: test_parallel_process.py uses one",
    "docker": "nothing: test_serve_flags.py checks the image's command line",
    "kubectl": "nothing: test_serve_flags.py checks the manifest against the server",
    "codex": "nothing: test_agents.py sends what it sends",
    "claude": "nothing: test_agents.py sends what it sends",
    "compute-sanitizer": "a machine with a GPU",
}
# What an example prints, where its page promises something.
PRINTS = {
    "python.md": "The capital of France is  Paris",
    "server.md": "Paris\nweather {'city': 'Paris'}\n",
}
LARGE_MODEL = r"/models/[\w.-]+|(Qwen|meta-llama)/[\w.-]+|llama-3\.1-8b(-fp8)?|\bMODEL\b"
SMALL_COUNTS = r"--(num-requests|isl|osl|batch-size|context|input-mean|input-stdev|output-mean) \d+"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A model with weights, enough layers for Eagle3's defaults and the heads for four ranks."""
    config = tiny.CONFIG | {"num_hidden_layers": 8, "num_attention_heads": 4}
    return write_checkpoint(tiny.write_model(tmp_path_factory.mktemp("stand_in")), config)


def test_no_example_is_in_a_language_that_nothing_runs():
    for page in PAGES:
        fences = re.findall(r"^```(.*)$", page.read_text(), re.MULTILINE)
        assert set(fences[::2]) <= {"python", "sh", "yaml", "cpp", "cmake", "mermaid"}, page


def test_every_link_leads_to_a_file_and_its_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, file)


@pytest.fixture
def large_model(page, stand_in, image_model, tmp_path, monkeypatch):
    """What stands in for this page's, beside the files that the page names."""
    if page.name != "images.md":
        return stand_in
    monkeypatch.chdir(tmp_path)
    photo().save("photo.jpg")
    return image_model("qwen3_vl")[0]


@pages_with("python")
def test_python(page, smollm2, large_model, tmp_path, tmp_path_factory, monkeypatch, capfd):
    code = "\n".join(blocks(page, "python"))
    code = code.replace(f'"{SMOLLM2}"', f'"{smollm2}", device="cpu"')
    code = re.sub(f'"({LARGE_MODEL})"', f'"{large_model}", device="cpu"', code)
    code = code.replace("/adapters/sql", str(write_adapter(tmp_path)))
    (tmp_path / "my_package.py").write_text("class Probe: ...")
    monkeypatch.syspath_prepend(tmp_path)
    keep_ray_local(monkeypatch, tmp_path_factory)
    names = {}
    if "localhost:8000" in code:
        [command] = [words for words in commands(page) if words[:2] == ["tokenmill", "serve"]]
        [model] = command[2:]
        with started(smollm2 if model == SMOLLM2 else model, "--device cpu") as (_, served, _):
            exec(code.replace("http://localhost:8000/v1", served.url), names)
            names["client"].close()
    else:
        exec(code, names)
    if "llm" in names:
        names["llm"].shutdown()
    assert PRINTS.get(page.name, "") in capfd.readouterr().out


def commands(page):
    """Each line's words, without the variables that it sets."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        if words:
            yield words


@pages_with("sh")
def test_shell(page, smollm2, stand_in, large_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello.\n"))
    write_adapter(tmp_path / "sql")
    with LLM(stand_in, device="cpu") as llm, Served(llm, operator_key="$OPERATOR_KEY") as served:
        for words in commands(page):
            if words[0] in RUN_ELSEWHERE or words[:2] == ["tokenmill", "serve"]:  # see test_python
                continue
            if {"routing", "--replay-file-path"} & set(words):  # see test_routing_replay
                continue
            line = shlex.join(words).replace("/adapters", str(tmp_path))
            line = line.replace("localhost:8000", f"127.0.0.1:{served.port}")
            line = re.sub(SMALL_COUNTS, r"--\1 4", re.sub(LARGE_MODEL, str(large_model), line))
            program, *rest = shlex.split(line.replace("1,8,64,512", "1,2").replace("0 499", "0 1"))
            if program == "echo":
                text, _, file = rest
                Path(file).write_text(text)
                continue
            if program == "curl":
                url, *flags = rest
                options = dict(zip(flags[::2], flags[1::2], strict=True))
                key = options.pop("-H").removeprefix("Authorization: Bearer ")
                status, _ = served.fetch(url[url.index("/") :], options.pop("-d"), key)
                assert (status, options) == (200, {}), line
                continue
            assert program == "tokenmill", f"run {program} here, or list it in RUN_ELSEWHERE"
            if rest[0] not in ("bench", "check"):
                rest += [] if "--model" in rest else ["--model", str(smollm2)]
                rest += ["--max-tokens", "4"]
            if not {"serve", "prepare-dataset"} & set(rest):
                rest += ["--device", "cpu"]
            assert run(rest) == 0, line


@pages_with("yaml")
def test_yaml(page, stand_in, tmp_path):
    sizes = {"num_hidden_layers": 1, "draft_vocab_size": tiny.VOCAB}
    head = tiny.write_model(tmp_path / "head", config=sizes)
    for text in blocks(page, "yaml"):
        if text.startswith("version:"):  # test_spec_files.py runs those in the folder
            assert text in [file.read_text() for file in ROOT.glob("docs/examples/specs/*")]
            continue
        config = tmp_path / "config.yaml"
        config.write_text(text.replace("path/to/head", str(head)) + "load_format: dummy\n")
        assert run(f"generate -m {stand_in} --config {config} --device cpu red".split()) == 0


def test_the_excerpt_of_a_model_is_its_source():
    _, excerpt, _ = re.split(r"```\S*", (ROOT / "docs/adding-a-model.md").read_text())
    source = (ROOT / "src/models/families/llama.cpp").read_text()
    assert "".join(re.sub("//.*", "", excerpt).split()) in "".join(source.split())


def test_cpp(smollm2, stand_in, tmp_path):
    """The other blocks, as one program that the CMake block links."""
    if not (prefix := os.environ.get("TOKENMILL_TEST_PREFIX")):
        pytest.skip("it needs the library installed in TOKENMILL_TEST_PREFIX, as CI does")
    save_adapter(tmp_path, {A: np.ones((4, 1536)), B: np.zeros((576, 4))}, CONFIG)
    first, *later = (one for page in PAGES for one in blocks(page, "cpp"))
    code = first + "".join(f"{{\n{one}}}\n" for one in later)
    code = re.sub(LARGE_MODEL, str(smollm2), code).replace("/adapters/sql", str(tmp_path))
    includes, _, body = code.partition("\n\n")
    (tmp_path / "app.cpp").write_text(
        f"{includes}\nint main() {{\nconst std::vector<tokenmill::Token> prompt{{1, 2}};\n"
        f'const char* folder = "{stand_in}";\n{body}return tokens.empty();\n}}\n'
    )
    [linking] = blocks(ROOT / "docs/cpp.md", "cmake")
    project = (
        "cmake_minimum_required(VERSION 3.22)\nproject(app CXX)\nadd_executable(app app.cpp)\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(project + linking)
    steps = [f"cmake -B b -G Ninja -DCMAKE_PREFIX_PATH={prefix}", "cmake --build b", "b/app"]
    for step in steps:
        subprocess.run(step.split(), cwd=tmp_path, check=True)
