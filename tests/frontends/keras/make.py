"""Make this folder's ONNX files with the converter that `deploykit export` suggests, and Keras's results beside them.

It needs an environment of its own (made with Keras 3.16, TensorFlow 2.22 and tf2onnx 1.17):

    pip install tensorflow-cpu keras tf2onnx
    python tests/frontends/keras/make.py

NAME.npz holds the input `x` and Keras's `output`. For the stateful model, their first axis counts the calls.
"""

import runpy
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras.layers import GRU, LSTM, Bidirectional, Embedding, Masking

HERE = Path(__file__).resolve().parent
convert = runpy.run_path(str(HERE.parents[2] / "deploykit/frontends/keras_to_onnx.py"))["convert"]

keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
SEQUENCE = {"return_sequences": True, "bias_initializer": "random_normal"}

frames = random.normal(size=(3, 7, 5)).astype(np.float32)
present = np.array([[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 0, 0, 0], [0, 0, 1, 0, 1, 1, 0]], np.int32)
gapped = frames * present[..., None].astype(np.float32)
tokens = random.integers(1, 9, present.shape, np.int32) * present

MODELS = {
    "lstm": (frames, [LSTM(6, **SEQUENCE)]),
    "gru": (frames, [GRU(6, **SEQUENCE), GRU(4, reset_after=False, **SEQUENCE)]),
    "backwards": (frames, [LSTM(6, go_backwards=True, **SEQUENCE), GRU(4, go_backwards=True)]),
    "masked_lstm": (gapped, [Masking(), LSTM(6, **SEQUENCE)]),
    "masked_gru": (gapped, [Masking(), GRU(6, **SEQUENCE)]),
    "masked_bilstm": (tokens, [Embedding(9, 5, mask_zero=True), Bidirectional(LSTM(6, **SEQUENCE))]),
    "masked_bigru": (gapped, [Masking(), Bidirectional(GRU(6, **SEQUENCE)), Bidirectional(GRU(4))]),
    "stateful": (frames[:, None], [LSTM(6, stateful=True, name="lstm", **SEQUENCE), GRU(4, stateful=True, name="gru")]),
}

for name, (x, layers) in MODELS.items():
    shape = (1, None, 5) if name == "stateful" else (None, None, *x.shape[2:])
    model = keras.Sequential([keras.Input(batch_shape=shape, dtype=x.dtype.name, name="x"), *layers])
    with tempfile.TemporaryDirectory() as scratch:
        model.save(f"{scratch}/model.keras")
        convert(f"{scratch}/model.keras", str(HERE / f"{name}.onnx"))
    np.savez(HERE / f"{name}.npz", x=x, output=[model(call) for call in x] if name == "stateful" else model(x))
