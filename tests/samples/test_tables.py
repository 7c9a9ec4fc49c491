import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

import deploykit
from deploykit.errors import DeploykitError
from deploykit.samples import Interface, Samples, Tensor
from tests.graphs import parse

pandas = pytest.importorskip("pandas", reason="needs pandas")

ROWS = np.float32(np.arange(20).reshape(10, 2) + 0.25)
LINES = [["time", "Heat", "Load"], *([f"09:{i:02}", str(heat), str(load)] for i, (load, heat) in enumerate(ROWS))]
CLEAN = "".join(",".join(line) + "\n" for line in LINES)


def model(*shape, dtype="float32", states=(), stream=None, limit=None, columns=("load", "heat")):
    bounds = {"T": (1, limit)}
    return Interface(
        (Tensor("x", dtype, shape),), (), states, bounds, stream, columns={"x": columns} if columns else {}
    )


def read(folder, text, interface=None, name="log [1].csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [sample.arrays["x"] for sample in Samples(folder / name, interface or model(1, "T", 2))]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffSensor export\r\n\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").upper(),
        "Sensor export,,\n,,\n" + CLEAN + ",,\n\n",
        CLEAN.replace(",", ", "),
        CLEAN + "Total,102.5,92.5\n",
        "Heat;Load\n" + "".join(f"{heat};{load}\n".replace(".", ",") for _, heat, load in LINES[1:]),
        'Site 4, 5" pipe, by Bob\n' + CLEAN.replace(",", "|"),
        "".join(f"{heat},{load}\n" for _, heat, load in LINES).replace("Heat", "# Heat"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\r\n  \n", 2),
        "".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in LINES),
    ],
)
def test_a_table_is_the_same_however_it_was_saved(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), [ROWS[None]])


@pytest.mark.parametrize(
    ("interface", "expected"),
    [
        (model(1, 4, 2), [ROWS[None, :4], ROWS[None, 4:8]]),
        (model("unk__6", 4, 2), [ROWS[None, :4], ROWS[None, 4:8]]),
        (model(1, 2, 5), [ROWS[:5].T[None], ROWS[5:].T[None]]),
        (model(1, 2), ROWS[:, None]),
        (model(1, 5, columns=("load",)), ROWS[:, 0].reshape(2, 1, 5)),
        (model("T", "B", 2, limit=4), [ROWS[:3, None], ROWS[3:6, None], ROWS[6:, None]]),
        (model(1, "T", 2, states=("h",), stream="T", limit=4), [ROWS[None]]),
        (model(1, 2, states=("h",)), [ROWS[:, None]]),
        (model(1, 3, 2, states=("h",)), [ROWS[:9].reshape(3, 1, 3, 2)]),
    ],
)
def test_rows_lie_along_time(tmp_path, interface, expected):
    assert [x.tolist() for x in read(tmp_path, CLEAN, interface)] == [x.tolist() for x in expected]


@pytest.mark.parametrize(
    "cells", [("1,250.5", "-3", "2,000"), ("1.250,5", "\u22123", "2.000"), ("1\xa0250,5", "-3,0", "2000")]
)
def test_a_column_shows_what_its_commas_mark(tmp_path, cells):
    text = "n;load\n" + "".join(f"0;{cell}\n" for cell in cells)
    assert read(tmp_path, text, model("T", columns=("load",)))[0].tolist() == [1250.5, -3, 2000]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("heat;load\n0,5;1.250\n2;980\n", [1250, 980]),
        ("heat;load\n0,5;1,250\n2;980\n", [1.25, 980]),
        ('heat,load\n0.5,"1,250"\n2,980\n', [1250, 980]),
        ("heat;load\n0,5;1.250\n2;0.5\n", [1.25, 0.5]),
        ("heat;load\n1;1.250\n2;980\n", [1.25, 980]),
        ("load\n1,25\n980\n", [1.25, 980]),
    ],
)
def test_the_table_shows_what_a_column_does_not(tmp_path, text, expected):
    assert read(tmp_path, text, model("T", columns=("load",)))[0].tolist() == expected


def test_a_future_input_takes_the_rows_that_follow(tmp_path):
    inputs = Tensor("x", "float32", (1, 3, 2)), Tensor("future_heat", "float32", (1, 2, 1))
    interface = Interface(inputs, (), (), {}, None, columns={"x": ("load", "heat"), "future_heat": ("heat",)})
    (tmp_path / "log.csv").write_text(CLEAN)
    _, second = Samples(tmp_path, interface)
    np.testing.assert_array_equal(second.arrays["x"][0], ROWS[3:6])
    np.testing.assert_array_equal(second.arrays["future_heat"][0], ROWS[6:8, 1:])


@pytest.mark.parametrize(
    ("text", "interface", "message"),
    [
        (CLEAN.replace("Load", "Loads"), None, "no column 'load'. Did you mean 'Loads'?"),
        (CLEAN.replace(",5.25", ","), None, "row 3 under the header (line 4), column 'Heat' is empty"),
        (CLEAN.replace(",5.25", ",n/a"), None, "row 3 under the header (line 4), column 'Heat' holds 'n/a', which"),
        ("Title\n\n" + CLEAN.replace("09:02,5.25", "\n#N/A,#N/A"), None, "row 3 under the header (line 7), column"),
        (CLEAN.replace("09:02", '"09:02'), None, "line 4 has a stray quote"),
        (CLEAN.replace(",5.25", ",1e99"), None, "holds '1e99', which is no float32"),
        ('load,heat\n1,"5,250"\n', None, "may mark thousands or decimals"),
        (CLEAN.replace(",5.25", ",5,25"), None, "row 3 under the header (line 4) has more cells"),
        (CLEAN + "09:10,21", None, "row 11 under the header (line 12), column 'Load' is empty"),
        ("load\n1\n\n3\n", model(1, "T", columns=("load",)), "(line 3), column 'load' is empty"),
        (CLEAN.replace("time", "Load"), None, "two of its columns are named 'Load'"),
        (CLEAN.replace("time", "LOAD"), None, "could be any of its columns"),
        (CLEAN, model(1, "T", 2, dtype="int64"), "holds '0.25', which is no int64"),
        (CLEAN, model(1, 11, 2), "10 row(s) are too few"),
        (CLEAN, model(1, "T", 3), "do not fit the input 'x'"),
        (CLEAN, model(1, "T", 2, columns=()), "['time', 'Heat', 'Load']. Name those"),
        ("", None, "it is empty"),
        (CLEAN.replace("time", "°C").encode("cp1252"), None, "Save it as UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, text, interface, message):
    with pytest.raises(DeploykitError, match=rf"log \[1\]\.csv: .*{re.escape(message)}"):
        read(tmp_path, text, interface)


def test_a_gap_is_nan_for_a_model_that_tests_for_it(tmp_path):
    interface = replace(model(), inputs=(Tensor("x", "float32", (1, "T", 2), takes_nan=True),))
    expected = np.where(ROWS == 5.25, np.nan, ROWS)[None, None]
    for gap in ("", " ", "NaN", "NA", "#N/A"):
        np.testing.assert_array_equal(read(tmp_path, CLEAN.replace(",5.25", f",{gap}"), interface), expected)
    frame = pandas.DataFrame(expected[0, 0], columns=["load", "heat"])
    np.testing.assert_array_equal([s.arrays["x"] for s in Samples(frame, interface)], expected)
    for typo in ("5.2S", "inf"):
        with pytest.raises(DeploykitError, match=f"holds '{typo}'"):
            read(tmp_path, CLEAN.replace(",5.25", f",{typo}"), interface)


def test_export_checks_a_table_with_gaps_or_names_the_first(tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN.replace(",5.25", ","))

    def exported(nodes):
        onnx.save(parse(f"m (float[1,5,2] x) => (float[1,5,2] y) {{ {nodes} }}"), tmp_path / "m.onnx")
        keys = {"columns": ["load", "heat"], "data": {"calibration": tmp_path / "log.csv"}}
        return deploykit.export(tmp_path / "m.onnx", tmp_path / "out.onnx", **keys)

    assert (
        exported("gap = IsNaN(x) zero = Constant <value_float = 0.0> () y = Where(gap, zero, x)").checked_samples == 2
    )
    assert any("(line 4), column 'Heat' is empty" in note for note in exported("y = Neg(x)").notes)


def test_a_data_frame_is_a_table():
    frame = pandas.DataFrame(
        {"Time": pandas.date_range("2026-01-01", periods=10), "Heat": ROWS[:, 1], "Load": ROWS[:, 0]}
    )
    for data in (frame, [frame[:5], frame[5:]], frame.groupby(frame.index // 5)):
        np.testing.assert_array_equal([s.arrays["x"] for s in Samples(data, model(1, 5, 2))], ROWS.reshape(2, 1, 5, 2))
    with pytest.raises(DeploykitError, match=r"column 'Time' holds '2026-01-01.*no number"):
        Samples(frame, model(1, 5, 2, columns=("time", "load")))
    frame.loc[6, "Load"] = np.nan
    with pytest.raises(DeploykitError, match="row 7 under the header, column 'Load' is empty"):
        Samples(frame, model(1, 5, 2))


def test_every_command_takes_a_table(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("m (float[1,5,2] x) => (float[1,5,2] y) { y = Neg(x) }"), "m.onnx")
    (tmp_path / "log.csv").write_text(CLEAN)
    frame = pandas.read_csv("log.csv")
    built = deploykit.build("m.onnx", "b", columns=["load", "heat"], calibration=frame, fp32=True, seconds=0.01)
    assert built.passed and built.targets[0].verification.accuracy.samples == 2
    assert deploykit.verify("b/host", frame[:5]).accuracy.samples == 1
    cli("bench", "b/host", "--data", "log.csv", "--seconds", "0.01")
    cli("run", "b/host", "--data", "log.csv", "-o", "results")
    np.testing.assert_array_equal(np.load("results/log_001.npz")["y"], -ROWS[None, 5:])
    (tmp_path / "log.tsv").write_text(CLEAN.replace(",", "\t"))
    assert "Rename one" in cli("run", "b/host", "--data", ".", "-o", "more", status=2)
    cli("export", "m.onnx", "--columns", "load,heat", "--calibration", "log.csv", "-o", "e.onnx")
    assert "1 column(s)" in cli("export", "m.onnx", "--columns", "load", "-o", "e.onnx", status=2)
