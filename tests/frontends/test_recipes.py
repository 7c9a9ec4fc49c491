"""Recipes, flags and `inspect`, through the command line."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from deploykit import DeploykitError
from deploykit.cli import invoke
from deploykit.graph.files import load_model
from deploykit.graph.metadata import Metadata
from deploykit.passes import simplify
from deploykit.recipe import load_recipe
from deploykit.support import isolation

STEP = """g (float[T, B, 3] x, float[1, B, 4] h, float gain) => (float[T, 1, B, 2] y, float[1, B, 4] hn)
    { a = Mul(x, gain) s, hn = GRU<hidden_size = 4>(a, w, r, , , h) y = MatMul(s, m) }"""
RECIPE = """\
model = "model.onnx"

[shape]
x = ["N", 1, 3]

[limit]
N = 50

[fix]
gain = 2

[state]
h = "hn"

[data]
calibration = "samples"
"""


@pytest.fixture(autouse=True)
def project(onnx_file, normal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx_file(STEP, file="model.onnx", w=normal(1, 12, 3), r=normal(1, 12, 4), m=normal(4, 2))
    Path("samples").mkdir()
    np.savez("samples/0.npz", x=normal(2, 5, 1, 3))
    Path("deploy.toml").write_text(RECIPE)


def as_json(capsys, *arguments):
    capsys.readouterr()
    assert invoke([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_bare_export_uses_the_recipe_here(capsys):
    assert invoke(["export"]) == 0
    assert "Matches its source at N = 1, 5, 9, 10, 50." in capsys.readouterr().out
    metadata = Metadata.of(load_model("build/model.onnx"))
    assert (metadata.state, metadata.limits, metadata.data) == ({"h": "hn"}, {"N": 50}, {"calibration": "../samples"})


def test_flags_do_what_the_recipe_does():
    flags = "--shape x=N,1,3 --limit N=50 --fix gain=2 --state h=hn --calibration samples"
    assert invoke(["export"]) == invoke(["export", "model.onnx", "-o", "build/flags.onnx", *flags.split()]) == 0
    assert Path("build/flags.onnx").read_bytes() == Path("build/model.onnx").read_bytes()


def test_flags_override_a_recipe_in_another_folder(capsys, monkeypatch):
    monkeypatch.chdir("samples")
    result = as_json(capsys, "export", "..", "--shape", "x=[N, 2, 3]")
    assert (result["inputs"][0]["shape"], result["state"]) == (["N", 2, 3], {"h": "hn"})


def test_dump_keeps_each_phase_that_changes_the_graph(onnx_file, normal):
    text = STEP.replace("a = Mul(x, gain)", "same = Identity(x) a = Mul(same, gain)")
    onnx_file(text, file="model.onnx", w=normal(1, 12, 3), r=normal(1, 12, 4), m=normal(4, 2))
    assert invoke(["export", "--dump", "phases"]) == 0
    files = sorted(Path("phases").iterdir())
    assert [file.stem.split("-")[-1] for file in files] == ["source", "simplify"]
    assert all("GRU" in [node.op_type for node in onnx.load(file).graph.node] for file in files)


def test_a_recipe_as_windows_saves_it():
    clean = load_recipe("deploy.toml")
    Path("deploy.toml").write_bytes(b"\xef\xbb\xbf" + RECIPE.replace("\n", " \r\n").encode())
    assert load_recipe("deploy.toml") == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model =", "modle =", "modle is an unknown key. Did you mean 'model'?"),
        ("[shape]", "[Shapes]", "Did you mean 'shape'?"),
        ("calibration", "calibraton", "[data] calibraton is an unknown key. Did you mean 'calibration'?"),
        ("[data]", '[decode]\ntokn = "x"\n[data]', "[decode] tokn is an unknown key. Did you mean 'token'?"),
        ("[data]", '[decode]\nkind = "ctc"\n[data]', "also needs logits, blank, time_axis"),
        ('"samples"', '"samples"\nstream = "N"', "stream is inside [data]. Move it above the first table."),
        ("N = 50", 'N = 50\nstream = "N"', "stream is inside [limit]"),
        ('"samples"', '"sample"', "sample does not exist"),
        ('"samples"', '""', "[data] calibration: it is empty"),
        ('"N", 1', "-1, 1", "[shape] x: -1 is no size"),
        ('"N", 1', "N, 1", "is not valid TOML: Invalid value (at line 4, column 6)"),
        ("N = 50", "N =\xa050", r"in 'N =\xa050'. Write `key = value` with plain spaces"),
        ("N = 50", "N = 0", "[limit] N should be greater than or equal to 1, not 0."),
        ('model = "model.onnx"', "", "it names no model"),
        ('model = "model.onnx"', 'model = "model.onnx"\ndtype = 3', "dtype should be a table"),
        ("gain = 2", "gain = " + "[" * 5000, "nests its values too deeply"),
    ],
    ids=range(16),
)
def test_a_mistyped_recipe(old, new, message):
    Path("deploy.toml").write_text(RECIPE.replace(old, new))
    with pytest.raises(DeploykitError) as caught:
        load_recipe("deploy.toml")
    assert str(caught.value).startswith("deploy.toml") and message in str(caught.value)


def test_bad_input_exits_with_2(capsys):
    Path("deploy.toml").unlink()
    assert invoke(["export"]) == invoke(["export", "model.onnx", "--shape", "1,T,3"]) == 2
    said = capsys.readouterr().err
    assert "there is no deploy.toml here" in said and "--shape takes NAME=VALUE" in said


def test_a_crash_in_onnxsim_names_its_stage(monkeypatch, capsys):
    monkeypatch.setattr(simplify, "isolation", SimpleNamespace(call=lambda *arguments: isolation.call(os.abort)))
    assert invoke(["export"]) == 2
    assert "with onnxsim, which --no-simplify skips: it crashed" in capsys.readouterr().err
    assert not Path("build").exists()


def test_inspect_a_model_and_write_a_recipe_that_works(capsys):
    assert invoke(["inspect", "model.onnx", "--recipe", "deploy.toml"]) == 2
    result = as_json(capsys, "inspect", "model.onnx", "--recipe", "recipes/first.toml")
    assert [layer["description"] for layer in result["layers"]] == ["GRU 3 -> 4, forward"]
    assert result["parameters"] == result["multiply_adds_per_step"] == 36 + 48 + 8
    assert (result["likely_state"], result["unsupported"]) == ({"h": "hn"}, [])
    exported = as_json(capsys, "export", "recipes/first.toml")
    assert (exported["inputs"][0]["shape"], exported["state"]) == (["T", 1, 3], {"h": "hn"})


@pytest.mark.parametrize("operator", ["Unique", "com.microsoft.Attention"])
def test_inspect_shows_what_is_unsupported(capsys, onnx_file, operator):
    text = f"g (float[T] x) => (float[?, ?] y) {{ [culprit] a = {operator}(x) y = Cast<to = 1>(a) }}"
    assert invoke(["inspect", str(onnx_file(text, domains=', "com.microsoft": 1'))]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if "Unsupported" in line and "culprit" in line]


def test_inspect_an_artifact(capsys):
    assert invoke(["export"]) == invoke(["compile", "-o", "artifact"]) == invoke(["inspect", "artifact"]) == 0
    result = as_json(capsys, "inspect", "artifact")
    assert (result["state"], result["limits"], result["inputs"][0]["shape"]) == ({"h": "hn"}, {"N": 50}, ["N", 1, 3])
    assert result["bytes"]["state"] >= 16 and list(result["weight_bytes"]) == ["fp32"]
