import shutil

import numpy as np
import onnx_ir as ir
import pytest

import deploykit
from deploykit.artifact.manifest import read_manifest
from deploykit.compiler.compiled import SiteInfo
from deploykit.graph.files import load_model, save_model
from deploykit.harness.profile import profile_of
from tests import graphs


def assert_results(results, data):
    assert sorted(path.name for path in results.iterdir()) == sorted(path.name for path in data.iterdir())
    for path in data.iterdir():
        ((name, y),) = np.load(results / path.name).items()
        assert name == "y"
        np.testing.assert_allclose(y, graphs.sequence_oracle(np.load(path)["x"]), atol=2e-5, strict=True)


def test_run_needs_nothing_of_the_verification_folder(plain, project, tmp_path, cli):
    shipped = shutil.copytree(plain, tmp_path / "shipped", ignore=shutil.ignore_patterns("verify"))
    cli("run", shipped, "--data", project / "evaluation", "-o", tmp_path / "results")
    assert_results(tmp_path / "results", project / "evaluation")
    assert "verify is missing" in cli("verify", shipped, status=2)
    assert deploykit.bench(shipped, project / "evaluation", seconds=0.01).speed.onnxruntime is None


def test_run_carries_state_within_a_sample_only(stateful, tmp_path):
    streams = [np.random.default_rng(n).integers(0, 11, (n, 1, 1)) for n in (9, 4)]
    deploykit.run(stateful, iter(streams), tmp_path / "results")
    for index, tokens in enumerate(streams):
        ((name, y),) = np.load(tmp_path / f"results/00{index}.npz").items()
        np.testing.assert_allclose(y, graphs.step_oracle(tokens), atol=2e-5, strict=True, err_msg=name)


def test_a_streamed_model_takes_sequences_longer_than_its_limit(project, tmp_path):
    exported = deploykit.export(project / "deploy.toml", tmp_path / "streamed.onnx", stream="T", limit={"T": 16})
    artifact = deploykit.compile(exported.path, tmp_path / "streamed").artifact
    deploykit.run(artifact, project / "evaluation", tmp_path / "results")
    assert_results(tmp_path / "results", project / "evaluation")
    assert deploykit.verify(artifact).passed


def test_run_replaces_only_its_own_results(plain, project, tmp_path, cli):
    mine = graphs.write_sequences(tmp_path / "mine", [3])
    for data in (project / "evaluation", mine):
        cli("run", plain, "--data", data, "-o", tmp_path / "results")
        assert "would be replaced" in cli("run", plain, "--data", data, "-o", mine, status=2)
    assert_results(tmp_path / "results", mine)


@pytest.mark.parametrize("command", ["run", "verify", "bench"])
def test_a_bad_token_is_refused_by_its_file(command, stateful, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("good.npz", token=[[[3]]])
    np.savez("wild.npz", token=[[[3]], [[11]]])
    said = cli(command, stateful, "--data", ".", status=2)
    assert "wild.npz" in said and "call 1" in said and "out of range" in said
    assert not (tmp_path / "build/results").exists()


def test_a_bare_command_takes_the_artifact_in_build(plain, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no artifact in build" in cli("verify", status=2)
    shutil.copytree(plain, "build/net")
    assert "PASS  build/net" in cli("verify")


def test_verify_says_when_its_samples_are_random(plain, stateful, built, cli):
    for artifact in (plain, stateful):
        assert "samples are random" in cli("verify", artifact)
    result = cli("verify", built.targets[1].artifact, "--json")
    assert not result["random"] and result["accuracy"]["samples"] == 4


def test_verify_measures_what_run_gives(built, project, tmp_path, cli):
    artifact, files = built.targets[0].artifact, sorted((project / "evaluation").iterdir())
    deploykit.run(artifact, project / "evaluation", tmp_path / "results")
    got = np.concatenate([np.load(tmp_path / "results" / file.name)["y"] for file in files])
    want = np.concatenate([graphs.sequence_oracle(np.load(file)["x"]) for file in files])
    snr = 10 * np.log10(want.var(axis=0).mean() / np.mean((want - got) ** 2))
    result = cli("verify", artifact, "--data", project / "evaluation", "--json")
    assert result["accuracy"]["snr"] == pytest.approx(snr, abs=0.01)
    assert (result["min_snr"], result["drift"][0]["steps"]) == (25, 200)
    assert "over budget" in cli("verify", artifact, "--min-snr", snr + 1, status=1)


def test_verify_finds_the_first_layer_that_differs(plain, project, tmp_path, cli):
    deploykit.export(project / "sequence.onnx", tmp_path / "other.onnx")
    other = load_model(tmp_path / "other.onnx")
    head = other.graph.initializers["head"]
    head.const_value = ir.tensor(head.const_value.numpy() * 1.01)
    save_model(other, tmp_path / "other.onnx")
    result = cli("verify", plain, "--reference", tmp_path / "other.onnx", "--layers", "--json", status=1)
    assert result["accuracy"]["snr"] == pytest.approx(40, abs=1)  # enough for int8, but not for fp32
    assert [layer["name"] for layer in result["layers"]] == ["recurrent", "readout"]
    assert result["first_bad_layer"] == "readout"
    assert "not this artifact's model" in cli("verify", plain, "--reference", project / "step.onnx", status=2)


def test_without_its_fp32_file_a_model_compiles_but_does_not_pass_for_verified(built, project, tmp_path, cli):
    alone = shutil.copy(built.targets[1].quantized.path, tmp_path)
    artifact = deploykit.compile(alone, tmp_path / "artifact").artifact
    assert "no fp32 model to compare with" in cli("verify", artifact, status=2)
    result = deploykit.verify(artifact, project / "evaluation", reference=built.model)
    assert result.accuracy == built.targets[1].verification.accuracy


def test_bench_reports_both_sides_and_each_kernel(plain, project, cli):
    result = deploykit.bench(plain, project / "evaluation", seconds=0.02, profile=True)
    speed, memory = result.speed, result.memory
    assert (speed.place.kind, speed.host_build) == ("host", False)
    assert result.work.steps_per_call == (1 + 17 + 200 + 33) / 4
    for timing in (speed.deploykit, speed.onnxruntime):
        assert timing.calls >= 4 and 0 < timing.median <= timing.p99
    assert 4 * sum(np.prod(shape) for shape in graphs.LSTM_WEIGHTS.values()) <= memory.weights < memory.library
    assert 0 < memory.workspace <= memory.workspace_limit
    assert sum(kernel.share for kernel in speed.profile.kernels) == pytest.approx(1)
    assert {kernel.node for kernel in speed.profile.kernels} <= {site.node for site in read_manifest(plain).sites}
    assert "of limit" in cli("bench", plain, "--seconds", 0.01, "--profile")


def test_a_kernel_is_held_against_the_limit_that_binds_it():
    limits = {
        "fp32": 10,
        "int8": 40,
        "bandwidth": [{"bytes": 100, "bytes_per_ns": 50}, {"bytes": 900, "bytes_per_ns": 5}],
    }
    sums = {"count": 2, "ns": 100, "multiply_adds": 1000, "bytes": 400}
    sites = [SiteInfo("cached", "dense", "int8x15", 200), SiteInfo("streamed", "dense", "int8", 1000)]
    kernels = profile_of({"calls": 2, "sites": [sums, sums], "limits": limits}, sites).kernels
    assert [(k.bound, round(k.of_limit, 6)) for k in kernels] == [("arithmetic", 0.5), ("bandwidth", 0.8)]


def test_an_emulator_is_never_timed(built, cli):
    said = cli("bench", built.targets[0].artifact, "--device", "qemu", "--seconds", 0.01)
    assert "Speed of a host build, not of rk3588, on the host" in said


@pytest.mark.parametrize("device", ["pi@board", "ssh://", "ssh://-v", "ssh://pi@board/folder", "ssh://pi:secret@board"])
def test_a_mistyped_device(device, plain, cli):
    said = cli("verify", plain, "--device", device, status=2)
    assert "ssh://user@board" in said and "secret" not in said


def test_a_metric_runs_only_when_the_user_names_it(built, tmp_path, cli):
    (tmp_path / "score.py").write_text("def level(sample, results): return results['y'].mean()")
    metric = f"{tmp_path}/score.py:level"
    quantized = deploykit.quantize(built.model, tmp_path / "int8.onnx", metric=metric, max_drop=0.5)
    artifact = deploykit.compile(quantized.path, tmp_path / "artifact").artifact
    assert "Give it again with --metric" in cli("verify", artifact, status=2)
    assert "a drop in the metric of at most 0.5" in cli("verify", artifact, "--metric", metric)


@pytest.mark.parametrize("file", ["kept.json", "fp32.onnx", "samples/000.npz", "results/000.npz"])
def test_a_damaged_verification_folder(file, plain, tmp_path, cli):
    path = shutil.copytree(plain, tmp_path / "artifact") / "verify" / file
    path.write_bytes(path.read_bytes()[:40])
    assert file in cli("verify", tmp_path / "artifact", status=2)
