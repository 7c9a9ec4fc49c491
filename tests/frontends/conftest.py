import numpy as np
import onnx
import onnxruntime
import pytest

import deploykit


class Graph:
    """An exported file, in ONNX Runtime."""

    def __init__(self, result):
        self.result, self.path = result, result.path
        self.proto = onnx.load(result.path)
        onnx.checker.check_model(self.proto)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(result.path, options)
        self.operators = [node.op_type for node in self.proto.graph.node]
        self.shapes = {tensor.name: list(tensor.shape) for tensor in result.inputs}

    def run(self, feeds):
        results = self.session.run(None, {name: np.asarray(array) for name, array in feeds.items()})
        return {output.name: result for output, result in zip(self.session.get_outputs(), results, strict=True)}


@pytest.fixture
def export(tmp_path):
    return lambda source, **keys: Graph(deploykit.export(source, tmp_path / "exported.onnx", **keys))


@pytest.fixture
def refusal(tmp_path):
    def refusal(source, error=deploykit.DeploykitError, **keys):
        with pytest.raises(error) as caught:
            deploykit.export(source, tmp_path / "refused.onnx", **keys)
        assert not (tmp_path / "refused.onnx").exists()
        return str(caught.value)

    return refusal


@pytest.fixture
def onnx_file(tmp_path):
    """Saves a graph that is written as ONNX text, with keyword arguments as its initializers."""

    def onnx_file(text, opset=17, file="source.onnx", domains="", **weights):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{domains}]> {text}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
        onnx.save(model, tmp_path / file)
        return tmp_path / file

    return onnx_file


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.normal(0, 0.5, shape).astype(np.float32)
