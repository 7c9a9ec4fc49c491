"""Small models for the NPU tests."""

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.frontends import normalize


def parse(text, **shapes):
    """ONNX text whose weights are random, and named by keyword."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.uniform(-2, 2, shape) / np.sqrt(max(shape[-1], 16))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights), name))
    return normalize(ir.serde.deserialize_model(model))


def layer(kind, outputs="y h", steps="T", batch=1, direction="forward", lengths=False, units=32, attributes=""):
    """A recurrent layer with 24 inputs and given first states, of which only `outputs` are read."""
    ways, rows = 2 if direction == "bidirectional" else 1, {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * units
    state = f"float[{ways}, {batch}, {units}]"
    states = ["h", "c"] if kind == "LSTM" else ["h"]
    inputs = [f"float[{steps}, {batch}, 24] x", *(f"{state} {name}0" for name in states)]
    inputs += [f"int32[{batch}] lengths"] * lengths
    types = {"y": f"float[{steps}, {ways}, {batch}, {units}]", "h": state, "c": state}
    return parse(
        f"""layer ({", ".join(inputs)}) => ({", ".join(f"{types[name]} {name}" for name in outputs.split())}) {{
            y, {", ".join(states)} = {kind}<hidden_size = {units}, direction = "{direction}" {attributes}>
                (x, W, R, B, {"lengths" if lengths else '""'}, {", ".join(f"{name}0" for name in states)})
        }}""",
        W=(ways, rows, 24),
        R=(ways, rows, units),
        B=(ways, 2 * rows),
    )


def feeds(model, seed=0, **sizes):
    random, arrays = np.random.default_rng(seed), {}
    for value in model.graph.inputs:
        shape = [size if isinstance(size, int) else sizes[size.value] for size in value.shape]
        if value.name == "lengths":
            arrays["lengths"] = random.integers(0, len(arrays["x"]), shape, np.int32, endpoint=True)
        else:
            arrays[value.name] = np.float32(random.uniform(-1, 1, shape))
    return arrays
