"""Write PyTorch's recurrent layers and cells as ONNX operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from torch import nn

from deploykit.graph.build import Builder, replace
from deploykit.graph.edit import operand, remove

DOMAIN = "deploykit"
FLOAT = ir.DataType.FLOAT


class _Kind(NamedTuple):
    operator: str
    gates: tuple[int, ...]  # PyTorch's gates, in ONNX's order


_KINDS = {
    nn.LSTM | nn.LSTMCell: _Kind("LSTM", (0, 3, 1, 2)),
    nn.GRU | nn.GRUCell: _Kind("GRU", (1, 0, 2)),
    nn.RNN | nn.RNNCell: _Kind("RNN", (0,)),
}


def write_layers(model: ir.Model, layers: Sequence[nn.Module], names: dict[nn.Module, str]) -> None:
    """Replace each stand-in operator."""
    builder = Builder(model.graph)
    for node in [node for node in model.graph.all_nodes() if node.domain == DOMAIN]:
        module, b = layers[node.attributes.get_int("layer", 0)], builder.before(node)
        b.prefix = f"{names.get(module) or type(module).__name__.lower()}/"
        x, lengths, h, c = (operand(node, index) for index in range(4))
        for old, new in zip(node.outputs, _stack(b, module, x, lengths, [h, c]), strict=False):
            replace(old, new)
        remove(node)


def _stack(b: Builder, module: Any, x: Any, lengths: Any, firsts: list[Any]) -> list[ir.Value]:
    """The last layer's output, then every layer's last states."""
    count, sides = getattr(module, "num_layers", 1), ["", "_reverse"][: 1 + getattr(module, "bidirectional", False)]
    write = _projected if getattr(module, "proj_size", 0) else _plain
    lasts = []
    for index in range(count):
        suffixes = [f"_l{index}{side}" for side in sides] if isinstance(module, nn.RNNBase) else [""]
        rows = [index * len(sides)], [(index + 1) * len(sides)]
        states = [b.Slice(first, *rows, [0]) if first and count > 1 else first for first in firsts]
        x, *last = write(b, module, suffixes, x, lengths, states)
        lasts.append(last)
    return [x, *(b.Concat(*states, axis=0) if count > 1 else states[0] for states in zip(*lasts, strict=True))]


def _plain(b: Builder, module: Any, suffixes: list[str], x: Any, lengths: Any, states: list[Any]) -> list[ir.Value]:
    operator, gates = next(kind for classes, kind in _KINDS.items() if isinstance(module, classes))

    def stacked(name: str) -> np.ndarray:
        blocks = [np.split(_weight(module, name + suffix), len(gates)) for suffix in suffixes]
        return np.stack([np.concatenate([block[gate] for gate in gates]) for block in blocks])

    w, r = (b.constant(stacked(name), name + suffixes[0]) for name in ("weight_ih", "weight_hh"))
    bias = (
        b.constant(np.hstack([stacked("bias_ih"), stacked("bias_hh")]), "bias" + suffixes[0]) if module.bias else None
    )
    count = 2 if operator == "LSTM" else 1
    y, *lasts = b.op(
        operator,
        *(x, w, r, bias, lengths and b.Cast(lengths, to=ir.DataType.INT32), *states[:count]),
        outputs=1 + count,
        name=b.prefix + operator + suffixes[0],
        hidden_size=module.hidden_size,
        direction="bidirectional" if len(suffixes) == 2 else None,
        linear_before_reset=1 if operator == "GRU" else None,
        activations=[module.nonlinearity.title()] * len(suffixes) if operator == "RNN" else None,
    )
    if len(suffixes) == 1:
        return [b.Squeeze(y, [1]), *lasts]
    return [b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 2 * module.hidden_size]), *lasts]


def _projected(b: Builder, module: Any, suffixes: list[str], x: Any, lengths: Any, states: list[Any]) -> list[ir.Value]:
    """ONNX's LSTM has no projection, so each direction is a Scan. The input's product stays outside it."""
    present = []
    if lengths is not None:
        steps = b.Range(0, b.Gather(b.Shape(x), 0), 1)
        present = [b.Less(b.Unsqueeze(steps, [1, 2]), b.Unsqueeze(lengths, [1]))]
    sides = []
    for backwards, suffix in enumerate(suffixes):
        driven = b.MatMul(x, b.constant(_weight(module, f"weight_ih{suffix}").T, f"weight_ih{suffix}"))
        if module.bias:
            driven = b.Add(driven, _weight(module, f"bias_ih{suffix}") + _weight(module, f"bias_hh{suffix}"))
        firsts = [
            b.Gather(state, backwards)
            if state
            else b.ConstantOfShape(b.Concat(b.Shape(x, start=1, end=2), [n], axis=0))
            for state, n in zip(states, (module.proj_size, module.hidden_size), strict=True)
        ]
        h, c, y = b.Scan(
            *(*firsts, driven, *present),
            outputs=3,
            body=_projected_step(b, module, suffix, masked=bool(present)),
            num_scan_inputs=1 + len(present),
            scan_input_directions=[backwards] * (1 + len(present)),
            scan_output_directions=[backwards],
        )
        sides.append((y, b.Unsqueeze(h, [0]), b.Unsqueeze(c, [0])))
    return [b.Concat(*parts, axis=axis) for parts, axis in zip(zip(*sides, strict=True), (2, 0, 0), strict=True)]


def _projected_step(b: Builder, module: Any, suffix: str, masked: bool) -> ir.Graph:
    names = (f"weight_hh{suffix}", f"weight_hr{suffix}")
    recurrence, projection = (b.constant(_weight(module, name).T, name) for name in names)
    body = b.subgraph(f"step{suffix}")
    h, c, driven = (body.input(name, FLOAT, [None, None]) for name in ("h", "c", "driven"))
    i, f, g, o = body.Split(body.Add(driven, body.MatMul(h, recurrence)), [module.hidden_size] * 4, axis=1, outputs=4)
    new_c = body.Add(body.Mul(body.Sigmoid(f), c), body.Mul(body.Sigmoid(i), body.Tanh(g)))
    new_h = body.MatMul(body.Mul(body.Sigmoid(o), body.Tanh(new_c)), projection)
    if not masked:
        return body.finish(new_h, new_c, new_h)
    present = body.input("present", ir.DataType.BOOL, [None, 1])
    return body.finish(body.Where(present, new_h, h), body.Where(present, new_c, c), body.Where(present, new_h, 0.0))


def _weight(module: nn.Module, name: str) -> np.ndarray:
    return getattr(module, name).detach().numpy()
