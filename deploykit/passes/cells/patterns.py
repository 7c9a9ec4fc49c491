"""The three cells, each recognised from the value of its new hidden state. A mismatch raises `Unknown`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import onnx_ir as ir

from deploykit.graph.facts import Facts, Unknown
from deploykit.passes.cells.algebra import (
    ACTIVATIONS,
    Affine,
    Gate,
    activation,
    affine,
    gate,
    monomial,
    polynomial,
    width,
)
from deploykit.passes.cells.views import rows_source

# Activations with 1 - f(x) = f(-x).
SYMMETRIC = ("Sigmoid", "HardSigmoid")


@dataclass(frozen=True)
class MatchedCell:
    op_type: str
    activations: list[str]
    # In ONNX's order.
    gates: list[Affine]
    # The new hidden state, then an LSTM's new memory.
    results: list[ir.Value]
    # A GRU's old state. In the other cells, any operand of the right width can play that part.
    hidden: ir.Value | None = None
    memory: ir.Value | None = None
    # A GRU's bias under the reset gate, if that gate comes after the product.
    reset_bias: np.ndarray | None = None


def _factors(value: ir.Value, facts: Facts) -> Iterator[tuple[ir.Value, ...]]:
    """A product's two factors, in each order."""
    terms = list(polynomial(value, facts, 1))
    if len(terms) != 1 or len(terms[0]) != 2:
        raise Unknown
    return permutations(terms[0])


def _first(attempt: Callable[..., MatchedCell], choices: Iterable[tuple[ir.Value, ...]]) -> MatchedCell:
    for choice in choices:
        with suppress(Unknown):
            return attempt(*choice)
    raise Unknown


def _require(holds: bool) -> None:
    if not holds:
        raise Unknown


def lstm(result: ir.Value, facts: Facts) -> MatchedCell:
    """result = o * squash(f * memory + i * g)"""

    def with_output(output: ir.Value, squashed: ir.Value) -> MatchedCell:
        squash, memory, scale, shift = activation(squashed, facts)
        memory = rows_source(memory, facts)
        terms = polynomial(memory, facts, 2)
        _require((scale, shift) == (1, 0) and [(len(term), n) for term, n in terms.items()] == [(2, 1)] * 2)
        o = gate(output, facts)

        def with_roles(forget: ir.Value, old: ir.Value, write: ir.Value, candidate: ir.Value) -> MatchedCell:
            f, i, g = (gate(value, facts) for value in (forget, write, candidate))
            _require(f.activation == i.activation == o.activation)
            # An output gate that reads the new memory could not be computed ahead of it.
            _require(o.argument.matrices.keys() <= {v for other in (f, i, g) for v in other.argument.matrices})
            gates = [each.argument for each in (i, o, f, g)]
            return MatchedCell("LSTM", [o.activation, g.activation, squash], gates, [result, memory], memory=old)

        roles = [(*a, *b) for kept, new in permutations(terms) for a in permutations(kept) for b in permutations(new)]
        return _first(with_roles, roles)

    return _first(with_output, _factors(result, facts))


def gru(result: ir.Value, facts: Facts) -> MatchedCell:
    """result = z * hidden + (1 - z) * n, or the same with the weights swapped"""
    terms = polynomial(result, facts, 3)
    factors = dict.fromkeys(factor for term in terms for factor in term)
    _require(len(terms) == len(factors) == 3)

    def with_roles(update: ir.Value, hidden: ir.Value, candidate: ir.Value) -> MatchedCell:
        def blend(weighted: ir.Value, rest: ir.Value) -> bool:
            return terms == {monomial(update, weighted): 1, (rest,): 1, monomial(update, rest): -1}

        _require(blend(hidden, candidate) or blend(candidate, hidden))
        z, n = gate(update, facts), gate(candidate, facts)
        if blend(candidate, hidden):
            _require(z.activation in SYMMETRIC)
            z = Gate(z.activation, z.argument * -1)

        def with_reset(product: ir.Value, reset: ir.Value, other: ir.Value) -> MatchedCell:
            r, matrices, reset_bias = gate(reset, facts), dict(n.argument.matrices), None
            _require(r.activation == z.activation and hidden not in matrices)
            if list(n.argument.vectors) == [product]:
                inner = affine(other, facts, np.arange(width(other, facts))) * n.argument.vectors[product]
                _require(list(inner.matrices) == [hidden] and not inner.vectors)
                matrices[hidden], reset_bias = inner.matrices[hidden], inner.bias
            else:
                _require(other is hidden and not n.argument.vectors)
                matrices[hidden] = matrices.pop(product)
            gates = [z.argument, r.argument, Affine(n.argument.bias, matrices)]
            return MatchedCell("GRU", [z.activation, n.activation], gates, [result], hidden, reset_bias=reset_bias)

        choices: list[tuple[ir.Value, ...]] = []
        for product in (*n.argument.vectors, *n.argument.matrices):
            with suppress(Unknown):
                choices += [(product, *pair) for pair in _factors(product, facts)]
        return _first(with_reset, choices)

    return _first(with_roles, permutations(factors))


def rnn(result: ir.Value, facts: Facts) -> MatchedCell:
    name, argument = gate(result, facts)
    return MatchedCell("RNN", [name], [argument], [result])


# The operator that makes a new hidden state -> the cell that it may end.
PATTERNS = {"Mul": lstm, "Add": gru, "Sub": gru} | dict.fromkeys(ACTIVATIONS, rnn)
