"""The memory plan, on programs that are written by hand or at random."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.compiler.budget import workspace_for
from deploykit.compiler.ir.expr import Buffer, Const, Load
from deploykit.compiler.ir.kernel import Nest, Store
from deploykit.compiler.ir.program import DriverProgram, IfElse, KernelCall, Parallel, Repeat
from deploykit.compiler.lowering import lower
from deploykit.compiler.memory import ALIGNMENT, WorkspaceSlot, largest_buffers, plan_memory
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Symbol, round_up
from tests.compiler.running import parse

LENGTH = Symbol(1, 1000)


def floats(size):
    return Buffer("float32", size)


def call(target, *sources, node=""):
    value = sum((Load(source, 0) for source in sources), Const(1, "float32"))
    return KernelCall(Nest((), (Store(Load(target, 0), value),)), node)


def program(*body, tensors=()):
    return DriverProgram(None, [LENGTH], list(tensors), [], list(body))


def places(plan, length):
    """Each buffer's bytes, laid out as the driver does."""
    found = {buffer: range(place.start, place.start + 4 * buffer.size) for buffer, place in plan.fixed.items()}
    end = plan.fixed_bytes
    for slot in plan.slots:
        found |= {b: range(end, end + 4 * dims.substitute(b.size, {LENGTH: length})) for b in slot.sizes}
        end += round_up(max(dims.substitute(size, {LENGTH: length}) for size in slot.candidates), ALIGNMENT)
    assert end <= plan.most_bytes and all(place.start % ALIGNMENT == 0 for place in found.values())
    assert all(place.stop <= end for place in found.values())
    return found


def random_block(random, written, depth=0):
    """Each call reads buffers that hold something by then, and writes a new one or, as a state, an old one."""
    block, written = [], list(written)
    for _ in range(random.integers(2, 6)):
        kind = random.choice(["call", "call", "call", "repeat", "branch", "parallel"]) if depth < 2 else "call"
        if kind == "call":
            size = int(random.integers(1, 90)) + LENGTH * int(random.choice([0, 0, 1, 7]))
            sources = [written[i] for i in random.integers(len(written), size=2)] if written else []
            target = sources[0] if sources and random.random() < 0.2 else floats(size)
            block.append(call(target, *sources))
            written.append(target)
        elif kind == "branch":
            block.append(IfElse(LENGTH, *(random_block(random, written, depth + 1) for _ in range(2))))
        else:
            loop = Repeat if kind == "repeat" else Parallel
            block.append(loop(Symbol(0, 1), 2, random_block(random, written, depth + 1)))
    return block


def executed(random, block):
    """The calls of one run. Two tasks advance at their own paces."""
    for statement in block:
        match statement:
            case KernelCall():
                yield statement
            case IfElse():
                yield from executed(random, statement.then if random.random() < 0.5 else statement.otherwise)
            case Repeat():
                yield from executed(random, statement.body * 2)
            case Parallel():
                tasks = [list(executed(random, statement.body)) for _ in range(2)]
                while tasks := [task for task in tasks if task]:
                    yield tasks[random.integers(len(tasks))].pop(0)


@pytest.mark.parametrize("length", [1, 30, 1000])
def test_no_buffer_is_overwritten_before_its_last_read(length):
    random = np.random.default_rng(length)
    for _ in range(40):
        body = random_block(random, [])
        where, intact = places(plan_memory(program(*body)), length), set()
        for each in executed(random, body):
            (store,) = each.kernel.stores
            mine = where[store.target.buffer]
            # A kernel reads while it writes, so the write comes first here.
            intact = {b for b in intact if where[b].stop <= mine.start or mine.stop <= where[b].start}
            intact.add(store.target.buffer)
            assert {read.buffer for read in store.value.loads()} <= intact


@pytest.mark.parametrize("size", [160, 16 * LENGTH])
def test_a_chain_of_layers_needs_room_for_two(size):
    chain = [floats(size) for _ in range(9)]
    plan = plan_memory(program(*map(call, chain[1:], chain)))
    assert plan.most_bytes == 2 * 4 * dims.high(size)


def test_the_callers_tensors_and_the_constants_take_no_workspace():
    x, y, table = floats(LENGTH), floats(LENGTH), Buffer("float32", 4, np.ones(4, np.float32))
    assert plan_memory(program(call(y, x, table), tensors=[x, y])).most_bytes == 0


def test_a_slot_lists_only_the_sizes_that_can_be_the_largest():
    sizes = [LENGTH, 2 * LENGTH, LENGTH + 50, 2 * LENGTH, LENGTH + 7]
    assert WorkspaceSlot({floats(size): size for size in sizes}).candidates == [2 * LENGTH, LENGTH + 50]


def test_the_largest_buffers_are_named_by_the_nodes_that_fill_them():
    small, large, last = floats(16), floats(2 * LENGTH), floats(32)
    chain = program(call(small, node="a"), call(large, small, node="b"), call(last, large, node="c"))
    assert largest_buffers(chain, plan_memory(chain)) == [(large, "b", 8000), (last, "c", 128), (small, "a", 64)]


@pytest.mark.parametrize("missing", ["n = Neg(t) rest = Mod(n, k)", "n = Mod(t, k) m = Sub(k, n) rest = Mod(m, k)"])
def test_chunks_that_join_a_run_time_batch_take_the_workspace_of_their_real_size(missing):
    text = f"""g (float[B, T, 8] x) => (float[50, 1, N, 4] y) {{
        t = Shape<start = 1, end = 2>(x) {missing} pads = Concat<axis = 0>(before, rest, after) padded = Pad(x, pads)
        chunks = Reshape(padded, folded) steps = Transpose<perm = [1, 0, 2]>(chunks)
        y = GRU<hidden_size = 4>(steps, W, R) }}"""
    weights = {name: np.random.default_rng(0).random((1, 12, n), np.float32) for name, n in (("W", 8), ("R", 4))}
    model = parse(text, k=[50], before=[0] * 4, after=[0], folded=[-1, 50, 8], **weights)
    program = lower(ir.from_proto(model)).program
    assert workspace_for(plan_memory(program), program, [1, 100]) < 50_000
