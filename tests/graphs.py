"""Tiny models, their samples, and what ONNX Runtime makes of the files as they were written."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from deploykit.graph.metadata import Metadata

HIDDEN = 32
LSTM_WEIGHTS = {"W": (1, 4 * HIDDEN, 8), "R": (1, 4 * HIDDEN, HIDDEN), "head": (HIDDEN, 5)}


def parse(text, weights=None):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    random = np.random.default_rng(0)
    for name, shape in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(random.normal(0, 0.3, shape)), name))
    return model


def in_memory(text, weights=None, **metadata):
    model = ir.from_proto(parse(text, weights))
    Metadata(**metadata).store(model)
    return model


def sequence_model():
    text = f"""g (float[T, 1, 8] x) => (float[T, 1, 1, 5] y) {{
        [recurrent] hidden = LSTM<hidden_size = {HIDDEN}>(x, W, R)
        [readout] y = MatMul(hidden, head) }}"""
    return parse(text, LSTM_WEIGHTS)


def step_model():
    text = f"""g (int64[1, 1] token, float[1, 1, {HIDDEN}] h) => (float[1, 1, 5] y, float[1, 1, {HIDDEN}] hn) {{
        x = Gather(table, token)
        all, hn = GRU<hidden_size = {HIDDEN}>(x, W, R, , , h)
        y = MatMul(hn, head) }}"""
    return parse(text, {"table": (11, 8), "W": (1, 3 * HIDDEN, 8), "R": (1, 3 * HIDDEN, HIDDEN), "head": (HIDDEN, 5)})


def write_sequences(folder, lengths, seed=0):
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    for index, length in enumerate(lengths):
        np.savez(folder / f"clip{index}.npz", x=np.float32(random.normal(size=(length, 1, 8))))
    return folder


def sequence_oracle(x):
    return onnxruntime.InferenceSession(sequence_model().SerializeToString()).run(None, {"x": x})[0]


def step_oracle(tokens):
    session = onnxruntime.InferenceSession(step_model().SerializeToString())
    h, rows = np.zeros((1, 1, HIDDEN), np.float32), []
    for token in tokens:
        y, h = session.run(None, {"token": token, "h": h})
        rows.append(y)
    return np.stack(rows)
