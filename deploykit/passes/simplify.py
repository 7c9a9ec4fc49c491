"""Run onnxsim, and keep it from unrolling loops, inventing operators, or folding states and huge constants."""

import math

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from deploykit.errors import DeploykitError, stage
from deploykit.graph import onnxsim_call
from deploykit.graph.build import Builder, make_names_unique
from deploykit.graph.edit import subgraphs
from deploykit.graph.files import MAX_BYTES
from deploykit.graph.shapes import forget_shapes, with_inferred_shapes
from deploykit.passes.base import graph_pass
from deploykit.passes.invariants import has_constants_as_initializers, has_only_standard_operators
from deploykit.support import isolation

# A node that makes much out of little, such as a Range or a broadcast, is folded only up to this size.
MAX_FOLDED_BYTES = 1 << 20
_UNTOUCHED = "deploykit.untouched"  # onnxsim leaves the operators of other domains alone
_SKIPPED_PASSES = [
    "eliminate_loop_with_const_trip_count",
    "eliminate_nop_reduce",  # it aborts where a branch reads the result
    "eliminate_nop_softmax",  # it makes 1 of a lone NaN
    # These write com.microsoft operators, or ones of a later opset.
    "fuse_attention",
    "fuse_gelu",
    "fuse_gqa",
    "fuse_rms_norm",
    "fuse_rope",
    # These only suit other back ends, or hide the sizes and layers that later stages look for.
    "eliminate_reshape_around_elementwise",
    "fuse_concat_into_reshape",
    "fuse_lp_normalization",
    "fuse_matmul_add_bias_into_gemm_batched",
    "fuse_matmul_into_conv",
    "fuse_qkv",
    "fuse_reshape_family",
    "rewrite_arg_reduce_select_last_index",
    "rewrite_bool_where",
]
# These fail where a branch or a loop reads what they make.
_FRAGILE_PASSES = ["fuse_consecutive_mul", "fuse_consecutive_reduce", "fuse_matmul_add_bias_into_gemm"]


@graph_pass(needs=[has_only_standard_operators], ensures=[has_constants_as_initializers])
def simplify(model: ir.Model) -> ir.Model:
    """An `If` whose condition is constant gives way to its branch."""
    firsts = {str(value.name): value.const_value for value in model.graph.inputs if value.const_value is not None}
    for name in firsts:
        model.graph.initializers.pop(name).const_value = None
    _hoist_constants(model)
    model = with_inferred_shapes(model)
    _shield_large_constants(model)
    forget_shapes(model)
    # Python rounds after each product, so `n * 0.1 * 10` is not `n`.
    has_doubles = any(value.dtype == ir.DataType.DOUBLE for value in model.graph.initializers.values())
    skipped = [*_SKIPPED_PASSES, "fuse_consecutive_mul"] if has_doubles else _SKIPPED_PASSES

    with stage("simplifying the graph with onnxsim, which --no-simplify skips"):
        given = ir.to_proto(model).SerializeToString()
        try:
            made = isolation.call(onnxsim_call.simplify, given, skipped, MAX_FOLDED_BYTES)
        except RuntimeError:
            made = isolation.call(onnxsim_call.simplify, given, skipped + _FRAGILE_PASSES, MAX_FOLDED_BYTES)
        result = ir.from_proto(onnx.ModelProto.FromString(made))

    for node in result.graph.all_nodes():
        node.domain = node.domain.removeprefix(_UNTOUCHED)
    result.opset_imports.clear()
    result.opset_imports[""] = model.opset_imports[""]
    _hoist_constants(result)
    for value in result.graph.inputs:
        if value.name in firsts:
            value.const_value = firsts[value.name]
            result.graph.register_initializer(value)
    return result


def _hoist_constants(model: ir.Model) -> None:
    """Move constants, and the work on them alone, to the main graph. Only there does onnxsim fold."""
    main = model.graph
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for graph in list(main.subgraphs()):  # a result that is itself a constant needs a node, to stay behind
        results = list(graph.outputs)
        graph.outputs.clear()
        Builder(graph).finish(*results)
    make_names_unique(main)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    constants = set(main.initializers.values())
    for owner in list(main):
        for node in [owner, *(node for graph in subgraphs(owner) for node in graph.all_nodes())]:
            if not _is_constant(node, constants):
                continue
            if node is not owner:
                if any(value.is_graph_output() for value in node.outputs):
                    continue
                assert node.graph is not None
                node.graph.remove(node)
                main.insert_before(owner, node)
            constants.update(node.outputs)


def _shield_large_constants(model: ir.Model) -> None:
    constants = set(model.graph.initializers.values())
    for node in model.graph:
        made = sum(map(_bytes, node.outputs))
        if made > MAX_BYTES:
            raise DeploykitError(
                f"node {node.name!r} makes a tensor of {made >> 20:,} MiB, and the limit is {MAX_BYTES >> 20:,}. "
                "Use smaller sizes."
            )
        if _is_constant(node, constants) or (node.op_type == "Shape" and _bytes(node.inputs[0])):
            if made > max(MAX_FOLDED_BYTES, 8 * sum(map(_bytes, node.inputs))):
                node.domain = _UNTOUCHED
                model.opset_imports[_UNTOUCHED] = 1
            else:
                constants.update(node.outputs)


def _is_constant(node: ir.Node, constants: set[ir.Value]) -> bool:
    return not subgraphs(node) and all(value is None or value in constants for value in node.inputs)


def _bytes(value: ir.Value | None) -> int:
    """Zero unless the size is known and fixed."""
    if value is None or value.shape is None or not value.shape.is_static() or value.dtype in (None, ir.DataType.STRING):
        return 0
    assert value.dtype is not None
    return math.ceil(math.prod(value.shape.numpy()) * value.dtype.itemsize)
