"""Small models, and the means to quantize them and hold their artifacts against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import deploykit
from deploykit.graph.metadata import KEY, Metadata


def write(path, text, state=None, **constants):
    """An exported model, so that its nodes stay as they are written. Each is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]>\n{text}')
    for name, value in constants.items():
        array = np.asarray(value)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(floats(array) if array.dtype == float else array, name)
        )
    graphs = [model.graph]
    for graph in graphs:
        for node in graph.node:
            node.name = node.output[0]
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    onnx.helper.set_model_props(model, {KEY: Metadata(state=state or {}).model_dump_json()})
    onnx.save(model, path)
    return path


def floats(array):
    return np.asarray(array, np.float32)


def dense(path, weights):
    return write(
        path, f"g (float[T, {len(weights)}] x) => (float[T, {weights.shape[1]}] y) {{ y = MatMul(x, w) }}", w=weights
    )


def rows(random, count=8, gains=1, length=64, width=64):
    return [{"x": floats(random.normal(size=(length, width)) * gains)} for _ in range(count)]


def in_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: dict(
        zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True)
    )


def quantize(*arguments, target="rk3588", **options):
    """Priced for one target, so that the choice is the same on every machine that runs the tests."""
    return deploykit.quantize(*arguments, target=target, **options)


def compiled(quantized):
    return deploykit.load(deploykit.compile(quantized.path, quantized.path.with_suffix("")).artifact)


def snr(expected, got):
    expected, got = (np.float64(x).reshape(-1, x.shape[-1]) for x in (expected, got))
    return 10 * np.log10(expected.var(0).mean() / (np.square(expected - got).mean() + 1e-60))


def worst_snr(source, run, samples):
    reference = in_onnxruntime(source)
    pairs = [(reference(sample), run(sample)) for sample in samples]
    return min(
        snr(*(np.concatenate([pair[side][name].reshape(-1, first.shape[-1]) for pair in pairs]) for side in (0, 1)))
        for name, first in pairs[0][0].items()
    )


def precisions(quantized):
    return {layer.name: layer.precision for layer in quantized.layers}
