"""A progress bar on standard error, when that is a terminal or a notebook."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(label: str, total: int, *, show: bool = True) -> Iterator[Callable[[], None]]:
    """Gives a function that counts one more."""
    if not (show and sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield lambda: None
        return
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
        transient=True,
    )
    with bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
