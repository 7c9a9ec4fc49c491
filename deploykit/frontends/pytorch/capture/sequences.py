"""Python's functions of sequences, for those whose length is only known at run time."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture import runs
from deploykit.frontends.pytorch.capture.branches import truth
from deploykit.frontends.pytorch.capture.loops import mapped
from deploykit.frontends.pytorch.capture.recording import as_tensor, recording, refusal
from deploykit.frontends.pytorch.capture.runs import Run, as_run, has_run, length_of, spread, stacked
from deploykit.frontends.pytorch.capture.sizes import SYMBOLIC, both, either
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.symbolic import dims


def _run_of(sequence: Any) -> Run | None:
    """None for a sequence that Python can go through as usual."""
    if isinstance(sequence, Tensor | Spectrum) or has_run(sequence):
        return as_run(sequence)
    return as_run(sequence) if isinstance(sequence, range) and runs.is_long(len(sequence)) else None


def _listed(sequence: Any) -> Any:
    return spread(run) if isinstance(sequence, Tensor | Spectrum) and (run := as_run(sequence)) else sequence


def length(sequence: Any) -> Any:
    if isinstance(sequence, Tensor | Spectrum):
        recording().note_read(sequence)
        return sequence.shape[0]
    return recording().sizes.number(length_of(sequence)) if has_run(sequence) else len(sequence)


def counting(*bounds: Any) -> Any:
    numbers = [x.item() if isinstance(x, Tensor) else x for x in bounds]
    if not any(isinstance(x, SYMBOLIC) for x in numbers):
        return range(*numbers)
    sizes = recording().sizes
    start, stop, step = map(sizes.dim, [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3])
    span, stride = (start - stop, -step) if dims.high(step) < 0 else (stop - start, step)
    return spread(runs.counted(start, sizes.most(dims.ceil_div(span, stride), 0), step))


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (run := _run_of(iterable)) is None:
        return enumerate(iterable, start)
    return spread(Run(run.length, lambda index: (recording().sizes.number(index) + start, run.at(index))))


def _zip(*sequences: Any, strict: bool = False) -> Any:
    if len(sequences) == 1 and isinstance(run := sequences[0], Run):  # `zip(*pairs)`
        columns = stacked([run])
        return [spread(runs.rows(column)) for column in columns]
    if not any(map(_run_of, sequences)):
        return zip(*sequences, strict=strict)
    found = [as_run(x) or as_run(list(x)) for x in sequences]
    shortest = reduce(recording().sizes.least, [run.length for run in found if run])
    return spread(Run(shortest, lambda index: tuple(run.at(index) for run in found if run)))


def _reversed(sequence: Any) -> Any:
    if isinstance(sequence, Tensor):
        return sequence.flip(0)
    if isinstance(sequence, range):
        return sequence[::-1]
    return runs.backwards(sequence) if has_run(sequence) else reversed(sequence)


def _map(function: Callable[..., Any], *sequences: Any) -> Any:
    from deploykit.frontends.pytorch.capture.calls import callee  # which lists this function

    if not any(map(_run_of, sequences)) or not has_run(rows := _zip(*sequences)):
        return map(callee(function), *map(_listed, sequences))
    return mapped(rows[0], lambda row: callee(function)(*row))


def _reduced(sequence: Any, reduction: Callable[[Tensor], Tensor]) -> Any:
    """Of a tensor's rows, or of a list with a run in it."""
    run = as_run(sequence)
    assert run is not None
    result = reduction(sequence if isinstance(sequence, Tensor) else stacked(sequence))
    return result if isinstance(run.at(0), Tensor) else result.item()


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(iterable, Tensor) or has_run(iterable):
        total = _reduced(iterable, lambda stack: stack.sum(0))
        return total if isinstance(start, int) and start == 0 else start + total
    return sum(iterable, start)


def _extreme(builtin: Any, of_numbers: Any, of_rows: Any) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = args if len(args) > 1 else args[0]
        if not kwargs and (isinstance(items, Tensor) or has_run(items)):
            return _reduced(items, lambda stack: of_rows(stack, 0))
        items = list(items)
        if kwargs or not any(isinstance(item, (Tensor, *SYMBOLIC)) for item in items):
            return builtin(items, **kwargs)
        if any(isinstance(item, Tensor) for item in items):
            return of_rows(torch.stack(torch.broadcast_tensors(*map(as_tensor, items))), 0)
        return reduce(of_numbers, items)

    return extreme


def _quantifier(of_rows: Any, of_two: Any, empty: bool) -> Callable[[Any], Any]:
    def quantified(items: Any) -> Any:
        if isinstance(items, Tensor) or has_run(items):
            return of_rows(items if isinstance(items, Tensor) else stacked(items)).item()
        result = empty
        for item in items:
            if (result := of_two(result, truth(item))) is (not empty):
                break
        return result

    return quantified


def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    if key is None and (isinstance(items, Tensor) or has_run(items)):
        stack = items if isinstance(items, Tensor) else stacked(items)
        return list(spread(runs.rows(stack.sort(0, reverse)[0], as_numbers=not isinstance(items, Tensor))))
    return sorted(items, key=key, reverse=reverse)


def _reduce(function: Callable[[Any, Any], Any], items: Any, *initial: Any) -> Any:
    from deploykit.frontends.pytorch.capture.calls import followed

    return followed(_folded)(function, [*initial, *_listed(items)])


def _folded(function: Callable[[Any, Any], Any], items: list[Any]) -> Any:
    total = items[0]
    for item in items[1:]:
        total = function(total, item)
    return total


def _iterator(builtin: Any) -> Callable[..., Any]:
    def checked(sequence: Any, *rest: Any) -> Any:
        if has_run(sequence := _listed(sequence)):
            raise refusal("steps through a run-time length by hand. Use `for`, or an index.")
        return builtin(sequence, *rest)

    return checked


def _reverse(items: list[Any]) -> None:
    items[:] = runs.backwards(items)


def _pop(items: list[Any], index: int = -1) -> Any:
    if index not in (0, -1) or not items or not isinstance(run := items[index], Run):
        return items.pop(index)
    items[index] = run.part(Window(0, 1 + index, run.length - 1))
    return run.at(run.length - 1 if index else 0)


LIST_METHODS: dict[str, Callable[..., Any]] = {"pop": _pop, "reverse": _reverse}
SEQUENCES: dict[Any, Callable[..., Any]] = {
    all: _quantifier(torch.all, both, True),
    any: _quantifier(torch.any, either, False),
    enumerate: _enumerate,
    iter: _iterator(iter),
    len: length,
    list: lambda items=(): list(_listed(items)),
    map: _map,
    max: _extreme(max, torch.sym_max, torch.amax),
    min: _extreme(min, torch.sym_min, torch.amin),
    range: counting,
    reduce: _reduce,
    reversed: _reversed,
    sorted: _sorted,
    sum: _sum,
    tuple: lambda items=(): tuple(_listed(items)),
    zip: _zip,
}
