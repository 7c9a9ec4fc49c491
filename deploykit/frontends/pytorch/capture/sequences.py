"""Python's functions of sequences, for those whose length is only known at run time."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture import runs
from deploykit.frontends.pytorch.capture.branches import choose, raise_unless
from deploykit.frontends.pytorch.capture.conditions import require, truth
from deploykit.frontends.pytorch.capture.following import followed
from deploykit.frontends.pytorch.capture.lifting import as_one_tensor
from deploykit.frontends.pytorch.capture.lists import as_run, held
from deploykit.frontends.pytorch.capture.loops import mapped
from deploykit.frontends.pytorch.capture.numbers import simplified
from deploykit.frontends.pytorch.capture.recording import as_tensor, recording, refusal
from deploykit.frontends.pytorch.capture.runs import Run, has_run, length_of, spread, stacked
from deploykit.frontends.pytorch.capture.sizes import both, either
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.variables import SYMBOLIC
from deploykit.symbolic import dims


def _run_of(sequence: Any) -> Run | None:
    """None for a sequence that Python can go through as usual."""
    if isinstance(sequence, Tensor | Spectrum) or has_run(sequence):
        return as_run(sequence)
    return as_run(sequence) if isinstance(sequence, range) and runs.is_long(len(sequence)) else None


def _is_run_time(sequence: Any) -> bool:
    return _run_of(sequence) is not None


def listed(sequence: Any) -> Any:
    return (
        spread(run) if isinstance(sequence, Tensor | Spectrum) and (run := as_run(sequence)) is not None else sequence
    )


def length(sequence: Any) -> Any:
    if isinstance(sequence, Tensor | Spectrum):
        recording().note_read(sequence)
        return sequence.shape[0]
    sizes = recording().sizes
    return sizes.number(sizes.pinned(length_of(sequence))) if has_run(sequence) else len(sequence)


def counting(*bounds: Any) -> Any:
    numbers = [x.item() if isinstance(x, Tensor) else x for x in bounds]
    if not any(isinstance(x, SYMBOLIC) for x in numbers):
        return range(*numbers)
    sizes = recording().sizes
    start, stop, step = map(sizes.dim, [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3])
    if dims.low(step) < 0 <= dims.high(step):
        require(sizes.number(step) > 0)
    span, stride = (start - stop, -step) if dims.high(step) < 0 else (stop - start, step)
    return spread(runs.counted(start, sizes.most(dims.ceil_div(span, stride), 0), step))


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (run := _run_of(iterable)) is None:
        return enumerate(iterable, start)
    return spread(Run(run.length, lambda index: (recording().sizes.number(index) + start, run.at(index))))


def _zip(*sequences: Any, strict: bool = False) -> Any:
    if has_run(sequences):  # `zip(*pairs)`
        columns, sample = held(sequences), _sample(sequences[0])
        return [spread(runs.rows(x, not isinstance(like, Tensor))) for x, like in zip(columns, sample, strict=True)]
    if not any(map(_is_run_time, sequences)):
        return zip(*sequences, strict=strict)
    found = [as_run(x if isinstance(x, Tensor | Spectrum | range) else list(x)) for x in sequences]
    sizes, lengths = recording().sizes, [run.length for run in found if run is not None]
    for other in lengths[1:] if strict else ():
        raise_unless(sizes.number(other - lengths[0]) == 0, ValueError("zip() of different lengths"))
    shortest = reduce(sizes.least, lengths)
    return spread(Run(shortest, lambda index: tuple(run.at(index) for run in found if run is not None)))


def _reversed(sequence: Any) -> Any:
    if isinstance(sequence, Tensor):
        return sequence.flip(0)
    if isinstance(sequence, range):
        return sequence[::-1]
    return runs.backwards(sequence) if has_run(sequence) else reversed(sequence)


def _map(function: Callable[..., Any], *sequences: Any) -> Any:
    from deploykit.frontends.pytorch.capture.calls import callee  # which lists this function

    if not any(map(_is_run_time, sequences)) or not has_run(rows := _zip(*sequences)):
        return map(callee(function), *map(listed, sequences))
    return mapped(rows[0], lambda row: callee(function)(*row))


def _reduced(sequence: Any, reduction: Callable[[Tensor], Tensor]) -> Any:
    """Of a tensor's rows, or of a list with a run in it."""
    if isinstance(sequence, Tensor):
        return reduction(sequence)
    result = reduction(held(sequence))
    return result if any(isinstance(_sample(item), Tensor | Spectrum) for item in sequence) else result.item()


def _sample(item: Any) -> Any:
    return item.at(0) if isinstance(item, Run) else item


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(iterable, Tensor) or has_run(iterable):
        total = _reduced(iterable, lambda stack: stack.sum(0))
        return total if isinstance(start, int) and start == 0 else start + total
    return sum(iterable, start)


def _extreme(builtin: Any, of_numbers: Any, of_rows: Any) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = args if len(args) > 1 else args[0]
        if not kwargs and (isinstance(items, Tensor) or has_run(items)):
            raise_unless(length(items) > 0, ValueError("the sequence is empty"))
            return _reduced(items, lambda stack: of_rows(stack, 0))
        if has_run(items):
            if kwargs.keys() != {"default"}:
                raise refusal("takes an extreme by a key, of a list of run-time length. Use torch.stack and argmax.")
            return choose(items, lambda: extreme(items), lambda: kwargs["default"])
        items = [as_one_tensor(item) for item in items]
        if kwargs or not any(isinstance(item, (Tensor, *SYMBOLIC)) for item in items):
            return builtin(items, **kwargs)
        if any(isinstance(item, Tensor) for item in items):
            return of_rows(torch.stack(torch.broadcast_tensors(*map(as_tensor, items))), 0)
        result = reduce(of_numbers, items)
        return simplified(result) if isinstance(result, torch.SymInt) else result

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
        as_numbers = not isinstance(items, Tensor) and not isinstance(_sample(next(iter(items))), Tensor)
        return list(spread(runs.rows(stack.sort(0, reverse)[0], as_numbers)))
    if has_run(items):
        raise refusal("sorts a list of run-time length by a key. Use torch.stack and argsort.")
    items = list(items)
    if key is None and any(isinstance(item, SYMBOLIC) for item in items):
        return stacked(items).sort(0, reverse)[0].tolist()
    return sorted(items, key=key, reverse=reverse)


def _reduce(function: Callable[[Any, Any], Any], items: Any, *initial: Any) -> Any:
    return followed(_folded)(function, [*initial, *listed(items)])


def _folded(function: Callable[[Any, Any], Any], items: list[Any]) -> Any:
    total = items[0]
    for item in items[1:]:
        total = function(total, item)
    return total


def _iterator(builtin: Any) -> Callable[..., Any]:
    def checked(sequence: Any, *rest: Any) -> Any:
        if has_run(sequence := listed(sequence)):
            raise refusal("steps through a run-time length by hand. Use `for`, or an index.")
        return builtin(sequence, *rest)

    return checked


SEQUENCES: dict[Any, Callable[..., Any]] = {
    all: _quantifier(torch.all, both, True),
    any: _quantifier(torch.any, either, False),
    enumerate: _enumerate,
    iter: _iterator(iter),
    len: length,
    list: lambda items=(): list(listed(items)),
    map: _map,
    max: _extreme(max, torch.sym_max, torch.amax),
    min: _extreme(min, torch.sym_min, torch.amin),
    range: counting,
    reduce: _reduce,
    reversed: _reversed,
    sorted: _sorted,
    sum: _sum,
    tuple: lambda items=(): tuple(listed(items)),
    zip: _zip,
}
