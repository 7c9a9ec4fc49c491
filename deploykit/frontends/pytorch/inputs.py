"""Work out a method's inputs from the recipe and an example."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from deploykit.errors import DeploykitError
from deploykit.frontends.interface import check_names
from deploykit.frontends.probes import CannotRun, Prober
from deploykit.frontends.pytorch.binding import flattened, owner
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.source import read_example
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, Tensor

TIME = "T"
_TENSORS = (torch.Tensor, np.ndarray)


def example_of(recipe: Recipe, signature: inspect.Signature, live: Any) -> tuple[Arrays, dict[str, Any]]:
    """The example's inputs, and the arguments that are constants."""
    check_names("[fix]", recipe.fix, signature.parameters, "parameter")
    fixed = {name: _constant(value, signature.parameters[name], recipe) for name, value in recipe.fix.items()}
    if live is None:
        required = [name for name, p in signature.parameters.items() if p.default is p.empty]
        arrays = read_example(recipe, list(recipe.shape) or required or list(signature.parameters)[:1])
        # A sample may hold labels too. Its other arrays are inputs only if a parameter is still in need of them.
        wanted = set(required) - {owner(name, signature) for name in [*arrays, *recipe.shape]} - fixed.keys()
        loose = bool(wanted) and all(owner(name, signature) for name in recipe.shape)
        named = {*recipe.shape, *recipe.state, *recipe.dtype}
        arrays = {name: x for name, x in arrays.items() if loose or name in named or owner(name, signature)}
    else:
        arrays, plain = _live_example(live, recipe, signature)
        fixed = plain | fixed
    return {name: array for name, array in arrays.items() if name not in fixed}, fixed


def described(name: str, recipe: Recipe, example: Arrays) -> Tensor:
    array = example.get(name)
    if array is None and name not in recipe.shape:
        raise DeploykitError(f"nothing gives the shape of {name!r}. State it in [shape].")
    if array is None:
        return Tensor(name, recipe.dtype.get(name, "float32"), tuple(recipe.shape[name]))
    shape = recipe.shape.get(name, list(array.shape))
    if len(shape) != array.ndim:
        raise DeploykitError(f"[shape] {name} is {shape}, but the example's is {list(array.shape)}. Make them agree.")
    return Tensor(
        name, recipe.dtype.get(name, "float32" if array.dtype.kind == "f" else array.dtype.name), tuple(shape)
    )


def with_time_axis(call: Call, prober: Prober) -> Prober:
    """With no [shape] to go by: the time axis is the one whose size decides how many steps the model takes."""
    steps: list[int] = []

    def count(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        x = arguments[0] if arguments and isinstance(module, nn.RNNBase) else None
        if isinstance(x, PackedSequence):
            steps.append(len(x.batch_sizes))
        else:
            steps.append(1 if x is None else x.shape[module.batch_first and x.ndim == 3])

    def run(feeds: Arrays) -> Arrays:
        steps.clear()
        return prober.run(feeds)

    with ExitStack() as hooks:
        for module in call.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(count))
        for inputs, size in _candidates(list(prober.inputs)):
            candidate, counts = replace(prober, inputs=inputs, run=run), set()
            with suppress(CannotRun):
                for length in (size, 2 * size, 4 * size + 8):
                    candidate.at({TIME: length})
                    counts.add(sum(steps))
            if len(counts) > 1:
                return replace(prober, inputs=inputs)
    return prober


def _candidates(inputs: list[Tensor]) -> Iterator[tuple[list[Tensor], int]]:
    """Each axis as time: together with an axis of the same size in every other input, and then alone."""

    def named(tensor: Tensor, axis: int) -> Tensor:
        return replace(tensor, shape=(*tensor.shape[:axis], TIME, *tensor.shape[axis + 1 :]))

    for tensor in inputs:
        for axis, size in sorted(enumerate(map(int, tensor.shape)), key=lambda item: -item[1]):
            alone = [named(x, axis) if x is tensor else x for x in inputs]
            shares = [TIME not in x.shape and size in x.shape and len(x.shape) > 1 for x in alone]
            if any(shares):
                yield [named(x, x.shape.index(size)) if it else x for x, it in zip(alone, shares, strict=True)], size
            yield alone, size


def _constant(value: Any, parameter: inspect.Parameter, recipe: Recipe) -> Any:
    """A [fix] value reaches the method as it is written, unless the method or [dtype] asks for a tensor."""
    if parameter.name in recipe.dtype:
        return torch.as_tensor(value, dtype=getattr(torch, recipe.dtype[parameter.name]))
    return torch.as_tensor(value) if parameter.annotation is torch.Tensor else value


def _live_example(example: Any, recipe: Recipe, signature: inspect.Signature) -> tuple[Arrays, dict[str, Any]]:
    """A tensor, a tuple of the method's arguments, or a dict of them."""
    if not isinstance(example, Mapping):
        try:
            example = signature.bind(*(example if isinstance(example, tuple | list) else [example])).arguments
        except TypeError as cause:
            raise DeploykitError(f"the example does not fit {signature}: {cause}.") from cause
    if any(flattened(dict(example), PackedSequence)):
        raise DeploykitError("an input is a PackedSequence. Take a padded batch and its lengths, and pack them inside.")
    tensors = dict(flattened(dict(example), _TENSORS))
    # The recipe may have names of its own for the tensors of a tuple.
    own = [name for name in dict.fromkeys([*recipe.shape, *recipe.state]) if not owner(name, signature)]
    nested = [name for name in tensors if name not in example]
    renamed = dict(zip(nested, own, strict=True)) if len(nested) == len(own) else {}
    arrays = {renamed.get(name, name): _array(tensor) for name, tensor in tensors.items()}
    return arrays, {name: value for name, value in example.items() if not any(flattened(value, _TENSORS))}


def _array(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()
