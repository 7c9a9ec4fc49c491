"""Tell a source's format from its name, and say how to convert the ones that deploykit does not read."""

import shlex
from pathlib import Path

from deploykit.errors import DeploykitError
from deploykit.recipe.reading import PYTORCH_SUFFIXES, names_a_module, split_source

_KERAS = "pip install tf2onnx && python {script} {source} {output}"
_TF2ONNX = "pip install tf2onnx && python -m tf2onnx.convert --%s {source} --output {output} --opset 17"
_CONVERTERS = {".keras": _KERAS, ".h5": _KERAS, ".hdf5": _KERAS, ".tflite": _TF2ONNX % "tflite"}


def is_pytorch(source: str) -> bool:
    return names_a_module(source) or split_source(source)[0].suffix.lower() in PYTORCH_SUFFIXES


def refuse_convertible(path: Path) -> None:
    """Keras and TensorFlow models."""
    folder = path.parent if path.name == "saved_model.pb" else path
    if (folder / "saved_model.pb").is_file():
        path, command = folder, _TF2ONNX % "saved-model"
    elif not (path.exists() and (command := _CONVERTERS.get(path.suffix.lower(), ""))):
        return
    files = {
        "script": Path(__file__).with_name("keras_to_onnx.py"),
        "source": path,
        "output": path.with_suffix(".onnx"),
    }
    raise DeploykitError(
        f"{path} is a Keras or TensorFlow model. Convert it to ONNX where TensorFlow is installed, and export that:\n"
        + command.format_map({key: shlex.quote(str(file)) for key, file in files.items()})
    )
