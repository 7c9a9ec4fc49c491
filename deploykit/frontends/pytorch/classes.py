"""Find a class that a file names among those that are loaded already. To import it would run code."""

import sys


def loaded_class(module: str, name: str, home: type) -> type | None:
    """Its module may have another name by now. Of several, the one that the code of the model `home` names is best."""

    def fitness(cls: type) -> tuple[bool, ...]:
        is_current = getattr(sys.modules.get(cls.__module__), name, None) is cls
        return _is_named_by(cls, home), cls.__module__ == module, is_current

    found = [cls for cls in _every_class() if type.__dict__["__qualname__"].__get__(cls) == name]
    alike = [cls for cls in found if _is_named_by(cls, home) or _last(cls.__module__) == _last(module)]
    return max(alike, key=fitness, default=None)


def is_the_models(cls: type, home: type) -> bool:
    """Whether the model's own code names it, or it is from the model's package."""
    return _is_named_by(cls, home) or cls.__module__.partition(".")[0] == home.__module__.partition(".")[0] != "torch"


def _is_named_by(cls: type, home: type) -> bool:
    bases = [base for base in home.__mro__ if not base.__module__.startswith("torch.")]
    namespaces = [x.__globals__ for base in bases for x in vars(base).values() if hasattr(x, "__globals__")]
    return any(names.get(cls.__qualname__) is cls for names in namespaces)


def _last(module: str) -> str:
    return str(module).rpartition(".")[2]


def _every_class() -> list[type]:
    found: dict[int, type] = {}
    waiting = [object]
    while waiting:
        if id(cls := waiting.pop()) not in found:
            found[id(cls)] = cls
            waiting += type.__subclasses__(cls)
    return list(found.values())
