"""ONNX's operators, by family. Importing a module enters its operators in `walk.OPERATORS`."""

from deploykit.compiler.ops import (  # noqa: F401
    control,
    convolution,
    elementwise,
    indexing,
    linear,
    masking,
    pooling,
    quantized,
    recurrent,
    reduction,
    resize,
    shape,
    spectral,
)
