"""Hold the capture and its translation to PyTorch's own samples of each operator: right or refused, never wrong.

python -m tests.frontends.pytorch.op_db                      # every operator, in ONNX Runtime
python -m tests.frontends.pytorch.op_db max fft.rfft -v      # these, with each refusal
python -m tests.frontends.pytorch.op_db --compiled --most 2  # in the compiled library too
python -m tests.frontends.pytorch.op_db --special --seed 1   # with NaN, infinities, ties and the types' ends mixed in
"""

import argparse
import math
import random
import re
import sys
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import chain, cycle, islice
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from deploykit.errors import DeploykitError
from deploykit.frontends import pytorch
from deploykit.frontends.pytorch import user_code
from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.capture.exporting import Request, captured
from deploykit.frontends.pytorch.capture.tracing.findings import Findings, Refused
from deploykit.frontends.pytorch.translation import translated
from deploykit.graph.corrections import corrected
from deploykit.recipe import Recipe
from deploykit.samples import Tensor

DTYPES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64")
# Their results are unspecified, or are of types that deploykit does not take.
UNSPECIFIED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
UNSPECIFIED |= {"resize_as_", "to_sparse", "half", "bfloat16", "chalf"}
# PyTorch does not say which position they give for equal values. The compiler refuses a pool's.
ANY_OF_EQUALS = re.compile("topk|kthvalue|median|max_pool")
# These need sorted values or positions, cost PyTorch memory or steps in proportion to a value, or are for training.
NOT_SPECIAL = re.compile("bucketize|searchsorted|grid_sample|bincount|one_hot|polynomial|backward|margin_loss")
SPREADING = re.compile("fft|stft|interpolate|upsample|conv_transpose")  # how far a NaN reaches is left open
TO_INTEGERS = {"byte", "char", "short", "int", "long"}  # of a float beyond int32, PyTorch gives what the processor does
DIVIDING = re.compile("div|mod|remainder|gcd|lcm")  # the lowest integer over -1 ends PyTorch's process
CHOOSING = re.compile("(?<!soft)(max|min)|sort|topk|kthvalue|median|clamp|where")  # they must tell NaN from infinity
# Near their zeros they are a difference of larger numbers, in PyTorch or in ONNX Runtime.
CANCELLING = re.compile(r"\.[cs]?elu|tanhshrink|sinc")
# A sample gets one group of these, since a NaN would hide what the others do.
_SPECIAL = ([math.nan], [math.inf], [-math.inf], [math.nan, math.inf, -math.inf], [0.0, -0.0, 1, 1, -1])
_SPECIAL += ([1e10, -1e10, 1e17, -1e17], [1e-9, -1e-9, 1e-25, -1e-25], [9, -9, 20, -20, 80, -80, 200, -200])
_ELEMENTWISE = ("UnaryUfuncInfo", "BinaryUfuncInfo")
_OTHER_PRECISION = {torch.float32: torch.float64, torch.float64: torch.float32, torch.complex64: torch.complex128}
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
    is_special: bool = False
    verdict: str = ""  # right, refused or wrong
    cause: str = ""

    def __post_init__(self):
        self.leaves, self.structure = tree_flatten(self.arguments, is_leaf=lambda x: isinstance(x, torch.Size))
        tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        reals = [_real(x).detach().contiguous().clone() for x in tensors]
        self.inputs = [x.float() if x.is_floating_point() else x for x in reals]
        # With the inputs' own strides, which some samples set on purpose, it would be another program.
        self.expected = [x.numpy() for x in self.results([x.clone() for x in self.inputs])]
        self.otherwise = self.expected
        if self.is_special:
            with suppress(RuntimeError):
                self.otherwise = [x.numpy() for x in self.results([x.clone() for x in self.inputs], _OTHER_PRECISION)]

    def results(self, tensors, dtypes=MappingProxyType({})):
        given = iter(tensors)
        leaves = [
            _like(dtypes.get(x.dtype, x.dtype), next(given)) if isinstance(x, torch.Tensor) else x for x in self.leaves
        ]
        args, kwargs = tree_unflatten(leaves, self.structure)
        made = _flat(self.op.op(*args, **kwargs))
        return [_real(x) for x in made[: 1 if ANY_OF_EQUALS.search(self.op.name) else None]]

    def judge(self, got, where):
        faults = list(filter(None, map(self._fault, self.expected, self.otherwise, got)))
        faults += [f"{len(got)} results for {len(self.expected)}"] * (len(got) != len(self.expected))
        self.verdict, self.cause = ("wrong", f"in {where}, {faults[0]}") if faults else ("right", "")

    def _fault(self, want, otherwise, got):
        """`otherwise` is PyTorch's result in the other precision. Where they differ, its rounding sets no standard."""
        if want.shape != got.shape:
            return f"the shape {got.shape} for {want.shape}"
        if got.dtype != (np.float32 if want.dtype.kind == "f" else want.dtype):
            return f"the type {got.dtype} for {want.dtype}"
        is_elementwise = type(self.op).__name__ in _ELEMENTWISE and self.dtype != "complex64"
        # A logarithm or a division would magnify the error of a small result.
        is_relative = self.is_special and is_elementwise and not CANCELLING.search(self.op.name)
        is_summed = self.is_special and not is_elementwise and not CHOOSING.search(self.op.name)
        # A sum may lose what its terms' size does.
        scale = max([_size(want, 1e4), *(_size(x.numpy(), np.inf) for x in self.inputs if is_summed)])
        is_wrong = ~_is_close(got, want, 2e-4, 0 if is_relative else scale)
        if otherwise.shape == want.shape:
            is_wrong &= _is_close(otherwise, want, 2e-5, 0 if is_relative else scale)
        if is_summed:  # its order decides between NaN and infinity
            is_wrong &= np.isfinite(got) | np.isfinite(want)
        return f"{got[is_wrong][:4]} for {want[is_wrong][:4]}" if is_wrong.any() else None

    def refuse(self, cause):
        self.verdict, self.cause = "refused", str(cause).rpartition("` ")[2]

    def __str__(self):
        shown = [f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = tree_unflatten(shown, self.structure)
        return f"{self.verdict} {self.op.full_name} {self.dtype} {args} {kwargs or ''}: {self.cause}"


def _real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _like(dtype, given):
    if dtype.is_complex:
        return torch.view_as_complex(given.to(dtype.to_real()))
    return given.to(dtype) if dtype in _OTHER_PRECISION else given


def _flat(made):
    if isinstance(made, list | tuple):
        return [x for item in made for x in _flat(item)]
    return [made if hasattr(made, "dtype") else torch.tensor(made)]


def _size(x, below):
    sizes = np.abs(x.astype(np.float64))
    return sizes.max(where=sizes < below, initial=1)


def _is_close(got, want, tolerance, scale):
    if want.dtype.kind != "f":
        return np.asarray(want == got)
    with np.errstate(all="ignore"):
        got, want = got.astype(np.float32), want.astype(np.float32)
        return np.asarray(np.isclose(got, want, tolerance, max(tolerance * scale / 10, 1e-37), equal_nan=True))


def _special_values(op, dtype):
    """In groups."""
    if dtype.is_floating_point or dtype.is_complex:
        most = 2**31 if op.name in TO_INTEGERS else math.inf if SPREADING.search(op.name) else None
        return [x for x in _SPECIAL if not most or np.abs(x).max() < most]
    if dtype == torch.bool:
        return [[False], [True]]
    limits = torch.iinfo(dtype)
    lowest = limits.min + bool(DIVIDING.search(op.name))
    negative = [-1, -2, -7, limits.min // 2, lowest] if limits.min else [128]
    return [[1, 2, 7, 64], [limits.max // 3, limits.max - 1, limits.max], negative]


def _awkward(op, dtype):
    """PyTorch's samples are small numbers. These are the ends of the type, each with each."""
    if dtype.is_complex:
        return []
    others = [0.1, 0.5, -2.5, 4, *[1e25, -1e37] * (op.name not in TO_INTEGERS)] if dtype.is_floating_point else []
    x = torch.tensor([*chain(*_special_values(op, dtype)), *others], dtype=dtype)
    return dict(zip(_ELEMENTWISE, [[((x,), {})], [((x[:, None], x), {})]], strict=True)).get(type(op).__name__, [])


def _sprinkled(op, arguments, dtype, choices):
    """Integers after the first tensor are left alone, since they are mostly indices."""
    (first, *others), kwargs = arguments
    values = torch.tensor(choices.choice(_special_values(op, dtype)), dtype=dtype)

    def sprinkled(x):
        if x.dtype != dtype or x.layout != torch.strided:
            return x
        is_chosen = torch.rand(x.shape) < choices.choice([0.1, 0.3, 0.9])
        return torch.where(is_chosen, values[torch.randint(len(values), x.shape)], x)

    others = tree_map_only(torch.Tensor, sprinkled, others) if dtype.is_floating_point else others
    return (tree_map_only(torch.Tensor, sprinkled, first), *others), kwargs


def samples_of(name, dtypes=DTYPES, most=None, seed=0, special=False):
    """For each type, up to `most` of those that PyTorch itself can run."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return [sample for dtype in dtypes for sample in _samples(operators()[name], dtype, most, seed, special)]


def _samples(op, dtype, most, seed, special):
    torch.manual_seed(seed)
    kind, choices, chosen = getattr(torch, dtype), random.Random(f"{op.full_name} {seed}"), []
    if kind not in op.supported_dtypes("cpu") or (special and NOT_SPECIAL.search(op.name)):
        return []
    given = [((x.input, *x.args), x.kwargs) for x in islice(op.sample_inputs("cpu", kind, set_seed=False), 2000)]
    random.Random(seed).shuffle(given)
    if special:  # a sample may come several times, with other values
        mixed = [_sprinkled(op, x, kind, choices) for x in islice(cycle(given), most or len(given))]
        given = [*_awkward(op, kind), *mixed]
    for arguments in given[:most]:
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if all(x.layout == torch.strided for x in tensors) and sum(x.numel() for x in tensors) <= _LARGEST:
            with suppress(RuntimeError, TypeError, ValueError, IndexError):
                chosen.append(Sample(op, dtype, arguments, special))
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


def check(samples, compiled=None):
    """Give each its verdict. `compiled` is a target, whose library is then run too."""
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
        results |= {"the library": _in_library(model, feeds, compiled)} if compiled and names else {}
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
    model = corrected(model)
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, feeds)


def _in_library(model, feeds, target):
    from deploykit.passes.pipeline import run_passes
    from tests.compiler.running import artifact, run

    names = [value.name for value in model.graph.outputs]
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses() or value.name == "tensors.spare"]
    run_passes(model)
    call = {value.name: feeds[value.name] for value in model.graph.inputs}
    (results,) = run(artifact(ir.to_proto(model), target), [call])
    return [results[name] for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="as op_db has them (default: all)")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--most", type=int, help="samples of each operator and type, picked by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compiled", nargs="?", const="host", metavar="TARGET")
    parser.add_argument("--special", action="store_true")
    parser.add_argument("-v", "--verbose", action="store_true")
    torch.fx.config.do_not_emit_stack_traces = True  # they take a quarter of the time
    options, total = parser.parse_args(), Counter()
    for name in options.names or operators():
        samples = samples_of(name, options.dtype or DTYPES, options.most, options.seed, options.special)
        check(samples, options.compiled)
        total += (counts := Counter(sample.verdict for sample in samples))
        print(name, dict(counts), flush=True)
        shown = {"wrong", "failed", *["refused"] * options.verbose}
        for sample in {(x.verdict, x.dtype): x for x in samples if x.verdict in shown}.values():
            print("   ", sample, flush=True)
    print(dict(total))
    sys.exit(bool(total["wrong"] + total["failed"]))


if __name__ == "__main__":
    main()
