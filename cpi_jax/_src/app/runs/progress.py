"""Progress on standard error: a bar in a terminal or a notebook, and now and then a line of log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

RUN = "{:.2e} of {:.0e} steps, updates: {}"
LOG_SECONDS = 30


def watching(given: Callable[..., None] | None) -> Any:
    """A context that gives `solve` its `progress`. By default that writes nothing to a log."""
    return progress_bar(RUN, logged=False) if given is None else contextlib.nullcontext(given)


@contextlib.contextmanager
def progress_bar(template: str, *, logged: bool = True) -> Iterator[Callable[..., None]]:
    """A function of (done, total, …), which fill `template`."""
    if "ipykernel" in sys.modules:
        yield _in_notebook(template)
    elif not sys.stderr.isatty():
        yield _log(template) if logged else lambda *values: None
    else:
        from rich import console, progress

        columns = "{task.description}", progress.BarColumn(), progress.TimeElapsedColumn()
        terminal = console.Console(stderr=True)
        with progress.Progress(
            *columns, console=terminal, transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task("Compiling", total=None)
            yield lambda done, total, *more: bar.update(
                task, completed=done, total=total, description=template.format(done, total, *more)
            )


def _in_notebook(template: str) -> Callable[..., None]:
    """Rich's bar would need ipywidgets there."""
    from IPython.display import display

    handle = display({"text/plain": "Compiling"}, raw=True, display_id=True)

    def update(done: int, total: int, *more: Any) -> None:
        text = template.format(done, total, *more)
        html = f'<progress value="{done}" max="{total}"></progress> {text}'
        if handle is not None:
            handle.update({"text/plain": text, "text/html": html}, raw=True)

    return update


def _log(template: str) -> Callable[..., None]:
    due = time.monotonic() + LOG_SECONDS

    def update(*values: Any) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + LOG_SECONDS
            print(template.format(*values), file=sys.stderr, flush=True)

    return update
