import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import deploykit
from deploykit import DeploykitError
from deploykit.graph import files

DENSE = "g (float[T, 32] x) => (float[T, 32] y) { y = MatMul(x, w) }"


@pytest.fixture
def external(onnx_file, normal, tmp_path):
    (folder := tmp_path / "模型 folder").mkdir()
    model = onnx.load(onnx_file(DENSE, w=normal(32, 32)))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def test_external_data_ends_up_inside(export, external, normal):
    x, w = normal(2, 32), np.fromfile(external.with_name("weights.bin"), np.float32).reshape(32, 32)
    graph = export(external)
    assert graph.result.bytes > w.nbytes
    assert_allclose(graph.run({"x": x})["y"], x @ w, atol=1e-5)


def test_missing_or_short_external_data(refusal, external):
    (data := external.with_name("weights.bin")).write_bytes(bytes(100))
    assert "a tensor's data cannot be read" in refusal(external)
    data.unlink()
    assert "weights.bin, which is missing" in refusal(external)


def test_external_data_must_stay_in_the_folder(refusal, external, tmp_path):
    external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("weights.bin").symlink_to(tmp_path / "weights.bin")
    assert "outside the model's folder" in refusal(external)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    external.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(external)


def test_truncated_and_foreign_files(refusal, onnx_file, normal):
    whole = (path := onnx_file(DENSE, w=normal(32, 32))).read_bytes()
    for data in (b"", whole[:50], whole[:-3], b"PK\x03\x04 an archive", b"<html>Not found</html>"):
        path.write_bytes(data)
        assert refusal(path).startswith(f"{path} is not a valid ONNX model")
    path.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(path)
    assert "does not exist" in refusal(path.with_name("absent.onnx"))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(nowhere)", "nowhere"),
        ("a = Relu(y) y = Relu(a)", "cycle"),
        ("y = Rilu(x)", "is a Rilu, which is no standard ONNX operator"),
        ("y = Add(x)", "Add"),
        ("y = GRU(x)", "GRU"),
    ],
)
def test_broken_graphs(refusal, onnx_file, nodes, message):
    said = refusal(path := onnx_file(f"g (float[T] x) => (float[T] y) {{ {nodes} }}"))
    assert said.startswith(str(path)) and message in said


def test_nodes_out_of_order(export, onnx_file):
    graph = export(onnx_file("g (float[T] x) => (float[T] y) { y = Neg(a) a = Relu(x) }"))
    assert graph.run({"x": np.float32([-1, 2])})["y"].tolist() == [0, -2]


def test_limit_on_size_holds_before_any_data_is_read(refusal, external):
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].dims[:] = [1 << 20, 1 << 20]
    external.write_bytes(model.SerializeToString())
    assert "the limit is 1,024" in refusal(external)


def test_limit_on_nodes(refusal, onnx_file):
    model = onnx.load(path := onnx_file("g (float[T] x) => (float[T] y) { y = Relu(x) }"))
    model.graph.node.extend([model.graph.node[0]] * files.MAX_NODES)
    onnx.save(model, path)
    assert "100,001 nodes" in refusal(path)


def test_limit_on_nesting(refusal, onnx_file):
    nodes = "y0 = Relu(x)"
    for depth in range(1, files.MAX_NESTING + 2):
        nodes = f"""y{depth} = If(c) <then_branch = a () => (float y{depth - 1}) {{ {nodes} }},
            else_branch = b () => (float n) {{ n = Neg(x) }}>"""
    assert "over 16 deep" in refusal(onnx_file(f"g (float x, bool c) => (float y{depth}) {{ {nodes} }}"))


def test_limit_on_functions_that_multiply(refusal, onnx_file):
    heading = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    functions = [f"{heading} F{n} (a) => (c) {{ b = own.F{n + 1}(a) c = own.F{n + 1}(b) }}" for n in range(40)]
    text = (
        f"g (float x) => (float y) {{ y = own.F0(x) }} {' '.join(functions)} {heading} F40 (a) => (b) {{ b = Neg(a) }}"
    )
    assert "expand to over 100,000 nodes" in refusal(onnx_file(text, domains=', "own": 1'))


def test_only_deploykits_own_files_are_replaced(onnx_file, normal, tmp_path):
    source, theirs = onnx_file(DENSE, w=normal(32, 32)), onnx_file(DENSE, file="theirs.onnx", w=normal(32, 32))
    before = theirs.read_bytes()
    for output, message in ((theirs, "no model that deploykit wrote"), (source, "is the source"), (tmp_path, "exists")):
        with pytest.raises(DeploykitError, match=message):
            deploykit.export(source, output)
    assert theirs.read_bytes() == before
    ours = deploykit.export(source, tmp_path / "new" / "ours.onnx").path
    assert deploykit.export(source, ours, shape={"x": [2, 32]}).inputs[0].shape == (2, 32)
