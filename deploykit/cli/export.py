"""`deploykit export`."""

import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deploykit.cli.printing import say, show, table, warn
from deploykit.errors import DeploykitError
from deploykit.support import units

if TYPE_CHECKING:
    from deploykit.commands.export import Exported

Pairs = list[str] | None


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def export(
    source: Annotated[
        str | None, typer.Argument(help="A recipe, an ONNX file or net.py:Class. [default: deploy.toml]")
    ] = None,
    output: Annotated[Path | None, _option("FILE", "[default: build/model.onnx]", "--output", "-o")] = None,
    name: Annotated[str | None, _option("NAME", "What `compile` calls the library.", "--name")] = None,
    shape: Annotated[Pairs, _option("x=1,T,40", "An input's shape. A name is a size chosen at run time.")] = None,
    limit: Annotated[Pairs, _option("T=512", "The largest value of a dynamic dimension.")] = None,
    fix: Annotated[Pairs, _option("sr=16000", "Make an input a constant.")] = None,
    state: Annotated[Pairs, _option("h=hn", "An input, and the output that feeds it on the next call.")] = None,
    initial: Annotated[Pairs, _option("h=h0.npy", "A state's first value: a number, a file or a weight.")] = None,
    stream: Annotated[str | None, _option("T", "Take this size, the time axis, in chunks.")] = None,
    loop: Annotated[str | None, _option("T", "Repeat a step with --state over a sequence of this size.")] = None,
    sample_rate: Annotated[
        int | None, _option("HERTZ", "Of a waveform input. Samples may then be WAV or FLAC.")
    ] = None,
    outputs: Annotated[Pairs, _option("y,hn", "Name a PyTorch model's results, or choose ONNX outputs.")] = None,
    weights: Annotated[str | None, _option("FILE", "A PyTorch checkpoint or a safetensors file, or `false`.")] = None,
    weights_key: Annotated[str | None, _option("KEY", "Which of a checkpoint's sets of weights.")] = None,
    args: Annotated[Pairs, _option("hidden=64", "An argument of the class's constructor.", "--arg", "--args")] = None,
    dtype: Annotated[Pairs, _option("tokens=int64", "The type of a PyTorch input that is not float32.")] = None,
    example: Annotated[Path | None, _option("FILE", "Real inputs to trace and check with.")] = None,
    decode: Annotated[Pairs, _option("KEY=VALUE", "A key of [decode], such as end=3 or feed.h=hn.")] = None,
    calibration: Annotated[Path | None, _option("DATA", "Samples for `quantize`.")] = None,
    evaluation: Annotated[Path | None, _option("DATA", "Samples for the export check and `verify`.")] = None,
    no_simplify: Annotated[bool, typer.Option("--no-simplify", help="Skip onnxsim.")] = False,
    dump: Annotated[Path | None, _option("FOLDER", "Keep the graph after each phase.")] = None,
) -> None:
    """Turn a trained model into one simplified ONNX file, checked against its source.

    Each option is a key of the recipe, and overrides it. Repeat an option to give several inputs.
    """
    from deploykit.commands.export import export

    keys = {
        "shape": _table("--shape", shape, _sizes),
        "limit": _table("--limit", limit, _value),
        "fix": _table("--fix", fix, _value),
        "state": _table("--state", state, str),
        "initial": _table("--initial", initial, _value),
        "args": _table("--arg", args, _value),
        "dtype": _table("--dtype", dtype, str),
        "decode": _nested(_table("--decode", decode, _value)),
        "data": {key: path for key, path in (("calibration", calibration), ("evaluation", evaluation)) if path},
        "outputs": [name.strip() for names in outputs or () for name in names.split(",")],
        "name": name,
        "sample_rate": sample_rate,
        "stream": stream,
        "loop": loop,
        "weights": False if weights == "false" else weights,
        "weights_key": weights_key,
        "example": example,
    }
    given = {key: value for key, value in keys.items() if value} | ({"simplify": False} if no_simplify else {})
    show(export(source, output, dump=dump, **given), _for_people)


def tensor_rows(label: str, tensors: Iterable[Any]) -> list[list[str]]:
    return [[label, tensor.name, f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"] for tensor in tensors]


def _for_people(result: "Exported") -> None:
    for note in result.notes:
        warn(f"{note}.")
    rows = tensor_rows("input", result.inputs) + tensor_rows("output", result.outputs)
    rows += [["state", name, f"from {output}"] for name, output in result.state.items()]
    if result.stream:
        delay = (
            f"a delay of {units.counted(result.delay, 'frame')}, so it needs a flush" if result.delay else "no delay"
        )
        rows.append(["stream", result.stream, delay])
    table([], rows + [["layer", layer.name, layer.description] for layer in result.layers])
    tried = {size: sorted({sizes[size] for sizes in result.checked_at}) for size in result.checked_at[0]}
    where = "; ".join(f"{size} = {', '.join(map(str, values))}" for size, values in tried.items())
    real = f" So it does on {units.counted(result.checked_samples, 'real sample')}." * bool(result.checked_samples)
    say(f"Matches its source{' at ' * bool(where)}{where}.{real}", "green")
    say(f"Wrote {result.path} ({units.size(result.bytes)}).")


def _table(flag: str, pairs: Pairs, parse: Callable[[str], Any]) -> dict[str, Any]:
    entries = {}
    for pair in pairs or ():
        name, _, text = pair.rpartition("=") if flag in ("--shape", "--limit") else pair.partition("=")
        if not name.strip() or "=" not in pair:
            raise DeploykitError(f"{flag} takes NAME=VALUE, not {pair!r}. See `deploykit export --help`.")
        entries[name.strip()] = parse(text.strip())
    return entries


def _sizes(text: str) -> list[str]:
    return [size.strip(" \"'") for size in text.strip("[]()").split(",") if size.strip()]


def _value(text: str) -> Any:
    """As in a recipe, but text needs no quotes, and True is as good as true."""
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _nested(entries: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in entries.items():
        head, _, inner = key.partition(".")
        earlier = nested[head] if isinstance(nested.get(head), dict) else {}
        nested[head] = earlier | {inner: str(value)} if inner else value
    return nested
