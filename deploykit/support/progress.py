"""Progress of long work. It is silent unless the command line installs a display."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

T = TypeVar("T")
# Shows one task, given its description and number of steps, and provides the function that marks a step as done.
Display = Callable[[str, int | None], AbstractContextManager[Callable[[], None]]]

_displays: list[Display] = [lambda description, total: nullcontext(lambda: None)]


@contextmanager
def shown_on(display: Display) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.pop()


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, counting each one as a step."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with _displays[-1](description, total) as advance:
        for item in items:
            yield item
            advance()


def working(description: str) -> AbstractContextManager[object]:
    """Show work that has no steps to count, as in `with working("Linking"):`."""
    return _displays[-1](description, None)
