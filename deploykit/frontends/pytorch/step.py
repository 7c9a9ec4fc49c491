"""A decoder's step as a source. Its inputs follow from what the encoder gives."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.frontends.interface import check_names
from deploykit.frontends.probes import Probe, observed_shape
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.first_calls import refuse_other_defaults
from deploykit.frontends.pytorch.inputs import described, examples_of
from deploykit.frontends.pytorch.loading import Network
from deploykit.frontends.pytorch.outputs import DROPPED, by_convention
from deploykit.frontends.pytorch.pairing import check_pairing
from deploykit.frontends.pytorch.source import prober_of, source_of
from deploykit.frontends.source import Source
from deploykit.graph.edit import by_name
from deploykit.graph.facts import Facts
from deploykit.recipe import Recipe
from deploykit.recipe.decoding import Decode
from deploykit.samples import Tensor
from deploykit.symbolic.axes import is_batch
from deploykit.symbolic.sizes import symbols


def step_source(
    network: Network, recipe: Recipe, decode: Decode, encoder: ir.Model, encoded: Sequence[Probe]
) -> Source:
    """`recipe` is the step's own, and `encoded` holds the encoder's results at several sizes."""
    available = encoded[0].feeds | encoded[0].results
    check_names("[decode] feed", decode.feed.values(), available, "input or output")
    _, fixed = examples_of(recipe, network, None)
    names = list(dict.fromkeys([decode.token, *decode.state, *decode.feed, *recipe.shape]))
    call = Call(network, names, fixed)
    example = {name: available[source] for name, source in decode.feed.items()}
    inputs = _fed(decode.feed, encoder, encoded)
    inputs |= {name: described(name, recipe, {}) for name in names[1:] if name not in inputs}

    refusals = []
    for shape in [recipe.shape[decode.token]] if decode.token in recipe.shape else _token_shapes(inputs, decode):
        inputs[decode.token] = Tensor(decode.token, recipe.dtype.get(decode.token, "int64"), tuple(shape))
        prober = prober_of(call, [inputs[name] for name in call.names], example, recipe)
        try:
            probes = prober.probes()
        except DeploykitError as refusal:
            refusals.append(refusal)
            continue
        if outputs := _output_names(call, first := probes[0], decode):
            zeros = decode.state.keys() - decode.feed.keys()
            refuse_other_defaults(network, call, zeros, first.feeds, "Let the encoder give it, and add it to `feed`.")
            source = source_of(call, prober, recipe, outputs, network.notes)
            if source.recipe.state:
                raise DeploykitError(
                    f"the step keeps a state in `{next(iter(source.recipe.state))}`. "
                    "Take it as a parameter, return its next value, and pair them in [decode]'s `state`."
                )
            return source
        shapes = ", ".join(str(list(result.shape)) for result in first.results.values())
        refusals.insert(
            0,
            DeploykitError(
                f"the step returns tensors of shapes {shapes}. It should return the logits of one token, and then "
                f"each next state in the order and shape of its parameters; or else a dict with [decode]'s names."
            ),
        )
    raise refusals[0]


def _fed(feed: Mapping[str, str], encoder: ir.Model, encoded: Sequence[Probe]) -> dict[str, Tensor]:
    """An axis that is none of the encoder's sizes gets a name from its values, which other such axes may share."""
    facts, values = Facts(encoder), by_name([*encoder.graph.inputs, *encoder.graph.outputs])
    inputs = {}
    for name, source in feed.items():
        arrays, shape = [(probe.feeds | probe.results)[source] for probe in encoded], list[int | str]()
        sizes = dict(enumerate(facts[values[source]].shape or ()))
        for axis, dim in enumerate(observed_shape(source, encoded)):
            # After a long stride, a length may be the same in every probe.
            varies = isinstance(dim, int) and symbols(sizes.get(axis, dim)) & {*facts.named.values()}
            own = "_".join(["size", *(str(array.shape[axis]) for array in arrays)])
            shape.append(own if varies or dim is None else dim)
        inputs[name] = Tensor(name, arrays[0].dtype.name, tuple(shape))
    return inputs


def _token_shapes(inputs: dict[str, Tensor], decode: Decode) -> Iterator[list[int | str]]:
    """The batch is the dynamic dimension of a state. If there is none it is a number, most likely 1."""
    tensors = [inputs[name] for name in decode.state] or list(inputs.values())
    dims = [dim for tensor in tensors for dim in tensor.shape]
    named = [dim for dim in dims if isinstance(dim, str) and (decode.state or is_batch(dim))]
    for batch in dict.fromkeys([*named, 1, *tensors[0].shape[:-1]]):
        yield from ([batch], [batch, 1], [1, batch])


def _output_names(call: Call, probe: Probe, decode: Decode) -> list[str] | None:
    """None if the results are not those of one step: a token of the wrong shape may broadcast without an error."""
    results, wanted = list(probe.results.values()), {decode.logits, *decode.state.values()}
    if wanted <= set(call.result_names):
        names = list(call.result_names)
    elif names := by_convention(decode.state, results, probe.feeds, DROPPED) or []:
        if not (rest := [index for index, name in enumerate(names) if name not in wanted]):
            return None
        names[rest[0]] = decode.logits
    else:
        return None
    found = dict(zip(names, results, strict=True))
    logits = found[decode.logits]
    if not logits.ndim or logits.size != probe.feeds[decode.token].size * logits.shape[-1]:
        return None
    if any(found[output].shape != probe.feeds[name].shape for name, output in decode.state.items()):
        return None
    if names != call.result_names:
        check_pairing(call, decode.state, names, probe.feeds)
    return [name if name in wanted else DROPPED for name in names]
