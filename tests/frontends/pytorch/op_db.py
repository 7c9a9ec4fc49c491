"""Hold the capture and its translation to PyTorch's own samples of each operator: right or refused, never wrong.

python -m tests.frontends.pytorch.op_db                      # every operator, in ONNX Runtime
python -m tests.frontends.pytorch.op_db max fft.rfft -v      # these, with each refusal
python -m tests.frontends.pytorch.op_db --compiled --most 2  # in the compiled library too
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from deploykit.errors import DeploykitError
from deploykit.frontends import pytorch
from deploykit.frontends.pytorch import user_code
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.capture.exporting import Request, captured
from deploykit.frontends.pytorch.capture.tracing.findings import Findings, Refused
from deploykit.frontends.pytorch.translation import translated
from deploykit.recipe import Recipe
from deploykit.samples import Tensor

DTYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64")
# Their results are unspecified, or are of types that deploykit does not take.
UNSPECIFIED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
UNSPECIFIED |= {"resize_as_", "to_sparse", "half", "bfloat16", "chalf"}
ANY_OF_EQUALS = {"topk", "kthvalue"}  # PyTorch does not say which position they give for equal values
user_code._LIBRARIES += (Path(__file__),)  # so that this file's bookkeeping is not followed as a model's code
_BATCH, _LARGEST = 24, 20_000  # samples in a capture, and elements in a sample


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.name not in UNSPECIFIED and not op.name.startswith("jiterator")}


@dataclass
class Sample:
    op: object
    dtype: str
    arguments: tuple
    verdict: str = ""  # right, refused or wrong
    cause: str = ""

    def __post_init__(self):
        self.leaves, self.structure = tree_flatten(self.arguments, is_leaf=lambda x: isinstance(x, torch.Size))
        tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        reals = [_real(x).detach().contiguous().clone() for x in tensors]
        self.inputs = [x.float() if x.is_floating_point() else x for x in reals]
        # With the inputs' own strides, which some samples set on purpose, it would be another program.
        self.expected = [x.numpy() for x in self.results([x.clone() for x in self.inputs])]

    def results(self, tensors):
        given = iter(tensors)
        leaves = [_like(x, next(given)) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        made = _flat(self.op.op(*args, **kwargs))
        return [_real(x) for x in made[: 1 if self.op.name in ANY_OF_EQUALS else None]]

    def judge(self, got, where):
        faults = [fault for pair in zip(self.expected, got, strict=False) if (fault := _fault(*pair))]
        faults += [f"{len(got)} results for {len(self.expected)}"] * (len(got) != len(self.expected))
        self.verdict, self.cause = ("wrong", f"in {where}, {faults[0]}") if faults else ("right", "")

    def refuse(self, cause):
        self.verdict, self.cause = "refused", str(cause).rpartition("` ")[2]

    def __str__(self):
        shown = [f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = tree_unflatten(shown, self.structure)
        return f"{self.verdict} {self.op.full_name} {self.dtype} {args} {kwargs or ''}: {self.cause}"


def _real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _like(original, given):
    return torch.view_as_complex(given) if original.dtype.is_complex else given


def _flat(made):
    if isinstance(made, list | tuple):
        return [x for item in made for x in _flat(item)]
    return [made if hasattr(made, "dtype") else torch.tensor(made)]


def _fault(want, got):
    if want.shape != got.shape:
        return f"the shape {got.shape} for {want.shape}"
    if got.dtype != (np.float32 if want.dtype.kind == "f" else want.dtype):
        return f"the type {got.dtype} for {want.dtype}"
    if want.dtype.kind == "f":
        with np.errstate(over="ignore"):
            want = want.astype(np.float32)
        scale = np.abs(want).max(where=np.abs(want) < 1e4, initial=1)  # a sum may lose what its terms' size does
        is_close = np.isclose(got, want, rtol=2e-4, atol=2e-5 * scale, equal_nan=True)
    else:
        is_close = want == got
    return None if is_close.all() else f"{got[~is_close][:4]} for {want[~is_close][:4]}"


def _awkward(op, dtype):
    """PyTorch's samples are small numbers. These are the ends of the type, each with each."""
    kind = type(op).__name__
    if "polynomial" in op.name:  # PyTorch would take a step for each degree
        return []
    if dtype.is_floating_point:
        values = [0, 1, -1, 0.1, 0.5, -2.5, 1e-9, 30, torch.inf, -torch.inf, torch.nan]
    elif dtype not in (torch.bool, torch.complex64) and "pow" not in op.name:  # a power would overflow
        limits = torch.iinfo(dtype)
        values = [1, 2, 7, 64, limits.max // 3, limits.max, *([-2, -7, limits.min // 2] if limits.min else [128])]
    else:
        return []
    x = torch.tensor(values, dtype=dtype)
    return {"UnaryUfuncInfo": [((x,), {})], "BinaryUfuncInfo": [((x[:, None], x), {})]}.get(kind, [])


def samples_of(name, dtypes=DTYPES, most=None, seed=0):
    """For each type, up to `most` of those that PyTorch itself can run."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return [sample for dtype in dtypes for sample in _samples(operators()[name], dtype, most, seed)]


def _samples(op, dtype, most, seed):
    torch.manual_seed(seed)
    kind, chosen = getattr(torch, dtype), []
    if kind not in op.supported_dtypes("cpu"):
        return []
    given = [((x.input, *x.args), x.kwargs) for x in islice(op.sample_inputs("cpu", kind, set_seed=False), 2000)]
    random.Random(seed).shuffle(given)
    for arguments in [*given[:most], *_awkward(op, kind)]:
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if all(x.layout == torch.strided for x in tensors) and sum(x.numel() for x in tensors) <= _LARGEST:
            try:
                chosen.append(Sample(op, dtype, arguments))
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue
    return chosen


class _Together:
    """One program that runs several samples. It notes how far it has come."""

    def __init__(self, samples):
        self.samples, self.counts = samples, []

    def run(self, tensors):
        self.counts.clear()
        given, results = iter(tensors), []
        for sample in self.samples:
            results += (made := sample.results([next(given) for _ in sample.inputs]))
            self.counts.append(len(made))
        return results


class _Net(torch.nn.Module):
    def __init__(self, together):
        super().__init__()
        # The capture cannot see into this wrapper, and so does not take the samples for the model's state.
        self.run = lru_cache(0)(together.run)

    def forward(self, tensors):
        return self.run(list(tensors.values()))


def check(samples, compiled=False):
    """Give each its verdict."""
    size = _BATCH
    while samples:
        together = _Together(batch := samples[:size])
        feeds = {f"tensors.x{n}": x.numpy() for n, x in enumerate(x for each in batch for x in each.inputs)}
        feeds["tensors.spare"] = np.zeros(1, np.float32)
        inputs = [Tensor(name, x.dtype.name, x.shape) for name, x in feeds.items()]
        try:
            with pytorch.opened(Recipe(model="live"), _Net(together)) as network:
                capture = captured(Request(Call(network, list(feeds), {}), inputs, [], {}), Findings())
        except Refused as refusal:
            done = min(len(together.counts), len(batch) - 1)
            if done and len(together.counts) == len(batch):  # it came at the end, so any of them may be the cause
                for each in batch:
                    check([each], compiled)
            else:
                batch[done].refuse(refusal)
                check(batch[:done], compiled)
            samples, size = samples[done + 1 :], 1  # the next are likely to be refused too
            continue
        handles = iter(capture.outputs)
        _run(
            capture,
            inputs,
            feeds,
            [(x, list(islice(handles, n))) for x, n in zip(batch, together.counts, strict=False)],
            compiled,
        )
        samples, size = samples[size:], min(4 * size, _BATCH)


def _run(capture, inputs, feeds, parts, compiled):
    """`parts` are samples, each with its outputs. If they fail together, they are tried in halves."""
    outputs = [handle for _, handles in parts for handle in handles]
    try:
        names = [f"y{n}" for n in range(len(outputs))]
        model = translated(replace(capture, outputs=outputs), inputs, names)
        results = {"ONNX Runtime": _in_onnx_runtime(model, feeds) if names else []}
        results |= {"the library": _in_library(model, feeds)} if compiled and names else {}
    except (Refused, Exception) as failure:
        if len(parts) > 1:
            for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
                _run(capture, inputs, feeds, half, compiled)
        elif isinstance(failure, Refused | DeploykitError):
            parts[0][0].refuse(failure)
        else:  # the export would stop too, but without naming the user's line
            parts[0][0].verdict, parts[0][0].cause = "failed", f"{type(failure).__name__}: {failure}"[:300]
        return
    for where, got in results.items():
        rest = iter(got)
        for sample, handles in parts:
            own = list(islice(rest, len(handles)))
            if sample.verdict != "wrong":
                sample.judge(own, where)


def _in_onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, feeds)


def _in_library(model, feeds):
    from deploykit.passes.pipeline import run_passes
    from tests.compiler.running import artifact, run

    names = [value.name for value in model.graph.outputs]
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses() or value.name == "tensors.spare"]
    run_passes(model)
    (results,) = run(artifact(ir.to_proto(model)), [{value.name: feeds[value.name] for value in model.graph.inputs}])
    return [results[name] for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="as op_db has them (default: all)")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--most", type=int, help="samples of each operator and type, picked by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("-v", "--verbose", action="store_true")
    torch.fx.config.do_not_emit_stack_traces = True  # they take a quarter of the time
    options, total = parser.parse_args(), Counter()
    for name in options.names or operators():
        check(samples := samples_of(name, options.dtype or DTYPES, options.most, options.seed), options.compiled)
        total += (counts := Counter(sample.verdict for sample in samples))
        print(name, dict(counts), flush=True)
        shown = {"wrong", "failed", *["refused"] * options.verbose}
        for sample in {(x.verdict, x.dtype): x for x in samples if x.verdict in shown}.values():
            print("   ", sample, flush=True)
    print(dict(total))
    sys.exit(bool(total["wrong"] + total["failed"]))


if __name__ == "__main__":
    main()
