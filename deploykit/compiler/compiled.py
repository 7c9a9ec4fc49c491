"""What the compiler hands back.

The driver is C99 that defines three functions. It trusts its arguments: the artifact's API checks them first.

    uint64_t NAME_core_workspace(const int64_t *sizes);
    void NAME_core_capacity(const int64_t *sizes, int64_t *dims);
    int NAME_core_run(const int64_t *sizes, void *const *tensors, void *workspace, int64_t *dims,
                      const dk_host *host);

`sizes` follows `Signature.sizes`. `tensors` holds the inputs, then the outputs, then the states, each dense and
row-major. States are updated in place, and only by a call that succeeds. `workspace` is aligned to 64 bytes.
`dims` receives every output's dimensions, one output after another: the largest possible from `capacity`, the
actual ones from `run`. The result is 0 or a `Fault`. `run` flushes denormals, and restores the caller's mode.

    typedef struct {
        void (*parallel_for)(void *pool, int count, void (*task)(void *context, int index), void *context);
        void *pool;
        int (*external)(void *device, int region, void *const *tensors);
        void *device;
        int cpu_level;
    } dk_host;

A null `host` or `parallel_for` runs the tasks in turn. `external` answers `deploykit.External` nodes, and a result
other than 0 ends the call with that status. A `cpu_level` from 2 up chooses among the target's `faster_isas`.

Each kernel call is written `DK_KERNEL(site, multiply_adds, bytes, call)`. Define that macro first to profile them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from deploykit.samples.text import Text


def c_type(dtype: str) -> str:
    return {"bool": "uint8_t", "float32": "float", "float64": "double"}.get(dtype, f"{dtype}_t")


class Fault(IntEnum):
    SIZE = 1  # the dynamic dimensions do not fit the model or each other
    INDEX = 2  # a token, index or sequence length is out of range
    LIMIT = 3  # a loop or a computed size passed its stated maximum


@dataclass(frozen=True)
class SizeInfo:
    name: str
    least: int
    limit: int


@dataclass(frozen=True)
class TensorInfo:
    """A dimension is a number, the name of a size or, in an output, a formula for people to read."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    # Whether only running the model tells this output's shape. `shape` then holds its bounds.
    varies: bool = False
    takes_nan: bool = False  # whether this input may mark a missing reading with NaN


@dataclass(frozen=True)
class StateInfo:
    name: str
    output: str
    first: np.ndarray


@dataclass(frozen=True)
class Signature:
    sizes: tuple[SizeInfo, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    states: tuple[StateInfo, ...]
    # As `Metadata` has them.
    sample_rate: int | None = None
    token_count: str | None = None
    delay: int = 0
    least_length: int = 1
    text: Text | None = None
    columns: dict[str, tuple[str, ...]] | None = None


@dataclass(frozen=True)
class SiteInfo:
    """One kernel call in the driver."""

    node: str
    kind: str  # dense, recurrence, map, …
    precision: str  # a name in `formats.FORMATS`
    weight_bytes: int


@dataclass(frozen=True)
class BufferInfo:
    """One entry of the memory plan. Offsets and sizes that depend on dynamic dimensions are formulas."""

    name: str
    offset: int | str
    size: int | str


@dataclass(frozen=True)
class HeldTensor:
    description: str  # for a message
    bytes: int  # with every size at its limit


@dataclass(frozen=True)
class Compiled:
    signature: Signature
    driver: str  # C, which reads `extern const uint64_t NAME_weights[]`, aligned to 64 bytes
    assembly: str  # the kernels, as hidden symbols that start with NAME; C for a target that ships source
    faster_assembly: Mapping[str, str]  # the same for each of the target's `faster_isas`
    weights: bytes
    workspace_formula: str
    workspace_limit: int  # bytes, with every size at its limit
    workspace_for: Callable[[Sequence[int]], int]  # bytes, given each size
    capacities_for: Callable[[Sequence[int]], list[int]]  # as NAME_core_capacity gives them
    unlimited: tuple[str, ...]  # the sizes that the workspace grows with, and that the user gave no limit
    largest_tensor: HeldTensor | None  # in the workspace or the state
    kernel_stack: int  # bytes of stack that the deepest kernel takes
    threads: int  # tasks per `parallel_for`; 1 when it is never called
    sites: tuple[SiteInfo, ...]
    buffers: tuple[BufferInfo, ...]
    second_slice: "Compiled | None" = None  # of a universal library. The workspace and the stack above suit both
