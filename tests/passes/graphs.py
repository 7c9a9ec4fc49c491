"""Small models for these tests, from PyTorch or from a builder."""

import io
import warnings
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import torch

from deploykit.graph.build import make_names_unique
from deploykit.passes.pipeline import convert_opset, run_passes, simplify, tidy


class Network(torch.nn.Module):
    """`forward(layers, *inputs)`, with seeded weights."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.layers, self.function = torch.nn.ModuleDict(layers), forward
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data = torch.randn(parameter.shape, generator=generator) / 2
        self.eval()

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


def traced(module, opset=17, **inputs):
    """Each input is an example, or (example, {axis: name})."""
    pairs = {name: given if isinstance(given, tuple) else (given, {}) for name, given in inputs.items()}
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(torch.from_numpy(example) for example, _ in pairs.values()),
            file,
            dynamo=False,
            opset_version=opset,
            input_names=list(pairs),
            dynamic_axes={name: axes for name, (_, axes) in pairs.items()},
        )
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    make_names_unique(model.graph)
    return model


def eager(module, *inputs):
    with torch.no_grad():
        results = module(*map(torch.from_numpy, inputs))
    return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def fuse_cells(model):
    run_passes(model, skip=[convert_opset, simplify, tidy])


def operators(model):
    return Counter(node.op_type for node in model.graph.all_nodes())


def assert_valid(model):
    onnx.checker.check_model(ir.to_proto(model))
    names = [node.name for node in model.graph.all_nodes()]
    assert all(names) and len(set(names)) == len(names)


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True)
