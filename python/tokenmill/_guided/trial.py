"""Translates and compiles each new grammar in another process first.

llguidance cannot be interrupted, recurses along references, and aborts when memory runs out. The
length of a grammar says nothing about which will happen.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from tokenmill import _core
from tokenmill._guided import library

SECONDS = 5  # of processor time
_MEMORY = 128 * 2**20  # beyond what the process has before its first grammar
_STACK = 2**20  # Less than any thread that will use the grammar has.
_AT_ONCE = 8
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as trial; trial._main()"
_TOO_COMPLEX = (
    "the grammar or schema is too complex: it nests too deeply, or takes more than "
    f"{SECONDS} s or {_MEMORY >> 20} MiB to compile"
)


class Trials:
    """Any thread may use it. One process stays for the next grammar, since starting takes long."""

    def __init__(self, tokens: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        # Only these tokens decide whether a grammar compiles, and they are quick to index.
        few = [one if len(one) == 1 or one[:1] == library.SPECIAL else b"" for one in tokens]
        self._vocabulary = (few, list(end_tokens))
        self._turns = threading.Semaphore(_AT_ONCE)
        self._lock = threading.Lock()
        self._idle: _Process | None = None
        self._closed = False

    def run(self, source: str) -> tuple[str, list[_core.Place]]:
        """What `translate` gives, if that compiles. Otherwise it raises ValueError."""
        with self._turns:
            with self._lock:
                process, self._idle = self._idle, None
            if process and not process.is_running:
                process.end()
                process = None
            try:
                if process is None:
                    process = _Process()
                    if process.ask(self._vocabulary) is None:
                        raise RuntimeError("the process that tries grammars did not start")
                answer = process.ask(source)
                with self._lock:
                    if answer is not None and self._idle is None and not self._closed:
                        process, self._idle = None, process
            finally:
                if process:
                    process.end()
        if not isinstance(answer, tuple):
            raise ValueError(answer or _TOO_COMPLEX)
        return answer

    def close(self) -> None:
        with self._lock:
            process, self._idle, self._closed = self._idle, None, True
        if process:
            process.end()


class _Process:
    def __init__(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent.
        )

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    def ask(self, question: Any) -> Any:
        """None if it has died."""
        assert self._child.stdin
        assert self._child.stdout
        try:
            _send(self._child.stdin, question)
            return marshal.load(self._child.stdout)
        except (BrokenPipeError, EOFError):
            return None

    def end(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:
            self._child.kill()


def _send(pipe: IO[bytes], value: Any) -> None:
    marshal.dump(value, pipe)
    pipe.flush()


def _main() -> None:
    threading.stack_size(_STACK)
    ThreadPoolExecutor(1).submit(_serve).result()


def _serve() -> None:
    """Until the parent's end of the pipe closes."""
    from tokenmill._guided.translation import translate

    with sys.stdin.buffer as questions, sys.stdout.buffer as answers:
        tokens, end_tokens = marshal.load(questions)
        vocabulary = library.new_vocabulary(tokens, end_tokens)
        special = {
            text[1:].decode(errors="replace"): token
            for token, text in enumerate(tokens)
            if text[:1] == library.SPECIAL and text[1:]
        }
        _limit_process()
        _send(answers, True)
        while True:
            source = marshal.load(questions)
            signal.setitimer(signal.ITIMER_PROF, SECONDS)  # Its signal ends the process.
            try:
                translated, places = translate(source, special)
                library.new_grammar(vocabulary, translated)
                _send(answers, (translated, places))
            except ValueError as error:
                _send(answers, str(error))


def _limit_process() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # From here on, dying is an answer.
    status = Path("/proc/self/status").read_text()
    used = 1024 * int(status.partition("VmData:")[2].split()[0])
    for kind, most in {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: used + _MEMORY}.items():
        if (allowed := resource.getrlimit(kind)[1]) == resource.RLIM_INFINITY or allowed > most:
            resource.setrlimit(kind, (most, most))
