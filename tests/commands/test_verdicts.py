"""PASS, UNCHECKED and FAIL, and what an artifact holds of the user's samples."""

import json
import shutil
import subprocess
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest

import deploykit
from deploykit.graph.files import load_model, save_model
from deploykit.graph.metadata import KEY


def saved(path, text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in constants.items())
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def unmeasured(project, tmp_path_factory):
    """Quantized, with no sample anywhere."""
    folder = tmp_path_factory.mktemp("unmeasured")
    return deploykit.build(project / "sequence.onnx", folder, seconds=0.01)


def test_a_quantized_library_needs_a_real_sample_to_pass(unmeasured, project, cli):
    artifact = unmeasured.targets[0].artifact
    assert (unmeasured.verdict, unmeasured.passed) == ("UNCHECKED", False)
    assert json.loads(unmeasured.report.with_suffix(".json").read_text())["verdict"] == "UNCHECKED"
    assert "<title>UNCHECKED" in unmeasured.report.read_text()
    assert "UNCHECKED" in (said := cli("verify", artifact, status=1)) and "no real sample" in said
    assert cli("verify", artifact, "--min-snr", 190, "--json", status=1)["verdict"] == "UNCHECKED"
    assert cli("verify", artifact, "--data", project / "evaluation", "--json")["verdict"] == "PASS"
    assert deploykit.verify(artifact, project / "evaluation", min_snr=190).verdict == "FAIL"


def test_an_fp32_library_passes_on_made_up_inputs(plain):
    result = deploykit.verify(plain)
    assert (result.verdict, result.random) == ("PASS", True)


def test_a_file_that_takes_no_made_up_input_is_unchecked_until_it_is_exported_with_one(tmp_path):
    text = "(float[4] x) => (float[4] y) { over = Sub(x, low)  y = Sqrt(over) }"
    source = saved(tmp_path / "m.onnx", text, low=np.float32(100))
    np.savez(example := tmp_path / "real.npz", x=np.float32([101, 150, 200, 300]))
    result = deploykit.verify(deploykit.compile(source, tmp_path / "a").artifact, example)
    assert result.verdict == "UNCHECKED" and "--example" in result.unchecked[0]
    exported = deploykit.export(source, tmp_path / "e.onnx", example=example).path
    assert deploykit.verify(deploykit.compile(exported, tmp_path / "a").artifact, example).passed


def test_other_weights_than_were_recorded_fail(tmp_path):
    random, text = np.random.default_rng(0), "(float[T, 3] x) => (float[T, 3] y) { y = MatMul(x, w) }"
    weights = np.float32(random.normal(size=(3, 3)))
    best, last = (saved(tmp_path / f"{n}.onnx", text, w=weights + np.float32(n / 20)) for n in (0, 1))
    for path in (best, last):
        with deploykit.record(session := onnxruntime.InferenceSession(path), tmp_path / path.stem):
            for _ in range(4):
                session.run(None, {"x": np.float32(random.normal(size=(9, 3)))})
    exported = deploykit.export(last, tmp_path / "e.onnx", data={"calibration": tmp_path / best.stem})
    artifact = deploykit.compile(exported.path, tmp_path / "a").artifact

    result = deploykit.verify(artifact)
    assert (result.verdict, result.over_budget) == ("FAIL", False) and "that was recorded" in result.failures[0]
    right = deploykit.verify(artifact, tmp_path / last.stem)
    assert right.passed and "the recorded results of 4 samples" in right.source
    shutil.rmtree(tmp_path / best.stem)
    assert deploykit.verify(artifact).verdict == "FAIL"


def test_a_model_from_before_the_source_check_still_passes(built, project, tmp_path):
    model = load_model(built.model)
    older = json.loads(model.metadata_props[KEY])
    assert older.pop("source_check")["samples"] == 4 + 8
    model.metadata_props[KEY] = json.dumps(older)
    save_model(model, tmp_path / "older.onnx")
    result = deploykit.verify(built.targets[1].artifact, reference=tmp_path / "older.onnx")
    assert result.passed and any("made-up inputs only" in note for note in result.notes)


def holders(artifact, project):
    """The files that hold the first frame of any sample."""
    marks = [np.load(file)["x"][0].tobytes() for file in project.glob("*tion/*.npz")]
    assert marks

    def content(path):
        if path.suffix != ".npz":
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = [path for path in artifact.rglob("*") if path.is_file()]
    return {path.relative_to(artifact).parts[0] for path in files if any(map(content(path).__contains__, marks))}


def test_an_artifact_holds_no_sample_and_finds_them_where_they_lie(built, project, tmp_path):
    for each in built.targets:
        assert not holders(each.artifact, project)
    artifact = built.targets[1].artifact
    assert deploykit.verify(artifact).accuracy == built.targets[1].verification.accuracy
    assert subprocess.run([artifact / "bin/model-run", "--self-test"], check=False).returncode == 0
    moved = deploykit.verify(shutil.copytree(artifact, tmp_path / "far/away/host"))
    assert moved.verdict == "UNCHECKED" and any("give --data" in note for note in moved.notes)


@pytest.mark.parametrize("target", ["cortex-m4", "wasm32"])
def test_a_firmware_and_a_web_package_hold_no_sample(project, tmp_path, target):
    exported = deploykit.export(project / "deploy.toml", tmp_path / "m.onnx", limit={"T": 200}).path
    assert not holders(deploykit.compile(exported, tmp_path / "a", target=target).artifact, project)


def test_kept_samples_travel_with_the_artifact(built, project, tmp_path, cli):
    cli("compile", built.targets[1].quantized.path, "-o", tmp_path / "a", "--keep-samples")
    assert holders(tmp_path / "a", project) == {"verify", "self-test"}
    result = deploykit.verify(shutil.copytree(tmp_path / "a", tmp_path / "far/away/a"))
    assert result.passed and result.accuracy == built.targets[1].verification.accuracy


def test_layers_are_compared_when_their_sizes_change_from_call_to_call(tmp_path):
    text = """(float[1, 2, T] x) => (float[1, U, 3] logits) { c = Conv<strides = [2]>(x, k)
        t = Transpose<perm = [0, 2, 1]>(c)  logits = MatMul(t, w) }"""
    random = np.random.default_rng(0)
    k, w = (np.float32(random.normal(size=shape)) for shape in [(4, 2, 3), (4, 3)])
    decode = {"kind": "ctc", "logits": "logits", "blank": 0, "time_axis": 1}
    source = saved(tmp_path / "m.onnx", text, k=k, w=w)
    exported = deploykit.export(source, tmp_path / "e.onnx", stream="T", limit={"T": 7}, decode=decode).path
    result = deploykit.verify(deploykit.compile(exported, tmp_path / "a").artifact, layers=True)
    assert result.layers and all(layer.snr > 100 for layer in result.layers)


def test_a_target_with_another_model_is_not_given_the_hosts_time(project, tmp_path, monkeypatch):

    def only_for_the_board(model, path, target, **options):
        return deploykit.quantize(
            model, path, target=target, **options | {"min_snr": 25 + 95 * (target.name == "host")}
        )

    monkeypatch.setattr("deploykit.commands.build.quantize", only_for_the_board)
    host, board = deploykit.build(project / "deploy.toml", tmp_path, target="host,rk3588", seconds=0.01).targets
    assert host.precision != board.precision
    for each in (host, board):
        in_int8 = any(kernel.precision.startswith("int") for kernel in each.benchmark.speed.profile.kernels)
        assert in_int8 == (each is board)


def test_the_self_test_of_a_decoder_that_hears_nothing_in_noise_has_tokens(tmp_path):
    text = "(float[1, T, 3] x) => (float[1, T, 3] logits) { logits = Add(x, deaf) }"
    decode = {"kind": "ctc", "logits": "logits", "blank": 0, "time_axis": 1}
    source = saved(tmp_path / "m.onnx", text, deaf=np.float32([4, 0, 0]))
    artifact = deploykit.compile(deploykit.export(source, tmp_path / "e.onnx", decode=decode).path, tmp_path / "a")
    lengths = [np.load(file)["length"].item() for file in (artifact.artifact / "verify/results").iterdir()]
    assert 0 in lengths and any(lengths) and deploykit.verify(artifact.artifact).passed
