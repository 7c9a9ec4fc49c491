"""Apply what the recipe says of a graph's inputs and outputs."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError, suggestion
from deploykit.frontends.probes import Probe, observed_shape
from deploykit.graph.build import Builder, Names, all_values, set_data
from deploykit.graph.edit import by_name
from deploykit.graph.metadata import Metadata
from deploykit.graph.shapes import dims, rename_sizes, size_names
from deploykit.recipe import Recipe
from deploykit.samples import Arrays, first_arrays

# What exporters write when they have no name for a size. Two sizes that share one of these need not be equal.
_NO_NAME = re.compile(r"|\?|-1|None|unk(nown)?(__\d+)?", re.IGNORECASE)


def check_names(key: str, names: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            advice = suggestion(name, known) if known else "It has none."
            raise DeploykitError(f"{key} names {name!r}, which is no {what} of the model. {advice}")


def choose_outputs(model: ir.Model, names: list[str]) -> None:
    """An inner value can become an output too."""
    graph = model.graph
    values = by_name(value for value in all_values(graph) if value.graph is graph)
    check_names("outputs", [name for name in names if name not in values], by_name(graph.outputs), "output")
    graph.outputs[:] = [values[name] for name in dict.fromkeys(names)]


def fixed_values(model: ir.Model, recipe: Recipe) -> Arrays:
    inputs = by_name(model.graph.inputs)
    return {name: _array_for(inputs[name], x, f"[fix] {name}") for name, x in recipe.fix.items() if name in inputs}


def fix_inputs(model: ir.Model, recipe: Recipe) -> None:
    """Turn [fix] inputs into constants, and so too weights that older exporters list as inputs."""
    graph, inputs = model.graph, by_name(model.graph.inputs)
    check_names("[fix]", recipe.fix, inputs, "input")
    for name, array in fixed_values(model, recipe).items():
        set_data(inputs[name], array)
    for name, value in inputs.items():
        if value.const_value is not None and name not in recipe.state:
            graph.inputs.remove(value)
            value.shape = ir.Shape(value.const_value.numpy().shape)


def shape_inputs(model: ir.Model, recipe: Recipe) -> list[str]:
    """Afterwards each dimension is a number or a name. Returns the names that had to be made up.

    A state's sizes are 1 unless stated: a stream is one row.
    """
    inputs = by_name(model.graph.inputs)
    check_names("[shape]", recipe.shape.keys() - recipe.fix.keys(), inputs, "input")
    renamed = _renamed_sizes(inputs, recipe)
    states = [inputs[name] for name in recipe.state if name in inputs and name not in recipe.shape]
    renamed |= {dim: 1 for state in states for dim in dims(state) if _is_name(dim) and dim not in renamed}
    taken = [*size_names(model), *(str(dim) for shape in recipe.shape.values() for dim in shape)]
    names = Names(taken)
    for name, value in inputs.items():
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            raise DeploykitError(
                f"input {name!r} is no tensor of numbers. Export the part of the model that follows it."
            )
        if name in recipe.shape:
            value.shape = ir.Shape(recipe.shape[name])
        elif value.shape is None:
            raise DeploykitError(f'input {name!r} has no shape. State it, as in --shape "{name}=1,T,40".')
        elif value in states and value.const_value is not None:
            value.shape = ir.Shape(value.const_value.numpy().shape)
        else:
            shape = [renamed.get(dim, dim) if _is_name(dim) or _is_number(dim) else None for dim in dims(value)]
            value.shape = ir.Shape(
                (1 if value in states else names.fresh(f"{name}_{axis}")) if dim is None else dim
                for axis, dim in enumerate(shape)
            )
    return [name for name in size_names(model) if name not in taken]


def declare_state(model: ir.Model, recipe: Recipe, weight: Callable[[str], np.ndarray | None]) -> None:
    """`weight` finds one of the source's weights by name."""
    graph = model.graph
    inputs, outputs = by_name(graph.inputs), by_name(graph.outputs)
    check_names("[state]", recipe.state, inputs, "input")
    check_names("[state]", recipe.state.values(), outputs, "output")
    check_names("[initial]", recipe.initial, recipe.state, "state")
    for name in recipe.state if recipe.stream or not recipe.loop else ():  # those that outlive a call
        if sizes := [dim for dim in dims(inputs[name]) if not isinstance(dim, int)]:
            raise DeploykitError(f"state {name!r} has the dynamic dimension {sizes[0]}. Make it a number in [shape].")
    for name, given in recipe.initial.items():
        given = named_array(given, weight, f"[initial] {name}") if isinstance(given, str) else given
        set_data(inputs[name], _array_for(inputs[name], given, f"[initial] {name}"))
    if recipe.state and inputs.keys() <= recipe.state.keys():
        raise DeploykitError("every input is in [state]. Keep one for the data, or generate with [decode].")
    if recipe.state and outputs.keys() <= set(recipe.state.values()):
        # A bare cell's state is its result too, and results leave states out.
        b, state = Builder(graph), graph.outputs[0]
        result = b.Identity(state)
        result.name, result.type, result.shape = b.names.fresh("output"), state.type, state.shape
        graph.outputs.insert(0, result)
    Metadata.update(model, state=dict(recipe.state))


def named_array(name: str, weight: Callable[[str], np.ndarray | None], key: str) -> np.ndarray:
    """A .npy file, or one of the source's weights."""
    if name.lower().endswith(".npy"):
        return first_arrays(Path(name), [key])[key]
    if (array := weight(name)) is None:
        raise DeploykitError(
            f"{key}: the model has no weight named {name!r}. Give its name in the state dict or the ONNX file, or "
            "a .npy file."
        )
    return np.asarray(array)


def check_state(state: Mapping[str, str], feeds: Arrays, results: Arrays) -> None:
    for name, output in state.items():
        before, after = (f"{x.dtype}{list(x.shape)}" for x in (feeds[name], results[output]))
        if before != after:
            raise DeploykitError(
                f"[state] {name} is {before}, but its next value {output!r} is {after}. "
                "Pair each state with its own next value."
            )


def declare_observed(model: ir.Model, probes: Sequence[Probe]) -> None:
    """A size that can only be 1 beside the states, as the batch is, becomes that number.

    Where inference found no rank or no size for an output, it gets the one that the probes showed, for people to read.
    """
    has_state = bool(Metadata.of(model).state)
    ones = [size for size in probes[0].sizes if has_state and all(probe.sizes[size] == 1 for probe in probes)]
    rename_sizes(model, dict.fromkeys(ones, 1))
    for value in model.graph.outputs:
        if value.name in probes[0].results:
            seen, known = observed_shape(value.name, probes), dims(value)
            pairs = zip(known if len(known) == len(seen) else [None] * len(seen), seen, strict=True)
            value.shape = ir.Shape([size if dim is None and isinstance(size, str) else dim for dim, size in pairs])


def declare_limits(model: ir.Model, limits: Mapping[str, int]) -> None:
    sizes, metadata = size_names(model), Metadata.of(model)
    # A size that the data decides, such as the iterations of a Loop, goes by its node's name.
    nodes = {node.name for node in model.graph.all_nodes()}
    check_names("[limit]", limits.keys() - nodes, sizes, "dynamic dimension")
    metadata.limits = {key: n for key, n in (metadata.limits | dict(limits)).items() if key in sizes or key in nodes}
    metadata.store(model)


def _renamed_sizes(inputs: dict[str, ir.Value], recipe: Recipe) -> dict[Any, int | str]:
    """What [shape] makes of a declared size in one input, it makes of it in the others."""
    renamed: dict[Any, int | str] = {}
    for name in recipe.shape.keys() & inputs.keys():
        declared, given = dims(inputs[name]), recipe.shape[name]
        if inputs[name].shape is not None and len(declared) != len(given):
            raise DeploykitError(
                f"[shape] {name} has {len(given)} sizes, but the model's input is {inputs[name].shape}."
            )
    for name, given in recipe.shape.items():
        declared = dims(inputs[name]) if name in inputs else []
        renamed |= {old: new for old, new in zip(declared, given, strict=False) if _is_name(old)}
    return renamed


def _is_name(dim: int | str | None) -> bool:
    return isinstance(dim, str) and not _NO_NAME.fullmatch(dim)


def _is_number(dim: int | str | None) -> bool:
    return isinstance(dim, int) and dim > 0  # some exporters write 0 or -1 for an unknown size


def _array_for(value: ir.Value, given: Any, key: str) -> np.ndarray:
    """`given`, in the input's type and shape. A number fills it."""
    assert value.dtype is not None
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
        cast = array.astype(value.dtype.numpy())
        if (
            array.dtype.kind not in "biuf"
            or not (np.isinf(cast) <= np.isinf(array) if cast.dtype.kind == "f" else cast == array).all()
        ):
            raise ValueError
        if value.shape is None:
            return cast
        sizes = dict(enumerate(cast.shape, len(value.shape) - cast.ndim))
        shape: list[Any] = [dim if _is_number(dim) else sizes.get(axis, 1) for axis, dim in enumerate(dims(value))]
        return np.broadcast_to(cast, shape).copy()
    except (ValueError, OverflowError) as cause:
        wanted = f"{value.dtype.numpy().name}{value.shape}"
        raise DeploykitError(
            f"{key} does not fit the input, which is {wanted}. Give a number or such an array."
        ) from cause
