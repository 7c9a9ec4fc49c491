"""What runs when the user's code calls something."""

import dataclasses
import inspect
import io
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from enum import EnumType
from functools import partial, singledispatchmethod
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.capture.branching.branches import models_own, raise_unless
from deploykit.frontends.pytorch.capture.branching.lifting import (
    defined,
    for_each_case,
    has_unsure_keys,
    lifted,
    lifted_through_lists,
    lifted_throughout,
    with_keys,
    with_zeros_for_none,
)
from deploykit.frontends.pytorch.capture.library import LIBRARY
from deploykit.frontends.pytorch.capture.python import keys, lists, searching
from deploykit.frontends.pytorch.capture.python.array_functions import applied
from deploykit.frontends.pytorch.capture.python.arrays import as_number
from deploykit.frontends.pytorch.capture.python.iterators import Once, from_early_items, generating, taken
from deploykit.frontends.pytorch.capture.python.objects import (
    as_unchanging,
    assignable,
    formatted,
    is_for_people,
    is_made_anew,
    is_run_time,
    stand_in_if_impure,
)
from deploykit.frontends.pytorch.capture.python.sequences import chained, length, listed
from deploykit.frontends.pytorch.capture.rewriting.following import followed, is_always_followed
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import Choice, Undefined, narrowed, refuse_unordered
from deploykit.frontends.pytorch.capture.values.readings import Reading
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_symbolic
from deploykit.frontends.pytorch.internals import TAKES_ONLY_REAL_LISTS, hooks_of
from deploykit.frontends.pytorch.tables import CONSTANTS, SEQUENCES, is_record_class
from deploykit.frontends.pytorch.user_code import is_users
from deploykit.frontends.pytorch.variables import SYMBOLIC, StandIn

_IN_THE_CALLERS_FRAME = (super, locals, globals, vars, eval, exec)
_ONLY_STORE = (partial, slice)
_RECURRENT = (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell)
_BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)
_COMPUTE = (float, int, round, abs, max, min, sum, sorted, str)
_READ_BUFFERS = (nn.Module.buffers, nn.Module.named_buffers, nn.Module.state_dict, nn.Module.load_state_dict)
_BY_KEY = ("get", "pop", "setdefault")


def callee(function: Any) -> Any:
    if isinstance(function, Choice):
        return lambda *args, **kwargs: for_each_case(function, lambda case: callee(defined(case))(*args, **kwargs))
    if isinstance(function, Reading):
        return function
    if isinstance(function, nn.Module):
        adopt(function)
        return function
    if isinstance(function, torch.jit.ScriptFunction | torch.ScriptMethod):
        from deploykit.frontends.pytorch.capture.script import interpreted  # which calls this in its turn

        return partial(lifted_through_lists, interpreted(function))
    if isinstance(function, EnumType):
        return partial(lifted, _member, function)
    if hasattr(type(function), "cache_info"):
        return partial(_cached, function)
    if isinstance(function, FunctionType) and hasattr(function, "dispatch") and hasattr(function, "registry"):
        return partial(lifted, _dispatched, function)
    if getattr(getattr(function, "register", None), "__func__", None) is singledispatchmethod.register:
        raise refusal("calls a `singledispatchmethod`. Test the type with `isinstance`.")
    if isinstance(function, type) and dataclasses.is_dataclass(function):
        return partial(_with_defaults, function)
    if function is setattr:
        return lambda owner, name, value: lifted(lambda name: setattr(assignable(owner, name), name, value), name)
    if function is dict:
        return _dict
    if isinstance(function, partial):
        return partial(callee(function.func), *function.args, **function.keywords)
    if is_for_people(function):
        return _shown
    if impure := stand_in_if_impure(function):
        return impure
    if id(function) in LIBRARY:
        return partial(_native, function, LIBRARY[id(function)])
    if TAKES_ONLY_REAL_LISTS and _is_torch_operator(function):
        return partial(lifted_through_lists, function)
    if isinstance(function, _BOUND) and (method := _method(function)) is not None:
        return method
    if isinstance(function, FunctionType):
        if function.__code__.co_name in ("decorate_context", "decorate_autocast"):  # torch.no_grad() and its like
            return partial(_in_mode, function)
        if (function.__code__.co_filename, function.__code__.co_name) in recording().findings.stepped:
            return partial(generating, function) if inspect.isgeneratorfunction(function) else followed(function)
        if is_always_followed(function):
            return function
        if is_users(function.__code__.co_filename):
            return followed(function)
    elif isinstance(call := vars(type(function)).get("__call__"), FunctionType):
        return MethodType(callee(call), function)
    return function if _takes_anything(function) else partial(_native, function, function)


def _in_mode(decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of the modes, a model can only tell whether gradients are on."""
    mode = getattr(inspect.getclosurevars(decorated).nonlocals.get("ctx_factory"), "__self__", None)
    with torch.enable_grad() if isinstance(mode, torch.enable_grad) else nullcontext():
        return callee(decorated.__wrapped__)(*args, **kwargs)


def _shown(*args: Any, **kwargs: Any) -> None:
    if isinstance(kwargs.get("file"), io.StringIO):
        raise refusal("prints into a StringIO, whose text the export does not keep. Use the values themselves.")


def _dict(*args: Any, **kwargs: Any) -> Any:
    def made(*sources: Any) -> Any:
        for source in (x for x in sources if type(x) is not dict):
            refuse_unordered(source)
        return dict(*sources, **kwargs)

    return lifted(made, *map(taken, args))


def _member(kind: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(value := as_number(value), SYMBOLIC):
        return kind(value, *args, **kwargs)
    return keys.member(kind, value)


def _cached(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function under `functools.cache`, which must not keep what the capture gives it."""
    current, misses, given = recording(), function.cache_info().misses, leaves((args, kwargs))
    if all(isinstance(x, CONSTANTS) for x in given):
        result = function(*args, **kwargs)
        if function.cache_info().misses > misses:
            current.undoing.callback(function.cache_clear)
    else:
        result = callee(function.__wrapped__)(*args, **kwargs)
    if not is_run_time(given) and not all(map(_is_known, leaves(result))):
        raise refusal("calls a cached function that reads a state. Keep its result in an attribute.")
    return as_unchanging(result, "what a cached function returned. Keep that in an attribute.")


def _is_known(value: Any) -> bool:
    return recording().constants.is_known(value) if isinstance(value, Tensor) else not is_run_time(value)


def _dispatched(function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function under `functools.singledispatch`."""
    return callee(function.dispatch(callee(type)(first)))(first, *args, **kwargs)


def _with_defaults(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A dataclass's own constructor would call its factories unseen, and one may read a clock."""
    fields = [x for x in dataclasses.fields(kind) if x.init and x.default_factory is not dataclasses.MISSING]
    impure = {x.name: stand_in for x in fields if (stand_in := stand_in_if_impure(x.default_factory))}
    given = inspect.signature(kind).bind_partial(*args, **kwargs).arguments if impure else {}
    return kind(*args, **kwargs, **{name: stand_in() for name, stand_in in impure.items() if name not in given})


def _method(function: Any) -> Any:
    owner, name = function.__self__, function.__name__
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and name == "apply":
        return partial(_applied, owner)
    if owner is itertools.chain:  # from_iterable
        return lambda sequences: lifted(chained, sequences)
    if isinstance(owner, tuple) and name == "_replace":
        return function
    if isinstance(function, MethodType):
        return MethodType(callee(function.__func__), owner)
    if isinstance(owner, Tensor):
        return function
    if type(owner) is np.ndarray:
        return partial(_native, method := getattr(np.ndarray, name), method, owner)
    if isinstance(owner, torch.Size) and name == "numel":
        return partial(math.prod, owner)
    if isinstance(owner, (tuple, *SEQUENCES)):
        return partial(_of_sequence, function)
    if isinstance(owner, dict):
        return partial(_of_dict, function)
    if isinstance(owner, set) and name in ("add", "discard", "remove"):
        return partial(lifted, _of_set, function)
    if isinstance(owner, str) and name == "join":
        return lambda parts: formatted(function, list(each) if isinstance(each := taken(parts), Iterator) else each)
    if isinstance(owner, str):
        return lambda *args, **kwargs: formatted(function, *map(taken, args), **kwargs)
    return None


def _of_set(method: Any, item: Any) -> None:
    if isinstance(item, SYMBOLIC):
        raise refusal("changes a set by a run-time value. Keep a list of flags, one for each value.")
    method(item)


def _is_torch_operator(function: Any) -> bool:
    """Not one that reads a size, for which it matters that the user's code calls it directly."""
    if not isinstance(function, BuiltinMethodType) or function.__name__ in ("size", "numel", "nelement"):
        return False
    return isinstance(function.__self__, Tensor) or str(function.__module__).startswith("torch")


def _takes_anything(function: Any) -> bool:
    """Whether it only stores its arguments, or hands them to code that is followed."""
    if isinstance(function, type) and (is_record_class(function) or issubclass(function, BaseException)):
        return True
    is_torchs = isinstance(function, BuiltinMethodType) and str(function.__module__).startswith("torch")
    is_named_tuple = isinstance(function, type) and hasattr(function, "_fields")
    return is_torchs or is_named_tuple or any(function is each for each in (*_IN_THE_CALLERS_FRAME, *_ONLY_STORE))


def _native(function: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Code that is not followed would take a stand-in for the thing itself, so it never sees one."""
    if any(function is kind.forward for kind in _RECURRENT):
        args = (*args[:2], *map(with_zeros_for_none, args[2:]))
        kwargs = {name: with_zeros_for_none(x) if name == "hx" else x for name, x in kwargs.items()}

    if run is function and any(isinstance(x, Once) for x in args):
        return from_early_items(partial(_native, function, run, **kwargs), *args)

    def call(*args: Any, **kwargs: Any) -> Any:
        only_computes = function in _COMPUTE or (run is not function and module in ("math", "numpy", "statistics"))
        readings = [x for x in leaves(args) if isinstance(x, Reading)] if only_computes else []
        if readings and "out" not in kwargs and not _picks_a_record(function, args, kwargs):
            return readings[0]._passed_on()
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Undefined):
                return argument._passed_on() if function in _COMPUTE else argument._refuse()
            if run is function and (is_symbolic(argument) if is_numeric else _holds_a_run(argument)):
                name = getattr(function, "__name__", "a function")
                raise refusal(f"gives `{name}` a list whose length is only known at run time. Use torch.stack on it.")
        if run is function and is_numpys and any(isinstance(x, SYMBOLIC) for x in leaves((args, kwargs))):
            return applied(function, *args, **kwargs)  # numpy would make an array of objects, and answer anything
        tables = [x for x in (*args, *kwargs.values()) if isinstance(x, dict) and function is not isinstance]
        body = partial(run, *args, **kwargs)
        if any(map(has_unsure_keys, tables)) or (recording().has_choices and reads_buffers):
            body = partial(_with_items_taken, body)
        for table in tables:
            body = partial(with_keys, table, None, body)
        return body()

    module = str(getattr(function, "__module__", ""))
    is_numeric = module.startswith(("torch", "numpy")) and not module.startswith("torch.utils")
    is_numpys = module.startswith("numpy") or getattr(function, "__objclass__", None) is np.ndarray
    is_foreign = run is function and not is_numeric
    reads_buffers = any(function is each for each in _READ_BUFFERS)
    # A library's Python code may ask what kind of value each part of an argument is.
    if isinstance(function, FunctionType) and (reads_buffers or is_foreign):
        return lifted_throughout(call, *args, **kwargs)
    return (lifted_through_lists if is_numeric else lifted)(call, *args, **kwargs)


def _picks_a_record(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """It then gives the record itself, whatever readings that holds beside the rest."""
    are_numbers = all(isinstance(x, (StandIn, *SYMBOLIC, *CONSTANTS)) for x in leaves(args))
    return function in (max, min, sorted) and ("key" in kwargs or not are_numbers)


def _with_items_taken(make: Callable[[], Any]) -> Any:
    """An iterator would read its source after the branch that has settled that."""
    return Once(list(made)) if isinstance(made := make(), Iterator) and not isinstance(made, Once) else made


def _holds_a_run(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, *SEQUENCES)) else ()
    return is_symbolic(value) or any(map(_holds_a_run, parts))


def _of_sequence(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    sequence, name = method.__self__, method.__name__
    if name in ("extend", "extendleft"):
        args = (with_keys(args[0], None, partial(list, args[0])) if isinstance(args[0], dict) else listed(args[0]),)
        if isinstance(args[0], Choice):
            return lifted(_of_sequence, method, *args)
    if name == "__getitem__" and is_run_time(args):  # as a subclass asks its base
        return lists.indexed(sequence, *args)
    if name in ("pop", "popleft") and len(sequence) == 0:
        raise models_own(IndexError("pop from an empty sequence"))
    if name == "insert" and getattr(sequence, "maxlen", None) is not None:
        raise_unless(length(sequence) < sequence.maxlen, IndexError("deque already at its maximum size"))
    if name in searching.METHODS and (name == "sort" or _compares_run_time_values(sequence, *args)):
        return searching.METHODS[name](sequence, *args, **kwargs)
    takes_index = name in ("insert", "pop", "rotate") and args and isinstance(args[0], (Tensor, *SYMBOLIC))
    if not (is_symbolic(sequence) or takes_index or (isinstance(sequence, deque) and args and is_symbolic(args[0]))):
        return method(*args, **kwargs)
    if name not in lists.METHODS:
        raise refusal(f"calls `{name}` on a list whose length is only known at run time. Use torch.stack on it.")
    return lists.METHODS[name](sequence, *args, **kwargs)


def _compares_run_time_values(sequence: Any, value: Any, *bounds: Any) -> bool:
    """A tensor that is looked for among tensors is found by its identity."""
    is_found = isinstance(value, Tensor) and value.dim() > 0 and any(item is value for item in sequence)
    return not is_found and (is_run_time((sequence, value)) or any(map(is_made_anew, (value, *sequence))))


def _of_dict(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    table, name = method.__self__, method.__name__
    if name in _BY_KEY:
        key = keys.plain(args[0], table, may_add=name == "setdefault")
        return lifted(lambda key: with_keys(table, [key], lambda: method(key, *args[1:], **kwargs)), key)
    if name == "update" and args:
        return lifted(lambda other: with_keys(other, None, lambda: _update(method, other, kwargs)), args[0])
    if name == "update":
        return _update(method, {}, kwargs)
    if name == "clear":
        return method()
    is_view = name in ("keys", "values", "items") and has_unsure_keys(table)
    return with_keys(table, None, lambda: list(method()) if is_view else method(*args, **kwargs))


def _update(method: Any, other: Any, more: dict[str, Any]) -> None:
    """Where a key is set again, its place depends on whether it was there."""
    named = [*other, *more] if isinstance(other, dict) else list(method.__self__)
    with_keys(method.__self__, named, lambda: method(other, **more))


def adopt(root: nn.Module) -> None:
    """Follow each `forward` in a module, whoever calls it. The capture's end undoes this."""
    current = recording()
    if root in current.modules:
        return
    for name, module in root.named_modules():
        if module not in current.modules:
            current.add_module(module, name, partial(_forward, module, _own_forward(module)))
            follow_hooks(*hooks_of(module))


def follow_hooks(before: dict[int, Any], after: dict[int, Any]) -> None:
    _follow(before, _after_pre_hook)
    _follow(after, _after_hook)


def _follow(hooks: dict[int, Any], settled: Callable[..., Any]) -> None:
    """PyTorch asks whether a hook has returned None, which a branch may decide. So they never do."""
    for key, hook in hooks.items():
        if not str(getattr(hook, "__module__", "")).startswith("torch."):
            hooks[key] = own = partial(_hooked, hook, settled)
            own.stands_for = hook  # type: ignore[attr-defined]
            recording().undoing.callback(hooks.__setitem__, key, hook)


def _hooked(hook: Any, settled: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
    result = for_each_case(callee(hook)(module, *given), partial(settled, given))
    if settled is _after_pre_hook and (
        isinstance(narrowed(result), Choice) or (given[1:] and has_unsure_keys(result[1]))
    ):
        raise refusal("has a hook that changes the number of arguments on some paths. Return as many on each.")
    return result


def _after_pre_hook(given: tuple[Any, ...], result: Any) -> Any:
    if given[1:]:  # it takes the keyword arguments too
        return given if result is None else result
    return given[0] if result is None else result if isinstance(result, tuple) else (result,)


def _after_hook(given: tuple[Any, ...], result: Any) -> Any:
    return given[-1] if result is None else result


def _own_forward(module: nn.Module) -> Any:
    try:
        return module.forward
    except AttributeError:  # a TorchScript module that only holds others
        return None


def _forward(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    current = recording()
    outer, current.module = current.module, current.modules[module] or current.module
    try:
        return callee(forward)(*args, **kwargs)
    finally:
        current.module = outer


class _Context:
    """What an autograd function keeps for its backward pass."""

    needs_input_grad = (False,) * 32

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def _applied(function: Any, *args: Any, **kwargs: Any) -> Any:
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    return callee(function.forward)(*[_Context()] * takes_context, *args, **kwargs)
