"""A model's C API, as the templates see it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import jinja2
import numpy as np

from deploykit import __version__, samples
from deploykit.artifact import binding
from deploykit.artifact.manifest import ManifestInterface, StateMember
from deploykit.artifact.names import comment, identifiers
from deploykit.artifact.text_tables import EncoderTables, Strings
from deploykit.compiler.compiled import Compiled, SizeInfo, StateInfo, TensorInfo, c_type
from deploykit.machines import Target
from deploykit.machines.systems.base import SHARED_TEMPLATES, System
from deploykit.support.units import shape_text
from deploykit.symbolic.dims import round_up

WORKSPACE_ALIGNMENT = 64
LARGEST_STATIC_ARRAY = 1 << 31  # past this, a program no longer links


@dataclass(frozen=True)
class CTensor:
    identifier: str
    info: TensorInfo | StateMember

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.info.dtype)

    @property
    def c_type(self) -> str:
        return c_type(self.info.dtype)

    @property
    def count(self) -> int | None:
        """Its elements, unless that depends on a dynamic dimension."""
        fixed = [dim for dim in self.info.shape if isinstance(dim, int)]
        return math.prod(fixed) if len(fixed) == len(self.info.shape) else None

    @property
    def summary(self) -> str:
        return comment(f"{self.info.name!r}: {self.info.dtype} {shape_text(self.info.shape)}")


class Api:
    def __init__(self, compiled: Compiled, target: Target, name: str, npu: bool, stream: str | None) -> None:
        self.compiled, self.target, self.name, self.npu = compiled, target, name, npu
        self.threaded = compiled.threads > 1
        signature = compiled.signature

        members, self.state_bytes = _state_struct(signature.states)
        calls = samples.Interface.of_compiled(signature, stream)
        time_axes = {output.name: axis for output in calls.outputs if (axis := calls.time_axis(output)) is not None}
        self.interface = ManifestInterface(
            sizes=signature.sizes,
            inputs=signature.inputs,
            outputs=signature.outputs,
            states=tuple(members),
            stream=stream,
            delay=signature.delay,
            least_length=signature.least_length,
            time_axes=time_axes if stream else None,
            token_count=signature.token_count,
            sample_rate=signature.sample_rate,
            text=signature.text,
            columns=signature.columns,
        )

        size_names = identifiers("n", (size.name for size in signature.sizes))
        self.sizes: dict[str, SizeInfo] = dict(zip(size_names, signature.sizes, strict=True))
        # The size that is 0 in a flush, if the model has one.
        self.flushed = next((n for n, size in self.sizes.items() if calls.flushes and size.name == stream), None)
        self.inputs = _tensors("in", signature.inputs)
        self.outputs = _tensors("out", signature.outputs)
        self.states = _tensors("state", members)
        self.tokenizer = calls.text.tokenizer
        self.labels = Strings.of(calls.text.labels) if calls.text.labels else None
        self.varies = any(output.varies for output in signature.outputs)
        self.has_shapes = self.varies or any(output.count is None for output in self.outputs)
        self.dim_count = sum(len(output.shape) for output in signature.outputs)
        self.entry = f"{name}_step" if members else f"{name}_run"
        self.workspace_head = binding.NPU_HANDLE_BYTES if npu else 0
        self.workspace_extra = self.workspace_head + WORKSPACE_ALIGNMENT
        self.workspace_limit = compiled.workspace_limit + self.workspace_extra
        self.workspace_is_unusable = bool(compiled.unlimited) and self.workspace_limit >= LARGEST_STATIC_ARRAY
        self.libraries = ["m", "dl"] if npu else ["m"]
        self.statuses = [
            (code, text + target.instructions.cpu_check.other_cause if code == "UNSUPPORTED_CPU" else text)
            for code, text in binding.STATUSES
            if npu or "NPU" not in code
        ]

    @property
    def parameters(self) -> list[str]:
        """Of the run or step function."""
        return self._parameters(list(self.sizes), self.inputs)

    @property
    def text_input(self) -> CTensor:
        return next(tensor for tensor in self.inputs if self.tokenizer and tensor.info.name == self.tokenizer.input)

    @property
    def encoder_tables(self) -> EncoderTables | None:
        return EncoderTables(self.tokenizer) if self.tokenizer else None

    @property
    def flush_sizes(self) -> list[str]:
        return [identifier for identifier in self.sizes if identifier != self.flushed]

    @property
    def flush_inputs(self) -> list[CTensor]:
        return [tensor for tensor in self.inputs if self.interface.stream not in tensor.info.shape]

    @property
    def flush_parameters(self) -> list[str]:
        return self._parameters(self.flush_sizes, self.flush_inputs)

    def least(self, identifier: str) -> int:
        """Of a size in a call of the run or step function."""
        return 1 if identifier == self.flushed else self.sizes[identifier].least

    def _parameters(self, sizes: Sequence[str], inputs: Sequence[CTensor]) -> list[str]:
        return [
            *([f"{self.name}_state *state"] if self.states else []),
            "void *workspace",
            "size_t workspace_size",
            *([f"{self.name}_parallel_for *parallel_for", "void *pool"] if self.threaded else []),
            *(f"int64_t {identifier}" for identifier in sizes),
            *(f"const {tensor.c_type} *{tensor.identifier}" for tensor in inputs),
            *(f"{tensor.c_type} *{tensor.identifier}" for tensor in self.outputs),
            *([f"{self.name}_shapes *shapes"] if self.varies else []),
        ]

    @property
    def size_parameters(self) -> list[str]:
        return [f"int64_t {identifier}" for identifier in self.sizes]

    def size_index(self, name: str) -> int:
        return [size.name for size in self.sizes.values()].index(name)

    def planned_shape(self, tensor: CTensor) -> str:
        """As an array in C, where NAME_plan has `sizes` and `dims`."""
        if tensor in self.outputs:
            return f"dims + {sum(len(each.info.shape) for each in self.outputs[: self.outputs.index(tensor)])}"
        extents = (f"sizes[{self.size_index(n)}]" if isinstance(n, str) else str(n) for n in tensor.info.shape)
        return f"(const int64_t[]){{{', '.join(extents)}}}"

    def shapes_for(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """Each input's shape, and the shape that each output needs room for."""
        named = {size.name: value for size, value in zip(self.sizes.values(), sizes, strict=True)}
        inputs = [tuple(named[n] if isinstance(n, str) else n for n in tensor.info.shape) for tensor in self.inputs]
        dims = iter(self.compiled.capacities_for(sizes))
        return [*inputs, *(tuple(islice(dims, len(tensor.info.shape))) for tensor in self.outputs)]

    def render(self, template: str, **more: object) -> str:
        system = self.target.system
        shared = {"api": self, "system": system, "name": self.name, "NAME": self.name.upper(), "version": __version__}
        return _templates(system).get_template(f"{template}.j2").render(shared | more)


def _state_struct(states: Sequence[StateInfo]) -> tuple[list[StateMember], int]:
    """Its members and its size, as C lays it out."""
    members, end = [], 0
    for state in states:
        first = state.first
        offset, dtype = round_up(end, first.itemsize), first.dtype.name
        members.append(StateMember(name=state.name, output=state.output, dtype=dtype, shape=first.shape, offset=offset))
        end = offset + max(first.nbytes, first.itemsize)  # C has no empty arrays
    return members, round_up(end, max((state.first.itemsize for state in states), default=1))


def _tensors(prefix: str, infos: Sequence[TensorInfo | StateMember]) -> list[CTensor]:
    return list(map(CTensor, identifiers(prefix, (info.name for info in infos)), infos))


@cache
def _templates(system: System) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*system.templates, SHARED_TEMPLATES, Path(__file__).parent / "templates"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(comment=comment, c_string=json.dumps, product=math.prod)
    return templates
