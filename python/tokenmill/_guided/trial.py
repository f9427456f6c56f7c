"""Compiles a long grammar in a process of its own first.

llguidance follows references by recursion and cannot be interrupted, so a chain of some thousand
rules would overflow the stack of the whole process, and some patterns would take minutes.
"""

import marshal
import resource
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tokenmill._guided import library

SECONDS = 5  # of processor time
_MEMORY = 2**30
_STACK = 2**20  # Less than any thread that will use the grammar has.
_REFUSED = 3
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as trial; trial._main()"


def check(source: str, tokens: Sequence[bytes], end_tokens: Sequence[int]) -> None:
    # Only these tokens decide whether a grammar compiles, and they are quick to index.
    few = [token if len(token) == 1 or token[:1] == library.SPECIAL else b"" for token in tokens]
    ended = subprocess.run(
        [sys.executable, "-c", _PROGRAM, *sys.path],
        input=marshal.dumps((source, few, list(end_tokens), SECONDS)),
        capture_output=True,
        start_new_session=True,  # Ctrl-C is for the parent.
    )
    if ended.returncode < 0:
        raise ValueError(
            "the grammar or schema is too complex: it nests too deeply, or takes more than "
            f"{SECONDS} s or {_MEMORY >> 30} GiB to compile"
        )
    if ended.returncode == _REFUSED:
        raise ValueError(ended.stdout.decode())
    if ended.returncode:
        raise RuntimeError(f"a grammar could not be tried: {ended.stderr.decode(errors='replace')}")


def _main() -> None:
    source, tokens, end_tokens, seconds = marshal.load(sys.stdin.buffer)
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds, resource.RLIMIT_DATA: _MEMORY}
    for kind, most in limits.items():
        if (allowed := resource.getrlimit(kind)[1]) == resource.RLIM_INFINITY or allowed > most:
            resource.setrlimit(kind, (most, most))
    vocabulary = library.new_vocabulary(tokens, end_tokens)
    threading.stack_size(_STACK)
    try:
        ThreadPoolExecutor(1).submit(library.new_grammar, vocabulary, source).result()
    except ValueError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(_REFUSED)
