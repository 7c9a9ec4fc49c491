"""PyTorch's own control flow, written as the plain Python that the capture follows."""

from collections.abc import Callable
from typing import Any

import torch

from deploykit.frontends.pytorch.capture.rewriting.following import always_followed


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried: Any, others: Any = ()) -> Any:
    while cond_fn(*carried, *others):
        carried = tuple(body_fn(*carried, *others))
    return carried


def _scan(combine_fn: Callable[..., Any], init: Any, xs: Any, others: Any = ()) -> Any:
    """As a program holds it: flat lists, along the first axis."""
    carried, steps = list(init), []
    for t in range(len(xs[0])):
        results = list(combine_fn(*carried, *[x[t] for x in xs], *others))
        carried = results[: len(init)]
        steps.append(tuple(results[len(init) :]))
    return [*carried, *[torch.stack(column) for column in zip(*steps, strict=True)]]


def _in_grad_mode(enabled: bool, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


HIGHER_ORDER = {
    "cond": always_followed(_cond),
    "scan": always_followed(_scan),
    "while_loop": always_followed(_while_loop),
    "wrap_with_set_grad_enabled": always_followed(_in_grad_mode),
}
