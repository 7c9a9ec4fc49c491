"""Convert a .keras or .h5 model to ONNX: python keras_to_onnx.py model.keras model.onnx

deploykit runs this in its worker process. It is a script too, for where the model's own Keras is installed, so it
imports nothing of deploykit. Unlike Keras's `model.export`, it turns the memory of `stateful=True` layers into inputs
and outputs.
"""

import os
import sys
from pathlib import Path
from typing import Any


class KerasModel:
    """TensorFlow takes seconds to import, so only a process that makes one of these loads it."""

    def __init__(self, path: str) -> None:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        import keras
        import tensorflow as tf

        model = keras.saving.load_model(path, compile=False)
        layers = [x for x in model._flatten_layers() if isinstance(x, keras.layers.RNN) and x.stateful]
        states = {f"{x.name}_state_{i}": state for x in layers for i, state in enumerate(keras.tree.flatten(x.states))}
        inputs = {tensor.name: tensor for tensor in model.inputs}
        nesting = getattr(model, "_inputs_struct", model.inputs[0])

        def call(*tensors: Any) -> dict[str, Any]:
            given, carried = list(tensors[: len(inputs)]), tensors[len(inputs) :]
            with keras.StatelessScope(list(zip(states.values(), carried, strict=True))) as scope:
                results = keras.tree.flatten(model(keras.tree.pack_sequence_as(nesting, given), training=False))
            names = getattr(model, "output_names", None) or ["output"]
            if len(set(names)) != len(results):
                names = [f"output_{index}" for index in range(len(results))]
            updated = {f"next_{name}": scope.get_current_value(variable) for name, variable in states.items()}
            return dict(zip(names, results, strict=True)) | updated

        self._state = {name: f"next_{name}" for name in states}
        self._signature = [tf.TensorSpec(x.shape, x.dtype, name) for name, x in (inputs | states).items()]
        self._function = tf.function(call, input_signature=self._signature)

    def convert(self) -> tuple[bytes, dict[str, str]]:
        """The ONNX file, and each state's input with its output."""
        import tf2onnx

        proto, _ = tf2onnx.convert.from_function(self._function, self._signature, opset=17)
        return proto.SerializeToString(), self._state

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        results = self._function(*(feeds[spec.name].astype(spec.dtype.name) for spec in self._signature))
        return {name: result.numpy() for name, result in results.items()}


if __name__ == "__main__":
    source, output = sys.argv[1:]
    content, state = KerasModel(source).convert()
    Path(output).write_bytes(content)
    print(f"Next: deploykit export {output}" + "".join(f" --state {name}={state[name]}" for name in state))
