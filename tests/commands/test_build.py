import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

import deploykit
from deploykit.errors import DeploykitError, NoEmulator
from deploykit.machines.systems.linux import Linux
from tests import graphs

HOSTILE = '</svg><script>document.title="run"</script>' + "_long" * 30
CHROMIUM = shutil.which("chromium")
FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)
# Frames give exact widths, which a headless window does not.
MEASURE = """<body><script>
for (const report of %s) for (const width of [1280, 340]) {
  const frame = Object.assign(document.createElement("iframe"), {width, height: 700, srcdoc: report});
  frame.onload = () => {
    const page = frame.contentDocument, boxes = s => [...page.querySelectorAll(s)].map(e => e.getBoundingClientRect());
    document.body.appendChild(document.createElement("pre")).textContent = JSON.stringify({
      width,
      text: page.body.innerText,
      right: Math.max(...boxes("main *").map(box => box.right)),
      scrolls: page.documentElement.scrollWidth > page.documentElement.clientWidth,
      narrowest_chart: Math.min(...boxes(".bar svg, polyline").map(box => box.width)),
      verdict_bottom: boxes(".verdict")[0].bottom,
      loads: page.querySelectorAll("script, [src], a, link:not([href^='data:'])").length,
    });
  };
  document.body.append(frame);
}
</script>"""


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """No arithmetic reaches its budget, and its names try to be HTML."""
    folder, model = tmp_path_factory.mktemp("failed"), graphs.sequence_model()
    model.graph.output[0].name = model.graph.node[1].output[0] = model.graph.node[0].name = HOSTILE
    onnx.save(model, folder / "net.onnx")
    return deploykit.build(folder / "net.onnx", folder / "out", fp32=True, min_snr=190, seconds=0.01)


def test_each_figure_says_where_it_came_from(built, project):
    report = json.loads((project / "out/report.json").read_text())
    board, host = report["targets"]
    assert report["passed"] and [board["target"], host["target"]] == ["rk3588", "host"]
    assert [each["verification"]["place"]["kind"] for each in (board, host)] == ["emulator", "host"]
    assert [each["benchmark"]["speed"]["host_build"] for each in (board, host)] == [True, False]
    assert board["benchmark"]["speed"]["place"]["kind"] == "host"
    assert board["benchmark"]["memory"]["library"] == (project / "out/rk3588/lib/libmodel.so").stat().st_size
    assert [layer["name"] for layer in report["layers"]] == ["recurrent", "readout"]
    assert ".deploykit-" not in json.dumps(report)
    quantized = {Path(each["quantized"]["path"]).name for each in (board, host)}
    assert "model_int8.onnx" in quantized
    assert board["quantized"]["target"] == "rk3588"
    assert host["fp32"]["speed"]["place"]["kind"] == "host"
    expected = {"model.onnx", *quantized, "rk3588", "host", "report.json", "report.html"}
    assert {path.name for path in (project / "out").iterdir()} == expected


def test_a_missed_budget_exits_1_with_a_report(project, tmp_path, cli):
    options = ["--fp32", "--min-snr", 190, "--seconds", 0.01]
    said = cli(
        "build", project / "sequence.onnx", "--data", project / "calibration", "-o", tmp_path, *options, status=1
    )
    assert "12 samples" in said
    assert "FAIL" in said and "under 190 dB" in said
    assert not json.loads((tmp_path / "report.json").read_text())["passed"]


def test_a_build_that_stops_leaves_the_earlier_artifact_and_report(failed, tmp_path):
    folder = shutil.copytree(failed.report.parent, tmp_path / "out")
    onnx.save(graphs.sequence_model(), tmp_path / "net.onnx")

    def interrupt(sample, results):
        raise KeyboardInterrupt

    def snapshot():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "model.onnx"}

    before = snapshot()
    with pytest.raises(KeyboardInterrupt):
        deploykit.build(tmp_path / "net.onnx", folder, fp32=True, metric=interrupt, max_drop=0)
    assert snapshot() == before


def test_another_report_is_not_replaced(project, tmp_path):
    (tmp_path / "report.html").write_text("<p>mine</p>")
    with pytest.raises(DeploykitError, match="did not make"):
        deploykit.build(project / "deploy.toml", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_the_report_in_a_browser_wide_and_narrow(built, failed, tmp_path):
    reports = json.dumps([result.report.read_text() for result in (built, failed)]).replace("<", "\\u003c")
    (tmp_path / "measure.html").write_text(MEASURE % reports)
    flags = [f"--{flag}" for flag in FLAGS.split() + ["no-sandbox"] * (os.geteuid() == 0)]
    command = [
        CHROMIUM,
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        (tmp_path / "measure.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout
    pages = [json.loads(html.unescape(text)) for text in re.findall("<pre>(.*?)</pre>", dom)]
    assert sorted((page["text"][:4], page["width"]) for page in pages) == [
        (verdict, width) for verdict in ("FAIL", "PASS") for width in (340, 1280)
    ]
    for page in pages:
        assert not page["scrolls"] and page["right"] <= page["width"] and not page["loads"]
        assert page["narrowest_chart"] > 100 and page["verdict_bottom"] < 120
        sections = ["By output", "By layer", "Error over time", "Memory", "Latency", "Where each figure was measured"]
        assert re.search(".*".join(sections), page["text"], re.DOTALL)
        if page["text"].startswith("FAIL"):
            assert HOSTILE in page["text"]
        else:
            assert f"{built.targets[0].verification.accuracy.snr:.1f} dB" in page["text"]
            assert "not rk3588's time" in page["text"]


def test_with_no_emulator_a_host_build_is_verified(project, tmp_path, monkeypatch):
    def none(self, target):
        raise NoEmulator("only Linux can emulate it")

    monkeypatch.setattr(Linux, "emulator", none)
    result = deploykit.build(project / "deploy.toml", tmp_path, target="rpi4", fp32=True, seconds=0.01)
    (built,) = result.targets
    assert result.passed and built.benchmark.speed.host_build
    assert "a host build" in str(built.verification.place) and "Nothing on this machine runs rpi4" in result.notes[-1]
    with pytest.raises(NoEmulator):
        deploykit.verify(built.artifact)
