"""Work out a method's inputs from the recipe and an example."""

import inspect
import operator
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product, takewhile
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from deploykit.errors import DeploykitError
from deploykit.frontends.interface import check_names
from deploykit.frontends.probes import CannotRun, Prober
from deploykit.frontends.pytorch.binding import owner, signature_of
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.checkpoints.untrained import attributes_reached
from deploykit.frontends.pytorch.loading import Network
from deploykit.frontends.pytorch.recordings.arguments import PACKED, refusal, remade
from deploykit.frontends.pytorch.recordings.listening import batches_seen
from deploykit.frontends.pytorch.structures import Featureless, Slot, flattened, mapped
from deploykit.frontends.pytorch.unknown import UnknownValue
from deploykit.frontends.source import read_examples, recorded_arguments
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, Tensor
from deploykit.samples.arguments import Argument

TIME = "T"
_LONGEST_TUPLE = 8
_SOMETIMES = "is None in some recorded calls, and a library's inputs are always there"
_TENSORS = (torch.Tensor, np.ndarray)


def examples_of(recipe: Recipe, network: Network, live: Any) -> tuple[list[Arrays], dict[str, Any]]:
    """The example's inputs, for each axis that may be its batch; and what is known of the arguments, for `Binding`."""
    signature = signature_of(network)
    check_names("[fix]", [name for name in recipe.fix if not owner(name, signature)], signature.parameters, "parameter")
    fixed = {name: _constant(name, signature, recipe) for name in recipe.fix}
    recorded = [each for each in recorded_arguments(recipe, network.name) if each.name in signature.parameters]
    if live is None:
        examples, given = _saved_examples(recipe, signature, fixed), dict[str, Any]()
    else:
        arrays, given = _live_example(live, recipe, signature, fixed)
        examples, recorded = [arrays], [each for each in recorded if each.name not in _as_keywords(live, signature)]
    fixed = _unread(recorded, network) | fixed
    examples = [{name: x for name, x in arrays.items() if not _lies_in(name, fixed)} for arrays in examples]
    names = {*recipe.shape, *recipe.state, *examples[0]}
    for argument in recorded:
        if argument.name not in fixed and _applies(argument, names, fixed, recipe):
            given[argument.name] = remade(argument, fixed, type(network.module))
    empty = _featureless(examples[0], {*recipe.shape, *recipe.state})
    given = mapped(given, Slot, lambda _, slot: empty.get(slot.name, slot))
    return [{name: x for name, x in each.items() if name not in empty} for each in examples], empty | given | fixed


def absent_states(recipe: Recipe, network: Network) -> dict[str, Any]:
    """What a recorded stream's first call had in the place of each state, such as None, unless [initial] says."""
    states = recipe.state.keys() - recipe.initial.keys()
    parts = [part for argument in recorded_arguments(recipe, network.name) for part in argument.walk()]
    absent = {part.name: part.instead for part in parts if part.instead and states.issuperset(part.inputs())}
    return {name: remade(instead, {}, type(network.module)) for name, instead in absent.items()}


def _featureless(example: Arrays, stated: Container[str]) -> dict[str, Featureless]:
    """Forecasting libraries pass `[batch, time, 0]` where a model has no features of some kind."""
    found, others = {}, [name for name, x in example.items() if x.size]
    for name, x in example.items():
        if x.shape[-1:] == (0,) and others and name not in stated:
            axes = {other: _in_common(x.shape, example[other].shape) for other in others}
            like = max(others, key=lambda other: (axes[other], _in_common(name, other)))
            found[name] = Featureless(like, shape=(None,) * axes[like] + x.shape[axes[like] :], dtype=x.dtype.name)
    return found


def _in_common(a: Iterable[Any], b: Iterable[Any]) -> int:
    return sum(takewhile(bool, map(operator.eq, a, b)))


def _saved_examples(recipe: Recipe, signature: inspect.Signature, fixed: Container[str]) -> list[Arrays]:
    required = [name for name, p in signature.parameters.items() if p.default is p.empty]
    examples = read_examples(recipe, list(recipe.shape) or required or list(signature.parameters)[:1])
    # A sample may hold labels too. Its other arrays are inputs only if a parameter is still in need of them.
    served = {owner(name, signature) for name in [*examples[0], *recipe.shape]}
    wanted = any(name not in served and name not in fixed for name in required)
    loose = wanted and all(owner(name, signature) for name in recipe.shape)
    named = {*recipe.shape, *recipe.state, *recipe.dtype}
    return [{n: x for n, x in each.items() if loose or n in named or owner(n, signature)} for each in examples]


def _unread(arguments: list[Argument], network: Network) -> dict[str, UnknownValue]:
    """Entries that only some calls had, and whose keys the model's code never mentions."""
    parts = [part for argument in arguments for part in argument.walk() if part is not argument and part.optional]
    read = attributes_reached(network.module, network.method)[0] if parts else set()
    unread = [part for part in parts if isinstance(part.key, str) and part.key not in read]
    return {part.name: UnknownValue(str(refusal(part.name, _SOMETIMES))) for part in unread}


def _lies_in(name: str, arguments: Iterable[str]) -> bool:
    return any(re.fullmatch(rf"{re.escape(argument)}(_\d+)*(\..*)?", name) for argument in arguments)


def _applies(argument: Argument, names: set[str], fixed: Collection[str], recipe: Recipe) -> bool:
    """Whether to pass it as it was recorded. The recipe may have left its tensors out, or have other names for them."""
    inputs = [name for name in argument.inputs() if not _lies_in(name, fixed)]
    missing = [name for name in inputs if name not in names]
    stated = {*recipe.state, *recipe.shape}
    for part in argument.walk():
        if part.optional and not any(x in stated or _lies_in(x, fixed) for x in part.inputs()):
            raise refusal(part.name, _SOMETIMES)
    if missing and missing == inputs and argument.kind != "number":
        return False
    if missing:
        raise DeploykitError(
            f"the recorded calls had the input {missing[0]!r}, which the example lacks. "
            "State it in [shape], or give it one value in [fix]."
        )
    return True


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


def takes_one_row(call: Call, prober: Prober) -> bool:
    """Whether it runs, and its first recurrent layer then has a batch of one."""
    with suppress(CannotRun), batches_seen(call.model) as seen:
        prober.at({dim: n for x in prober.inputs for dim, n in _sizes_in(x, prober.example).items()})
        return not seen or seen[0].rows == 1
    return False


def _sizes_in(tensor: Tensor, example: Arrays) -> dict[str, int]:
    lengths = example[tensor.name].shape if tensor.name in example else [1] * len(tensor.shape)
    return {dim: length for dim, length in zip(tensor.shape, lengths, strict=True) if isinstance(dim, str)}


def padded_tuples(prober: Prober, signature: inspect.Signature, known: Container[str]) -> Iterator[dict[str, None]]:
    """If the method wants more items of a tuple than are named, as in `x, static = x_in`: ways to add None for them."""
    names = {tensor.name for tensor in prober.inputs}
    tuples = {stem for name in names if (stem := owner(name, signature)) and re.fullmatch(rf"{stem}_\d+", name)}
    if not (tuples := {stem for stem in tuples if stem not in known}):
        return
    try:
        prober.first()
    except CannotRun as refusal:
        if re.search("not enough values to unpack|tuple index out of range", str(refusal)):
            for length, stem in product(range(2, _LONGEST_TUPLE + 1), sorted(tuples)):
                if nones := dict.fromkeys({f"{stem}_{index}" for index in range(length)} - names):
                    yield nones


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

    with nn.modules.module.register_module_forward_pre_hook(count):  # each run restores the modules' own hooks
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


def _constant(name: str, signature: inspect.Signature, recipe: Recipe) -> Any:
    """A [fix] value reaches the method as it is written, unless the method or [dtype] asks for a tensor."""
    value, parameter = recipe.fix[name], signature.parameters.get(name)
    if name in recipe.dtype:
        return torch.as_tensor(value, dtype=getattr(torch, recipe.dtype[name]))
    return torch.as_tensor(value) if parameter and parameter.annotation is torch.Tensor and value is not None else value


def _as_keywords(example: Any, signature: inspect.Signature) -> Mapping[str, Any]:
    """A live example is a tensor, a tuple of the method's arguments, or a dict of them."""
    if isinstance(example, Mapping):
        return example
    try:
        return signature.bind(*(example if isinstance(example, tuple | list) else [example])).arguments
    except TypeError as cause:
        raise DeploykitError(f"the example does not fit {signature}: {cause}.") from cause


def _live_example(
    example: Any, recipe: Recipe, signature: inspect.Signature, fixed: Mapping[str, Any]
) -> tuple[Arrays, dict[str, Any]]:
    given = dict(_as_keywords(example, signature))
    for name, _ in flattened(given, PackedSequence):
        raise refusal(name, PACKED)
    tensors = dict(flattened(given, _TENSORS))
    # The recipe may have names of its own for the tensors of a tuple.
    own = [name for name in dict.fromkeys([*recipe.shape, *recipe.state]) if not owner(name, signature)]
    nested = [name for name in tensors if name not in given]
    renamed = dict(zip(nested, own, strict=True)) if len(nested) == len(own) else {}

    def placed(name: str, value: Any) -> Any:
        if name in fixed:
            return fixed[name]
        return Slot(renamed.get(name, name)) if name in tensors else value

    arrays = {renamed.get(name, name): _array(tensor) for name, tensor in tensors.items()}
    return arrays, mapped(given, (*_TENSORS, bool, int, float, str, NoneType), placed)


def _array(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()
