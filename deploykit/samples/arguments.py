"""The form of a recorded call's arguments: where its tensors lie, and the values around them."""

from collections.abc import Container, Iterator, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

Plain = bool | int | float | str | None
CONTAINERS = ("tuple", "list", "dict", "named_tuple", "object")
_NUMBERS = ("bool", "int64", "float32")  # each can stand for those before it


class Argument(BaseModel):
    """An argument, or a part of one.

    | kind | It is | `value` |
    | --- | --- | --- |
    | constant | None, a flag, a number or a string | Itself |
    | enum, torch, function | A member of an enum; a dtype or a device; a function | Its name |
    | builtin | A slice, a range or a set | Its members, as JSON |
    | input | A tensor or an array, which the sample holds under `name` | |
    | number | A number or a list of them that differs between calls. The sample holds it too | Its dtype |
    | unknown | Something that the model can take only if it never looks at it | Why it is not known |
    | refused | Something that no library can take | Why |
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    kind: Literal[
        "constant", "enum", "torch", "function", "builtin", "input", "number", "unknown", "refused",
        "tuple", "list", "dict", "named_tuple", "object",
    ]  # fmt: skip
    name: str  # as an input in this place is named: `x`, `state_0`, `batch.past`
    key: Plain = None  # in its container
    value: Plain = None
    type: str = ""  # "module:Class", unless that is built in
    items: tuple["Argument", ...] = ()
    optional: bool = False  # some calls had None or nothing in the place of these tensors
    instead: "Argument | None" = None  # what they had

    def walk(self) -> Iterator["Argument"]:
        yield self
        for item in self.items:
            yield from item.walk()

    def inputs(self) -> list[str]:
        return [part.name for part in self.walk() if part.kind in ("input", "number")]

    def is_constant(self, value: Any) -> bool:
        if self.kind in ("tuple", "list") and isinstance(value, tuple | list) and len(value) == len(self.items):
            return all(item.is_constant(each) for item, each in zip(self.items, value, strict=True))
        return self.kind == "constant" and isinstance(value, Plain) and value == self.value

    def number_type(self) -> str | None:
        """The dtype of an input that could hold it."""
        if self.kind == "number":
            return str(self.value)
        if self.kind == "constant":
            return {bool: "bool", int: "int64", float: "float32"}.get(type(self.value))
        types = [item.number_type() if item.kind == "constant" else None for item in self.items]
        return _widest(types) if self.kind == "list" else None

    def with_state(self, state: Container[str]) -> Self:
        """A state may well be None before its first call."""
        optional = self.optional and not all(name in state for name in self.inputs())
        return self.model_copy(update={"optional": optional, "items": tuple(x.with_state(state) for x in self.items)})

    def replaced(self, kind: str, value: Plain) -> Self:
        return self.model_validate({"kind": kind, "name": self.name, "key": self.key, "value": value})


def merged(ours: Sequence[Argument], theirs: Sequence[Argument]) -> tuple[Argument, ...]:
    """The arguments, or the items of a container, that stand for those of two calls."""
    a, b = ({item.key: item for item in items} for items in (ours, theirs))
    return tuple(_merged(a[key], b[key]) if key in a and key in b else _sometimes(x) for key, x in (a | b).items())


def _merged(a: Argument, b: Argument) -> Argument:
    if a == b or (a.value != a.value and b.value != b.value):  # NaN
        return a
    for one, other in ((a, b), (b, a)):
        if one.kind == "refused" or (one.kind == "unknown" and not _may_go_unseen(other)):
            return one
    have_one_rank = (a.kind == "list") == (b.kind == "list") or "number" in (a.kind, b.kind)
    if have_one_rank and (dtype := _widest([a.number_type(), b.number_type()])):
        return a.replaced("number", dtype)
    if a.kind == b.kind == "input" and a.type != b.type:  # a model that takes both is given tensors
        a, b = (each.model_copy(update={"type": ""}) for each in (a, b))
    have_one_length = a.kind not in ("tuple", "list") or len(a.items) == len(b.items)
    if (a.kind, a.type) == (b.kind, b.type) and a.kind in (*CONTAINERS, "input") and have_one_length:
        either = {"optional": a.optional or b.optional, "instead": a.instead or b.instead}
        return a.model_copy(update={"items": merged(a.items, b.items), **either})
    for one, other in ((a, b), (b, a)):
        if _holds_tensors(one) and _is_nothing(other):
            return _sometimes(one, other)
    kind = "refused" if _may_go_unseen(a) or _may_go_unseen(b) else "unknown"
    return a.replaced(kind, f"is {_shown(a)} in one recorded call and {_shown(b)} in another")


def _sometimes(argument: Argument, instead: Argument | None = None) -> Argument:
    if _holds_tensors(argument):
        return argument.model_copy(update={"optional": True, "instead": instead or argument.replaced("constant", None)})
    return argument if argument.kind == "refused" else argument.replaced("refused", "is missing in some recorded calls")


def _holds_tensors(argument: Argument) -> bool:
    return any(part.kind == "input" for part in argument.walk())


def _is_nothing(argument: Argument) -> bool:
    """As a state is before the first call."""
    if argument.kind in CONTAINERS:
        return all(map(_is_nothing, argument.items))
    return argument.kind == "constant" and argument.value in (None, 0)


def _may_go_unseen(argument: Argument) -> bool:
    """No stand-in notices that the model asks `is None` or `is Mode.FAST`. Tensors are too likely to matter."""
    is_singleton = argument.kind == "constant" and isinstance(argument.value, bool | None)
    return is_singleton or argument.kind in ("enum", "torch") or _holds_tensors(argument)


def _widest(types: Sequence[str | None]) -> str | None:
    return None if not types or None in types else max(map(str, types), key=_NUMBERS.index)


def _shown(argument: Argument) -> str:
    match argument.kind:
        case "constant":
            return repr(argument.value)
        case "enum" | "torch" | "function":
            return str(argument.value)
        case "input":
            return "a tensor"
        case "tuple" | "list":
            return f"a {argument.kind} of {len(argument.items)}"
    return f"a {argument.type.rpartition(':')[2] or argument.kind}"
