"""The weights that a compiled model holds: finding them in its program, and putting rounded ones in its graph."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from deploykit.compiler.ir.expr import Buffer, Load
from deploykit.compiler.ir.program import buffers_of, statements
from deploykit.compiler.lowering import Lowering
from deploykit.formats import FORMATS, Matrix, StoredWeight, WeightFormat, cost_of, format_of, pack, stored_bytes
from deploykit.formats.base import ROWS_PER_PASS
from deploykit.graph.build import Builder
from deploykit.graph.edit import prune
from deploykit.graph.metadata import Metadata
from deploykit.graph.operators import PRODUCTS, RECURRENT
from deploykit.machines import Isa, Target
from deploykit.passes.opsets import within_opsets

# A format is faster than the original weights if its products take at most this share of their time. Less of a gain
# is lost in what the prices leave out, such as a small cell's gates.
FASTER = 0.8
NARROWEST_TABLE = 4  # each row's scale takes four bytes
# Gains and offsets, as of a normalisation, count as weights from this many elements on, and all together only from
# these many bytes and this share of the other weights at a byte each. That is the case in small models.
FEWEST_GAINS, LEAST_GAIN_BYTES, LEAST_GAIN_SHARE = 128, 4096, 0.25
_TAKES_GAINS = ("Add", "Sub", "Mul", "PRelu", "LayerNormalization")


@dataclass(eq=False)
class Weight:
    """One ONNX value. It is several matrices when it has directions or groups, or when several nodes share it."""

    name: str
    values: np.ndarray
    uses: list[tuple[str, int]] = field(default_factory=list)  # a node's name and the position of its input
    matrices: dict[Buffer, Matrix] = field(default_factory=dict)
    table: Buffer | None = None  # where an embedding, or arithmetic element by element, reads it
    is_gain: bool = False  # whether it is the latter, which leaves it a float
    alike: int = 1  # how many weights have its shape, and so probably share its kernel

    @cached_property
    def positions(self) -> list[np.ndarray]:
        """`[rows, columns]` for each matrix, and for the table."""
        found = [matrix.positions.reshape(-1, matrix.positions.shape[-1]) for matrix in self.matrices.values()]
        return [*found, np.arange(self.values.size).reshape(len(self.values), -1)] if self.table else found

    @property
    def channels(self) -> list[np.ndarray]:
        """`positions`, with a column for each input channel: a convolution's taps share their channels' scales."""
        taps = [matrix.taps for matrix in self.matrices.values()] + [1] * bool(self.table)
        return [each.reshape(len(each) * n, -1) for each, n in zip(self.positions, taps, strict=True)]

    def saved_bytes(self, format: type[WeightFormat]) -> float:
        """In a library, at a byte a weight or more. Each row has a scale, and integer kernels are longer."""
        scales = 4 * sum(sum(each.shape) for each in self.positions) * (format.bits <= 8)
        return self.values.size * (4 - max(format.bits / 8, 1)) - scales - self.code_bytes(format)

    def code_bytes(self, format: type[WeightFormat]) -> int:
        """With no FPU, floats bring more code than integers do."""
        has_floats = any(not matrix.fixed_point for matrix in self.matrices.values())
        return format.code_bytes // self.alike if has_floats else 0

    def packed_bytes(self, stored: StoredWeight, isa: Isa) -> int:
        """What it takes in a library, with padding, scales and biases. Equal pieces are stored once."""
        pieces = {pack(replace(matrix, weight=stored), isa) for matrix in self.matrices.values()}
        return sum(map(len, pieces)) + (stored_bytes(stored) if self.table else 0)


def find_weights(lowering: Lowering) -> list[Weight]:
    """In the order of their first use. What the compiler folds away costs the artifact nothing, and is left out."""
    program, nodes = lowering.program, {node.name: node for node in lowering.graph.all_nodes()}
    live = dict.fromkeys(buffer for statement in statements(program.body) for buffer in buffers_of(statement))
    folded = {matrix.positions.shape[-1] for buffer, matrix in program.matrices.items() if buffer not in live}
    tables = dict(_tables(lowering, folded))
    weights: dict[ir.Value | None, Weight] = {}

    def used(node: ir.Node, position: int, values: np.ndarray) -> Weight:
        name = f"{node.name}:{'XWR'[position]}" if node.op_type in RECURRENT else str(node.name)
        weight = weights.setdefault(node.inputs[position], Weight(name, values))
        weight.uses.append((str(node.name), position))
        return weight

    for buffer in live:
        if (matrix := program.matrices.get(buffer)) and nodes[matrix.node].op_type in PRODUCTS:
            used(nodes[matrix.node], matrix.input, matrix.weight.values).matrices[buffer] = matrix
        elif buffer in tables:
            values = lowering.walk.tensors[tables[buffer]].numpy()
            for node, position in tables[buffer].uses():
                if node.op_type == "Gather":
                    used(node, position, values).table = buffer
    shapes = Counter(weight.values.shape for weight in weights.values())
    found = [replace(weight, alike=shapes[weight.values.shape]) for weight in weights.values()]
    gains = [gain for gain in _gains(lowering) if gain.table in live]
    least = max(LEAST_GAIN_BYTES, LEAST_GAIN_SHARE * sum(weight.values.size for weight in found))
    return found + gains if found and sum(gain.values.nbytes for gain in gains) >= least else found


def _gains(lowering: Lowering) -> Iterator[Weight]:
    for value, x in lowering.walk.tensors.items():
        if value.const_value is None or x.dtype != "float32" or not isinstance(x.value, Load) or not value.uses():
            continue
        if value.const_value.size >= FEWEST_GAINS and all(node.op_type in _TAKES_GAINS for node, _ in value.uses()):
            uses = [(str(node.name), position) for node, position in value.uses()]
            yield Weight("{}:{}".format(*uses[0]), x.numpy(), uses, table=x.value.buffer, is_gain=True)


def _tables(lowering: Lowering, folded_depths: set[int]) -> Iterator[tuple[Buffer, ir.Value]]:
    """Embeddings. One that may also be part of a folded projection is left alone: a trial could not change that."""
    for value, x in lowering.walk.tensors.items():
        if value.const_value is None or x.dtype != "float32" or x.rank != 2 or not isinstance(x.value, Load):
            continue
        rows, width = value.const_value.shape.numpy()
        others = [node for node, _ in value.uses() if node.op_type not in PRODUCTS]
        gathered = all(node.op_type == "Gather" and not node.attributes.get_int("axis", 0) for node in others)
        may_be_folded = rows < width and width in folded_depths
        if others and gathered and x.is_constant and width >= NARROWEST_TABLE and not may_be_folded:
            yield x.value.buffer, value


def can_round(weight: Weight) -> bool:
    return bool(np.isfinite(weight.values).all()) and all(matrix.takes_integers for matrix in weight.matrices.values())


def worth_rounding(weights: list[Weight], target: Target, smallest: bool = False) -> list[Weight]:
    """Those that int8 makes smaller or may make faster or, in a model that has none, all that it takes.

    With `smallest`, speed is no reason.
    """

    def is_faster(weight: Weight, rows: int) -> bool:
        ours, theirs = (sum(cost_of(p, m, target, 1, rows) for m in weight.matrices.values()) for p in ("int8", "fp32"))
        return ours < FASTER * theirs

    isa = target.instructions
    has_halves = not (isa.fixed_point or isa.widen_halves)
    able = [weight for weight in weights if can_round(weight) and (has_halves or not weight.is_gain)]
    gaining = [
        weight
        for weight in able
        if weight.saved_bytes(FORMATS["fp16" if weight.is_gain else "int8"]) > 0
        or (not smallest and (is_faster(weight, 1) or is_faster(weight, ROWS_PER_PASS)))
    ]
    return gaining or able


def with_weights(model: ir.Model, chosen: Mapping[Weight, StoredWeight]) -> ir.Model:
    """A copy. Each weight goes at the top of the main graph, where every branch and loop body can read it."""
    shapes = [output.shape for output in model.graph.outputs]
    model = within_opsets(model.clone(), max((format_of(stored).opset for stored in chosen.values()), default=0))
    for output, shape in zip(model.graph.outputs, shapes, strict=True):
        output.shape = shape  # a conversion forgets the names of the sizes, which tell a stream's axis of time
    nodes, metadata = {node.name: node for node in model.graph.all_nodes()}, Metadata.of(model)
    builder = Builder(model.graph)
    for weight, stored in chosen.items():
        if not format_of(stored).exact:
            b = builder.before(model.graph[0])
            b.prefix = f"{weight.name}/"
            value = format_of(stored).write(b, stored)
            multiplied = format_of(stored).for_products(b, value, stored) if weight.matrices else value
            for node, position in weight.uses:
                used = value if nodes[node].op_type == "Gather" else multiplied
                used.dtype, used.shape = ir.DataType.FLOAT, ir.Shape(weight.values.shape)
                metadata.precisions[str(used.name)] = stored.precision
                nodes[node].replace_input_with(position, used)
    prune(model.graph)
    metadata.store(model)
    return model
