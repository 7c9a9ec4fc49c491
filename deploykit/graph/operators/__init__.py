"""One record for each operator: its class, map of axes, windows and shape. Importing a family enters its records."""

from deploykit.graph.operators import elementwise, movement, products, reductions, sliding  # noqa: F401
from deploykit.graph.operators.classes import (
    CONTROL,
    CONVOLUTIONS,
    DENSE,
    ELEMENTWISE,
    KERNELS,
    MOVES,
    NORMALIZATIONS,
    POOLS,
    PRODUCTS,
    RECURRENT,
    REDUCTIONS,
    RESHAPES,
    TRANSFORMS,
)
from deploykit.graph.operators.record import RECORDS, OperatorClass, define, record_of

__all__ = [
    "CONTROL",
    "CONVOLUTIONS",
    "DENSE",
    "ELEMENTWISE",
    "KERNELS",
    "MOVES",
    "NORMALIZATIONS",
    "POOLS",
    "PRODUCTS",
    "RECORDS",
    "RECURRENT",
    "REDUCTIONS",
    "RESHAPES",
    "TRANSFORMS",
    "OperatorClass",
    "define",
    "record_of",
]
