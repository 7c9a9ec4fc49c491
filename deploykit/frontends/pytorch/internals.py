"""Every private name of PyTorch's that deploykit uses, so that a new release has one file to be checked against."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensor, fake_impls
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import register_pytree_node, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "FakeTensor",
    "TorchDispatchMode",
    "register_pytree_node",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

ASSERTIONS = torch._check, torch._assert
_FAKE, _CPU = torch._C._TorchDispatchModeKey.FAKE, torch.device("cpu")
_BEFORE_DISPATCH = torch._C.DispatchKeySet(torch._C.DispatchKey.PreDispatch)
_IS_OLDER = torch.__version__ < "2.13"
# Older releases may reject an argument that stands for a list without asking its `__torch_function__`.
TAKES_ONLY_REAL_LISTS = _IS_OLDER
_CHOOSE_STRIDES = ("are_strides_like_channels_last", "should_swap", "_reshape_view_helper_core_alg")
_LAY_OUT = ("_output_from_cache_entry", *(_CHOOSE_STRIDES if _IS_OLDER else ()))


def is_traced(value: Any) -> bool:
    """Whether it is one of torch.export's tensors, which have no values."""
    return isinstance(value, FakeTensor)


def storage_of(tensor: torch.Tensor) -> int:
    """The same for tensors that share their memory."""
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata)


def layout_of(tensor: torch.Tensor) -> list[tuple[Any, Any]]:
    """The size and the stride of each axis."""
    with torch._C.DisableTorchFunction():
        return list(zip(tensor.shape, tensor.stride(), strict=True))


def set_grad_enabled(mode: bool) -> None:
    """Unseen by torch.export, which would move what follows into a graph of its own."""
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(mode)


def is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def schema_of(operator: Any) -> Any:
    """None for what is no ATen operator."""
    return getattr(operator, "_schema", None)


def decomposition_of(operator: Any) -> Callable[..., Any]:
    """The operator's own, if it has one: the table's may take other parameters, as that of `nll_loss` does."""
    if operator._can_decompose():
        return operator.decompose
    return torch._decomp.decomposition_table.get(operator, operator.decompose)


def out_of_place(operator: Any) -> Any:
    """`frac` for `frac_`."""
    return getattr(getattr(torch.ops.aten, operator._opname.removesuffix("_")), operator._overloadname)


def record_directly(operator: Any, number: int, operands: list[torch.Tensor], forms: Any) -> list[torch.Tensor]:
    """Add `operator(number, operands)` to the program, and give new tensors of those shapes and types as its results.

    Calling it would take four times as long.
    """
    tracer, fake_mode = proxy_tensor.get_proxy_mode().tracer, torch._C._get_dispatch_mode(_FAKE)
    nodes = [proxy_tensor.get_proxy_slot(x, tracer).proxy.node for x in operands]
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._ExcludeDispatchKeyGuard(_BEFORE_DISPATCH),
    ):
        proxy = tracer.proxy(tracer.create_node("call_function", operator, (number, nodes), {}))
        results = [
            FakeTensor(fake_mode, torch.empty(shape, dtype=dtype, device="meta"), _CPU) for shape, dtype in forms
        ]
        return proxy_tensor.track_tensor_tree(results, proxy, constant=None, tracer=tracer)


def new_symbol(tensor: torch.Tensor) -> Any:
    """`item`, which would otherwise give its earlier answer, though that may belong to another branch."""
    tensor.item_memo = None
    return torch.ops.aten.item(tensor)


@contextmanager
def reads_as_numbers(operands: list[Any]) -> Iterator[list[torch.Tensor]]:
    """Afterwards the list has the tensors whose value PyTorch took for a number. An error is then dropped."""
    scalars = [x for x in operands if isinstance(x, FakeTensor) and all(map(is_one, x.shape))]
    read: list[torch.Tensor] = []
    for tensor in scalars:
        tensor.item_memo = None
    try:
        yield read
    except Exception:
        if all(x.item_memo is None for x in scalars):
            raise
    read += [x for x in scalars if x.item_memo is not None]


@contextmanager
def without_bookkeeping() -> Iterator[None]:
    """Stack traces, strides and assertions that nothing reads would take a third of a capture's time."""
    with (
        patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True),
        patch.object(proxy_tensor, "_extract_tensor_metadata", lambda *args, **kwargs: None, create=True),
        torch._dynamo.config.patch(do_not_emit_runtime_asserts=True),
    ):
        yield


def around_hooks(module: torch.nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """If the module has hooks, `wrapper(call, ...)` takes each call, and `call` runs them and `forward`."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return nullcontext()
    return patch.object(module, "_call_impl", partial(wrapper, module._call_impl))


def buffers_of(module: torch.nn.Module) -> Any:
    """Its own, with those that are None."""
    return module._buffers


def hooks_of(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those that run before its `forward`, and those that run after it."""
    return vars(module).get("_forward_pre_hooks", {}), vars(module).get("_forward_hooks", {})


def hooks_of_all_modules() -> tuple[dict[int, Any], dict[int, Any]]:
    return torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks


def script_attributes(module: Any) -> dict[str, Any]:
    """What a TorchScript module holds beside its parameters and layers."""
    names = module._concrete_type.get_attributes().keys() - set(module._parameters.keys())
    return {name: getattr(module, name) for name in sorted(names)}


def without_causal_guesses() -> AbstractContextManager[Any]:
    """A transformer reads its mask's values only to pick a quicker kernel."""
    module = torch.nn.modules.transformer
    return patch.object(module, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: is_causal is True)


@contextmanager
def with_true_division() -> Iterator[None]:
    """Older releases have a shortcut for dynamic shapes that takes the quotient of two integers for an integer."""
    with patch.dict(shortcuts := fake_impls.get_fast_op_impls()):
        if _IS_OLDER:
            del shortcuts[torch.ops.aten.div.Tensor]
        yield


def declare_nonnegative(size: torch.SymInt) -> None:
    size.node.shape_env.constrain_symbol_range(size.node.expr, compiler_min=0, compiler_max=2**63)


def static_value(node: Any) -> Any:
    """What PyTorch can tell of a symbolic number from the ranges of its symbols, or None."""
    return node.shape_env._maybe_evaluate_static(node.expr)


def is_sizing_memory() -> bool:
    """Whether PyTorch is laying out a tensor, as it does for its cache, and so asks nothing about the operator."""
    return _is_inside(*_LAY_OUT)


def _is_inside(*functions: str) -> bool:
    return any(frame.f_code.co_name in functions for frame, _ in walk_stack(sys._getframe()))


def _needs_a_result(node: Any) -> bool:
    """Older releases ask whether a convolution's result has a length, where newer ones require it."""
    is_unknown_bound = node.hint is None and getattr(node.expr, "rel_op", None) == ">"
    return _IS_OLDER and is_unknown_bound and _is_inside("calc_conv_nd_return_shape")


def _oblivious_answer(node: Any) -> bool | None:
    """Older releases ask "size-obliviously" where newer ones offer an answer to go on with. This is that answer."""
    formula = node.expr
    if node.hint is not None or not formula.is_Relational:
        return None
    if formula.rel_op in ("==", "!=") and {0, 1} & set(formula.args):
        return bool(formula.rel_op == "!=")
    return False if _is_inside("should_swap") else None  # it orders strides


@contextmanager
def answering(evaluate: Callable[[Any, Any], Any], expect: Callable[[Any], bool]) -> Iterator[None]:
    """Take over the two ways in which PyTorch makes a guard, so that it records none and learns nothing from any.

    `evaluate` gets a number's node, and a value that PyTorch says is always right to go on with, or None. `expect` gets
    the node of a condition that an operator needs. NotImplemented leaves either to PyTorch.
    """
    own_evaluate, own_expect = ShapeEnv.evaluate_sym_node, SymNode.expect_true

    def evaluate_sym_node(env: Any, node: Any, size_oblivious: bool = False, fallback_value: Any = None) -> Any:
        if _needs_a_result(node):
            return expect_true(node, "", 0)
        value = evaluate(node, _oblivious_answer(node) if size_oblivious else fallback_value)
        return own_evaluate(env, node, size_oblivious, fallback_value) if value is NotImplemented else value

    def expect_true(node: Any, file: str, line: int) -> bool:
        holds = expect(node)
        return own_expect(node, file, line) if holds is NotImplemented else holds

    with (
        patch.object(ShapeEnv, "evaluate_sym_node", evaluate_sym_node),
        patch.object(SymNode, "expect_true", expect_true),
    ):
        yield
