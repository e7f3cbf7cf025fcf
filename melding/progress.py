"""One progress bar, which any step of a run can move."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_bar: ContextVar[Progress | None] = ContextVar("bar", default=None)


@contextmanager
def shown(enabled: bool) -> Iterator[None]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=Console(stderr=True),
        disable=not enabled,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        bar.add_task("Melding", total=None)
        token = _bar.set(bar)
        try:
            yield
            step("Melded")
            mover()(1.0)
        finally:
            _bar.reset(token)


def step(description: str) -> None:
    if bar := _bar.get():
        bar.update(bar.task_ids[0], description=description, total=1, completed=0)


def mover() -> Callable[[float], None]:
    """A function that sets how much of the step is done. It may be called from any thread."""
    bar = _bar.get()
    return lambda done: bar.update(bar.task_ids[0], completed=min(done, 0.9999)) if bar else None
