"""A `queue.Queue` as the deque that it holds. A model has one thread, so a call that would wait fails."""

import queue
from collections.abc import Callable
from functools import partial
from typing import Any

from deploykit.frontends.pytorch.capture.rewriting.following import always_followed
from deploykit.frontends.pytorch.capture.tracing.recording import refusal


@always_followed
def _is_full(own: Any) -> Any:
    return 0 < own.maxsize <= len(own.queue)


@always_followed
def _put(own: Any, item: Any, block: bool = True, timeout: Any = None) -> None:
    if own.full():
        raise queue.Full
    own.queue.append(item)


@always_followed
def _get(own: Any, block: bool = True, timeout: Any = None) -> Any:
    if own.empty():
        raise queue.Empty
    return own.queue.popleft()


@always_followed
def _size(own: Any) -> Any:
    return len(own.queue)


def _in_order(method: Callable[..., Any], own: Any, *args: Any, **kwargs: Any) -> Any:
    if type(own) is not queue.Queue:
        raise refusal(f"uses a {type(own).__name__}. Keep its items in a deque or a list.")
    return method(own, *args, **kwargs)


_METHODS: dict[str, Callable[..., Any]] = {
    "empty": lambda own: _size(own) == 0,
    "full": _is_full,
    "qsize": _size,
    "task_done": lambda own: None,
    **dict.fromkeys(["get", "get_nowait"], _get),
    **dict.fromkeys(["put", "put_nowait"], _put),
}
FUNCTIONS = {getattr(queue.Queue, name): partial(_in_order, method) for name, method in _METHODS.items()}
