"""The classes of operators. Each record names one, and belongs to every class that takes that one in."""

from deploykit.graph.operators.record import OperatorClass

IDENTITY = OperatorClass()
# Each number of the result comes from one number of each input, after broadcasting.
ELEMENTWISE = OperatorClass(IDENTITY)
# These keep their first input's numbers, in order.
RESHAPES = OperatorClass(IDENTITY)
# These only rearrange the numbers of their first input.
MOVES = OperatorClass(RESHAPES)

DENSE = OperatorClass()
CONVOLUTIONS = OperatorClass()
RECURRENT = OperatorClass()
# Sums of products, whose weights can be quantized.
PRODUCTS = OperatorClass(DENSE, CONVOLUTIONS, RECURRENT)

POOLS = OperatorClass()
# These slide a kernel over [batch, channels, *positions], and state their padding in attributes.
KERNELS = OperatorClass(CONVOLUTIONS, POOLS)
REDUCTIONS = OperatorClass()
NORMALIZATIONS = OperatorClass()
# Fourier's.
TRANSFORMS = OperatorClass()
# These hold subgraphs.
CONTROL = OperatorClass()
