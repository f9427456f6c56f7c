"""Child processes of a test."""

import contextlib
import subprocess
import sys
import time

import psutil


@contextlib.contextmanager
def python_process(*arguments, **options):
    """With pipes of text. It is killed when the block ends."""
    options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | options
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def processes_of(llm):
    return [psutil.Process(rank["process"]) for rank in llm.info["ranks"]]


def assert_all_end(processes, seconds=10):
    """One that nobody reaps has ended too, once its last thread has closed its sockets."""
    deadline = time.monotonic() + seconds

    def runs(process):
        try:
            return process.is_running() and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            )
        except psutil.NoSuchProcess:
            return False

    while left := list(filter(runs, processes)):
        assert time.monotonic() < deadline, f"still there: {left}"
        time.sleep(0.02)
