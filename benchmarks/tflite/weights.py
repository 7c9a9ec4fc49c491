"""What TensorFlow's converter does with weights, and onnx2tf does not."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from benchmarks.tflite.graph import Graph, Op

LEAST_QUANTIZED = 1024  # weights in a tensor
# The inputs that are weights, and whether each row has a scale of its own.
WEIGHTS = {
    Op.FULLY_CONNECTED: ([1], True),
    Op.CONV_2D: ([1], True),
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: (range(1, 9), False),
    Op.BIDIRECTIONAL_SEQUENCE_LSTM: ([*range(1, 9), *range(18, 26)], False),
}


def make_products_dense(graph: Graph) -> None:
    """A product with a constant matrix becomes FULLY_CONNECTED."""
    for number, operator in enumerate(graph.operators):
        if graph.codes[operator.opcodeIndex] == Op.BATCH_MATMUL and not operator.builtinOptions.adjX:
            x, weights = operator.inputs
            if (matrix := graph.floats(weights)) is not None and matrix.ndim == 2:
                inputs = [x, weights if operator.builtinOptions.adjY else graph.constant(matrix.T), -1]
                options = schema.FullyConnectedOptionsT(keepNumDims=True)
                graph.operators[number] = graph.operator(Op.FULLY_CONNECTED, inputs, operator.outputs, options)


def quantize(graph: Graph) -> None:
    """Dynamic range: int8 weights, and activations that each product quantizes as it runs."""
    quantized: dict[int, int] = {}
    for operator in graph.operators:
        positions, by_row = WEIGHTS.get(graph.codes[operator.opcodeIndex], ([], False))
        operator.inputs = list(operator.inputs)
        for position in positions:
            if (tensor := operator.inputs[position]) not in quantized:
                quantized[tensor] = _quantized(graph, tensor, by_row)
            operator.inputs[position] = quantized[tensor]


def _quantized(graph: Graph, tensor: int, by_row: bool) -> int:
    if (values := graph.floats(tensor)) is None or values.size < LEAST_QUANTIZED:
        return tensor
    rows = values.reshape(len(values) if by_row else 1, -1)
    scales = np.maximum(np.abs(rows).max(1), 1e-20) / 127
    levels = graph.constant(np.round(rows / scales[:, None]).astype(np.int8).reshape(values.shape))
    graph.tensors[levels].quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[0] * len(scales))
    return levels
