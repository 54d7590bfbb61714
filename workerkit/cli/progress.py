"""A progress bar on standard error, for work that turns out to take a while."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_QUIET_TIME = 0.3
_LOG_INTERVAL = 10.0


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, words)`. Without a terminal, the words are printed now and then."""
    terminal = sys.stderr.isatty()
    due = time.monotonic() + (_QUIET_TIME if terminal else _LOG_INTERVAL)
    show: Callable[[int, str], None] | None = None

    def update(done: int, words: str) -> None:
        nonlocal due, show
        if time.monotonic() < due:
            return
        if terminal:
            show = show or stack.enter_context(_bar(total))
            show(done, words)
        else:
            due = time.monotonic() + _LOG_INTERVAL
            print(words, file=sys.stderr)

    with ExitStack() as stack:
        yield update


@contextmanager
def _bar(total: int | None) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, words: bar.update(task, completed=done, description=words)
