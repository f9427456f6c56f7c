"""Importing, interrupting, idling, using up memory and exiting, each in a process of its own."""

import contextlib
import signal
import textwrap

import pytest

from processes import python_process

OPENING = """
import gc, os, psutil, signal, sys, threading, time
from tokenmill import LLM, SamplingParams

signal.signal(signal.SIGINT, signal.default_int_handler)

def open_llm(**arguments):
    defaults = {"max_batch_size": 256, "kv_cache_config": {"max_tokens": 65536}}
    return LLM(
        sys.argv[1], device=sys.argv[2], load_format="dummy", cpu_threads=1, **defaults | arguments
    )

def slow(*arguments):
    print("running", flush=True)
    time.sleep(0.01)

ENDLESS = SamplingParams(max_tokens=2000, ignore_eos=True, logits_processor=slow)
"""


@pytest.fixture
def start(tiny_folder, monkeypatch):
    monkeypatch.setenv("TOKENMILL_LOG_LEVEL", "warning")
    with contextlib.ExitStack() as started:
        yield lambda body, device="cpu": started.enter_context(
            python_process("-c", OPENING + textwrap.dedent(body), tiny_folder, device)
        )


def finish(process):
    """What a script printed, once it has ended cleanly."""
    output, errors = process.communicate(timeout=200)
    assert (process.returncode, errors) == (0, "")
    return output


def test_importing_starts_nothing(start, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    script = """
        import tokenmill._cli.main
        assert len(os.listdir("/proc/self/task")) == 1
        heavy = {"torch", "transformers", "numpy", "huggingface_hub", "tokenizers", "jinja2"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        assert not any(name in open("/proc/self/maps").read() for name in ("libcuda", "libmpi"))
        open_llm().chat([{"role": "user", "content": "red"}])
        assert not {"torch", "transformers"} & set(sys.modules)
    """
    finish(start(script))


def test_a_script_that_ends_with_requests_running_exits_cleanly(start, device):
    script = """
        llm = open_llm()
        llm.generate([[7]] * 3)
        streams = [llm.generate_async([7], ENDLESS, streaming=True) for _ in range(50)]
        threading.Thread(target=streams[1].result, daemon=True).start()
        next(streams[0])
    """
    assert finish(start(script, device)).count("running") < 2000


@pytest.mark.parametrize(
    "wait", ["llm.generate([[7], [8]], ENDLESS)", "llm.generate_async([7], ENDLESS).result()"]
)
def test_ctrl_c_returns_and_cancels(start, wait):
    script = f"""
        llm = open_llm(max_batch_size=1)
        try:
            {wait}
        except KeyboardInterrupt:
            print("then", llm.generate([7], SamplingParams(max_tokens=1)).outputs[0].length)
    """
    process = start(script)
    assert [process.stdout.readline() for _ in range(3)] == ["running\n"] * 3
    process.send_signal(signal.SIGINT)
    output = finish(process)
    assert output.endswith("then 1\n")
    assert output.count("running") < 1000


@pytest.mark.parametrize("hang", ["threading.Event().wait()", "while True: time.sleep(0)"])
def test_ctrl_c_ends_a_program_whose_processor_never_returns(start, hang):
    script = f"""
        from tokenmill._requests import dispatcher
        dispatcher._CALLBACK_SECONDS = 0.1

        def hang(*arguments):
            print("running", flush=True)
            {hang}

        try:
            with open_llm() as llm:
                waiting = llm.generate_async([7], SamplingParams(logits_processor=hang))
                time.sleep(200)
        except KeyboardInterrupt:
            waiting.result(60)
    """
    process = start(script)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "without waiting for a logits processor" in errors
    assert errors.endswith("RequestError: the engine has been shut down\n")


def test_ctrl_c_ends_a_program_that_is_still_loading(start):
    script = """
        from tokenmill import _core
        from tokenmill._options import engine_config
        config = {"tensor": 2, "rendezvous": _core.Rendezvous("")}  # to which no rank comes
        engine_config.parallel_config = lambda args: config
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            open_llm()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert finish(start(script)) == "interrupted\n"


def test_an_idle_llm_wakes_no_thread(start):
    script = """
        def switches():
            tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            lines = [line for task in tasks for line in open(f"/proc/self/task/{task}/status")]
            return sorted(line for line in lines if "ctxt_switches" in line or "State" in line)

        llm = open_llm()
        llm.generate([7])
        for _ in range(100):
            before = switches()
            time.sleep(0.25)
            if switches() == before and not any("running" in line for line in before):
                sys.exit(0)
        sys.exit("the threads never came to rest")
    """
    finish(start(script))


def test_a_forked_child_is_told_and_exits(start):
    script = """
        import warnings
        warnings.simplefilter("ignore")
        llm = open_llm()
        if os.fork() == 0:
            try:
                llm.generate([7])
            except RuntimeError as error:
                print(error)
        else:
            assert os.wait()[1] == 0
            llm.generate([7])
    """
    assert "does not survive fork" in finish(start(script))


def test_memory_returns_when_an_llm_is_shut_down_or_dropped(start):
    script = """
        wide = {"vocab_size": 65536, "hidden_size": 256}  # 64 MiB of weights
        levels = []
        for turn in range(4):
            llm = open_llm(model_kwargs=wide)
            result = llm.generate([7], SamplingParams(max_tokens=1))
            loaded = psutil.Process().memory_info().rss
            llm.shutdown() if turn % 2 else globals().pop("llm")
            levels.append(psutil.Process().memory_info().rss)
            assert loaded - levels[-1] > 48 << 20, (loaded, levels)
        assert levels[-1] - levels[0] < 16 << 20, levels
    """
    finish(start(script))


def test_a_grammar_that_would_use_up_the_memory_fails_only_its_request(start):
    script = """
        import resource

        def ask(n, **guide):
            return llm.generate([7], SamplingParams(n=n, temperature=1, guided_decoding=guide))

        llm = open_llm()
        ask(1, regex="a")
        cap = psutil.Process().memory_info().data + 2**28
        resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
        try:
            ask(128, json={"type": "integer", "multipleOf": 99991})
        except Exception as error:
            print(error)
        print(ask(1, regex="b").outputs[0].text)
    """
    failure, after = finish(start(script)).splitlines()
    assert "of memory is left" in failure
    assert after == "b"


def test_requests_leave_nothing_behind(start):
    script = """
        llm = open_llm(model_kwargs={"num_hidden_layers": 1})
        kinds = [{}, {"stop": "a"}, {"logprobs": 1}, {"logits_processor": lambda *_: None}]
        params = [SamplingParams(max_tokens=2, **kind) for kind in kinds] * 50

        def allocated_after(rounds):
            for _ in range(rounds):
                assert all(result.outputs for result in llm.generate([[7]] * 200, params))
                for _ in llm.generate_async("red", params[0], streaming=True):
                    pass
                llm.generate_async([7], params[0]).abort()
            llm.generate([7])
            assert gc.collect() < 1000  # Requests form no cycles; this also empties free lists.
            return sys.getallocatedblocks()

        gc.collect()
        gc.disable()
        early, late = allocated_after(5), allocated_after(20)
        assert late - early < 1000, (early, late)  # A leak of one object a request is 4,000.
    """
    finish(start(script))
