"""Random numbers as a hash of counters, so that ONNX Runtime and every target draw the same ones.

Opset 17 has no bitwise operators and leaves overflow undefined, so words are 31 bits wide and products fit int64.
"""

import onnx_ir as ir

from deploykit.graph.build import Builder

_WORD = 2**31
_SEEDS = 2_038_074_743  # a prime far from any power of two, so that all 64 bits of a seed count
# The first 31 bits of the fractions of the square roots of 2, 3 and 5.
_ROUND_KEYS = (0x3504F333, 0x5DB3D742, 0x1E3779B9)


def key_of(b: Builder, seed: ir.Value) -> ir.Value:
    return _mix(b, b.Mod(seed, _SEEDS))


def gumbel(b: Builder, key: ir.Value, counters: ir.Value) -> ir.Value:
    """Standard Gumbel noise: an independent float32 for each key and counter."""
    bits = b.Cast(b.Div(_mix(b, b.Add(_mix(b, key), counters)), 2**8), to=ir.DataType.FLOAT)
    uniform = b.Mul(b.Add(bits, 0.5), 2.0**-23)  # exact, and neither 0 nor 1
    return b.Neg(b.Log(b.Neg(b.Log(uniform))))


def _mix(b: Builder, x: ir.Value) -> ir.Value:
    """A permutation of words. Each round is RC6's x(2x + 1), which mixes upwards, and a rotation by 16 bits."""
    for key in _ROUND_KEYS:
        x = b.Mod(b.Add(x, key), _WORD)
        x = b.Mod(b.Mul(x, b.Add(b.Mul(x, 2), 1)), _WORD)
        x = b.Add(b.Div(x, 2**15), b.Mul(x, 2**16))
    return b.Mod(x, _WORD)
