"""Convert a .keras or .h5 model to ONNX: python keras_to_onnx.py model.keras model.onnx

deploykit never imports this script. It runs where the model's own Keras is installed, with TensorFlow and tf2onnx.
Unlike Keras's `model.export`, it turns the memory of `stateful=True` layers into inputs and outputs.
"""

import os
import sys
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import tensorflow as tf
import tf2onnx


def state_variables(layer: Any) -> dict[str, Any]:
    if isinstance(layer, keras.layers.RNN):
        states = keras.tree.flatten(layer.states) if layer.stateful else []
        return {f"{layer.name}_state_{index}": variable for index, variable in enumerate(states)}
    inner = layer._flatten_layers(include_self=False, recursive=False)
    return {name: variable for child in inner for name, variable in state_variables(child).items()}


def convert(source: str, output: str) -> None:
    model = keras.saving.load_model(source, compile=False)
    states = state_variables(model)
    inputs = {tensor.name: tensor for tensor in model.inputs}
    signature = [tf.TensorSpec(x.shape, x.dtype, name) for name, x in (inputs | states).items()]

    def call(*tensors: Any) -> dict[str, Any]:
        given, carried = list(tensors[: len(inputs)]), tensors[len(inputs) :]
        with keras.StatelessScope(list(zip(states.values(), carried, strict=True))) as scope:
            results = keras.tree.flatten(model(given[0] if len(given) == 1 else given, training=False))
        names = getattr(model, "output_names", None) or ["output"]
        if len(set(names)) != len(results):
            names = [f"output_{index}" for index in range(len(results))]
        updated = {f"next_{name}": scope.get_current_value(variable) for name, variable in states.items()}
        return dict(zip(names, results, strict=True)) | updated

    tf2onnx.convert.from_function(tf.function(call), signature, opset=17, output_path=output)
    print(f"Next: deploykit export {output}" + "".join(f" --state {name}=next_{name}" for name in states))


if __name__ == "__main__":
    convert(*sys.argv[1:])
