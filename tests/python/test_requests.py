"""Each accepted request ends exactly once, and no request hurts another."""

import asyncio
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import open_tiny
from tiny import VOCAB, Gate, exactly, prompt_of, say
from tokenmill import SamplingParams
from tokenmill.errors import EngineStoppedError, QueueFullError
from tokenmill.llmapi import RequestError

LONG = 2000


def scripted(first, count=8):
    """A prompt, settings and the tokens that they must give."""
    tokens = list(range(first + 1, first + 1 + count))
    return [first], exactly(count, logits_processor=say([first], tokens)), tokens


def test_a_future_times_out_and_goes_on(llm):
    with Gate() as gate:
        future = llm.generate_async([7], exactly(4, logits_processor=gate))
        with pytest.raises(TimeoutError):
            future.result(timeout=0.01)
        assert (future.finished, future.outputs[0].token_ids) == (False, [])
    assert future.result() is future
    assert (future.finished, future.error, future.aborted()) == (True, None, False)
    assert (future.outputs[0].length, future.outputs[0].finish_reason) == (4, "length")
    assert future.avg_decoded_tokens_per_iter == 1


def test_a_stream_shows_one_step_at_a_time_however_late_it_is_read(llm):
    prompt, params, tokens = scripted(10)
    stream = llm.generate_async(prompt, params, streaming=True)
    llm.generate(prompt, exactly(2 * len(tokens)))  # It ends after the stream has.
    assert not stream.finished
    seen = [(news.outputs[0].token_ids_diff, news.finished) for news in stream]
    assert seen == [([token], token == tokens[-1]) for token in tokens]
    assert list(stream) == []


def test_result_finishes_a_stream_that_was_partly_read_and_it_loses_nothing(llm):
    prompt, params, tokens = scripted(10)
    stream = llm.generate_async(prompt, params, streaming=True)
    next(stream)
    output = stream.result().outputs[0]
    assert (output.token_ids, output.token_ids_diff) == (tokens, tokens[1:])
    assert [news.outputs[0].token_ids_diff for news in stream] == [tokens[1:]]


def test_a_request_that_does_not_stream_yields_once(cpu_llm):
    future = cpu_llm.generate_async([7], exactly(5, stop="never"))
    assert [news.outputs[0].length for news in future] == [5]


def test_threads_and_event_loops_share_one_llm(llm):
    async def read(first):
        prompt, params, tokens = scripted(first)
        stream = llm.generate_async(prompt, params, streaming=True)
        assert [one async for news in stream for one in news.outputs[0].token_ids_diff] == tokens
        assert (await llm.generate_async(prompt, params)).outputs[0].token_ids == tokens

    async def read_many(first):
        await asyncio.gather(*(read(first + offset) for offset in range(8)))

    def work(first):
        asyncio.run(read_many(first))
        prompt, params, tokens = scripted(first)
        assert llm.generate(prompt, params).outputs[0].token_ids == tokens

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(10, 70, 10)))


def test_abort_ends_a_running_request_and_a_waiting_one(make_llm, device):
    llm = make_llm(device, max_batch_size=1)
    with Gate(free=2) as gate:
        running = llm.generate_async([7], exactly(LONG, logits_processor=gate), streaming=True)
        waiting = llm.generate_async([8], exactly(LONG))
        gate.reached.wait()
        waiting.abort()
        running.abort()
    assert 2 <= running.result().outputs[0].length < 10
    assert waiting.result().outputs[0].length == 0
    for request in (running, waiting):
        assert (request.outputs[0].finish_reason, request.aborted()) == ("cancelled", True)
        request.abort()
    assert llm.generate([7], exactly(3)).outputs[0].length == 3


def test_cancelling_a_task_aborts_its_request(llm):
    async def main():
        with Gate() as gate:
            request = llm.generate_async([7], exactly(LONG, logits_processor=gate))
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(request.aresult(), 0.01)
        return await request

    assert asyncio.run(main()).outputs[0].finish_reason == "cancelled"


def test_higher_priorities_start_first(make_llm, cpu_llm):
    llm = make_llm(max_batch_size=1, scheduler_config={"waiting_queue_policy": "priority"})
    order = []
    params = exactly(1, logits_processor=lambda _, logits, ids, *rest: order.append(ids[0][0]))
    llm.generate([[10], [11], [12], [13]], params, priority=[0.1, 0.9, 0.5, 0.9])
    assert order == [11, 13, 12, 10]
    with pytest.raises(ValueError, match="priority"):
        cpu_llm.generate_async([7], priority=0.9)
    with pytest.raises(ValueError, match="priority must be a number from 0 to 1"):
        llm.generate_async([7], priority=2)


def test_a_full_queue_refuses_early(make_llm):
    llm = make_llm(scheduler_config={"max_queued_requests": 2})
    with pytest.raises(QueueFullError, match="max_queued_requests"):
        llm.generate([[7]] * 3)
    assert len(llm.generate([[7]] * 2, exactly(1))) == 2


def test_bad_requests_and_failing_processors_leave_a_stream_unharmed(llm):
    def fail(req_id, logits, token_ids, *rest):
        if len(token_ids[0]) == 3:
            raise KeyError("third")

    prompt, params, tokens = scripted(10, count=40)
    stream = llm.generate_async(prompt, params, streaming=True)
    failing = llm.generate_async([7], exactly(9, logits_processor=fail), streaming=True)
    for token in (-1, VOCAB):
        with pytest.raises(ValueError, match=str(token)):
            llm.generate([token])
        with pytest.raises(ValueError, match=str(token)):
            llm.generate([7], SamplingParams(bad_token_ids=[token]))
    with pytest.raises(RequestError, match="KeyError: 'third'") as raised:
        list(failing)
    assert isinstance(raised.value.__cause__, KeyError)
    assert (failing.finished, failing.outputs[0].length) == (True, 2)
    assert "third" in failing.error
    with pytest.raises(RequestError, match=r"^prompt 1: .*third"):
        llm.generate([[7], [7]], [exactly(2), exactly(9, logits_processor=fail)])
    assert stream.result().outputs[0].token_ids == tokens


@pytest.mark.parametrize(
    "action",
    [
        lambda llm: llm.shutdown(),
        lambda llm: llm.generate([7]),
        lambda llm: llm.generate_async([7]).result(),
    ],
)
def test_a_processor_that_would_wait_for_itself_fails_instead(cpu_llm, action):
    with pytest.raises(RequestError, match="a logits processor cannot"):
        cpu_llm.generate([7], exactly(1, logits_processor=lambda *_: action(cpu_llm)))


def test_shutdown_cancels_open_requests_and_keeps_results(make_llm, device):
    with make_llm(device, max_batch_size=1) as llm:
        done = llm.generate("red", exactly(3))
        waiting = [llm.generate_async([7], exactly(LONG)) for _ in range(20)]
    assert waiting[-1].result().outputs[0].finish_reason == "cancelled"
    assert all(request.finished for request in waiting)
    assert done.outputs[0].length == 3
    with pytest.raises(EngineStoppedError, match="shut down"):
        llm.generate([7])
    llm.shutdown()


def test_dropping_an_llm_stops_it_once_its_requests_have_ended(tiny_folder):
    before = set(threading.enumerate())
    gc.disable()
    try:
        llm = open_tiny(tiny_folder, "cpu")
        threads = set(threading.enumerate()) - before
        alive = weakref.ref(llm)
        with Gate() as gate:
            request = llm.generate_async("red", exactly(5, logits_processor=gate))
            del llm
        assert request.result().outputs[0].length == 5
        for thread in threads:
            thread.join()
        assert threads
        assert alive() is None
    finally:
        gc.enable()


def test_an_llm_that_fails_after_loading_stops_though_its_traceback_is_kept(tiny_folder):
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match="needs a tokenizer") as kept:
        open_tiny(tiny_folder, "cpu", skip_tokenizer_init=True, guided_decoding_backend="xgrammar")
    assert "tokenmill-responses" not in {one.name for one in set(threading.enumerate()) - before}
    del kept


def test_perf_metrics_are_in_order(llm, make_llm):
    prompt = prompt_of(40)
    assert llm.generate(prompt, exactly(3)).outputs[0].request_perf_metrics is None
    [output] = llm.generate(prompt, exactly(3, return_perf_metrics=True)).outputs
    metrics = output.request_perf_metrics
    times, cache = metrics.timing_metrics, metrics.kv_cache_metrics
    assert times.arrival_time <= times.first_scheduled_time <= times.first_token_time
    assert times.first_token_time <= times.last_token_time
    assert cache.num_reused_blocks + cache.num_missed_blocks == 3
    assert cache.num_reused_blocks >= 2
    assert make_llm(return_perf_metrics=True).generate([7]).outputs[0].request_perf_metrics


def test_a_finished_request_can_be_pickled(cpu_llm):
    with Gate() as gate:
        request = cpu_llm.generate_async("red", exactly(3, logprobs=1, logits_processor=gate))
        with pytest.raises(TypeError, match="still running"):
            pickle.dumps(request)
    copy = pickle.loads(pickle.dumps(request.result()))
    assert (repr(copy.result()), list(copy)) == (repr(request), [copy])


def test_steps_on_the_cpu_are_short_unless_prompts_must_be_whole(make_llm):
    assert make_llm(max_num_tokens=None).info["max_num_tokens"] == 512
    whole = make_llm(max_num_tokens=None, enable_chunked_prefill=False)
    assert whole.info["max_num_tokens"] == 8192
