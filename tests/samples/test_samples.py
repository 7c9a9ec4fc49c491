import io
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest

from deploykit.errors import DeploykitError
from deploykit.graph.interface import model_interface
from deploykit.graph.made_up import random_samples
from deploykit.graph.reference import Reference
from deploykit.samples import Samples, save_arrays
from tests.graphs import in_memory

ONE_INPUT = "g (float[T, 3] x) => (float[T, 3] y) { y = Relu(x) }"
TWO_INPUTS = "g (float[T, 3] x, int32[T] k) => (float[T, 3] y, int32[T] z) { y = Relu(x) z = Identity(k) }"
WITH_STATE = "g (float[3] x, float[3] h) => (float[3] y, float[3] hn) { hn = Add(x, h) y = Relu(hn) }"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def read(data, text=ONE_INPUT, **metadata):
    return list(Samples(data, model_interface(in_memory(text, **metadata))))


def onnx_folder(path, name=""):
    (path / "test_data_set_0").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(X, name), path / "test_data_set_0/input_0.pb")
    return path


def saved(path, save, *arrays, **named):
    with path.open("wb") as file:
        save(file, *arrays, **named)
    return path


FORMS = {
    "folder": lambda path: saved(path / "a.npz", np.savez, x=X).parent,
    "one file": lambda path: str(saved(path / "a.npz", np.savez, x=X)),
    "compressed, in capitals": lambda path: saved(path / "A.NPZ", np.savez_compressed, x=X).parent,
    "unnamed": lambda path: saved(path / "a.npz", np.savez, X),
    "npy": lambda path: saved(path / "a.npy", np.save, X).parent,
    "float64": lambda path: saved(path / "a.npy", np.save, np.float64(X)),
    "big-endian, by columns": lambda path: saved(path / "a.npy", np.save, np.asfortranarray(X.astype(">f4"))),
    "onnx folders": onnx_folder,
    "one onnx folder": lambda path: onnx_folder(path, "x") / "test_data_set_0",
    "list": lambda path: [X],
    "array": lambda path: X,
    "stacked arrays": lambda path: X[None],
    "dict": lambda path: {"x": X},
    "generator of dicts": lambda path: ({"x": X.tolist()} for _ in range(1)),
    "tuples": lambda path: [(X,)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sample_every_time(form, tmp_path):
    samples = Samples(FORMS[form](tmp_path), model_interface(in_memory(ONE_INPUT)))
    for _ in range(2):
        (sample,) = samples
        np.testing.assert_array_equal(sample.arrays["x"], X, strict=True)
        assert sample.arrays["x"].flags.c_contiguous


def test_tensors_that_need_gradients():
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(read(iter([torch.tensor(X, requires_grad=True)]))[0].arrays["x"], X)


def test_stray_files_are_passed_over_and_numbers_sort_as_numbers(tmp_path):
    for name in ("10", "9"):
        np.savez(tmp_path / f"{name}.npz", x=X, label=7)
    for stray in ("README.md", ".DS_Store", "._9.npz"):
        (tmp_path / stray).write_text("not a sample")
    (tmp_path / "old.npz").mkdir()
    assert [(sample.name, sample.extras) for sample in read(tmp_path)] == [("9", {"label": 7}), ("10", {"label": 7})]


K = np.int32([1, 2])
BAD = {
    "no array named 'k'": {"x": X, "K": K},
    r"shape \[6\], but the model takes \[T, 3\]": {"x": X.ravel(), "k": K},
    r"shape \[2, 2\]": {"x": X[:, :2], "k": K},
    "T is 1 in 'k', but 2": {"x": X, "k": K[:1]},
    "empty": {"x": X[:0], "k": K[:0]},
    "over its limit of 4": {"x": np.zeros((5, 3)), "k": np.zeros(5, int)},
    "'k' is float64": {"x": X, "k": K + 0.5},
    "'x' is int16": {"x": np.int16(X), "k": K},
    "'x' is <U": {"x": X.astype(str), "k": K},
    "NaN": {"x": X * np.nan, "k": K},
    "infinity": {"x": X + np.inf, "k": K},
    "do not fit the model's float32": {"x": np.float64(X) * 1e300, "k": K},
    "do not fit the model's int32": {"x": X, "k": np.int64(K) << 40},
    "pickle": {"x": np.array([{}]), "k": K},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_sample_is_refused_by_name(cause, tmp_path):
    np.savez(tmp_path / "bad.npz", **BAD[cause])
    with pytest.raises(DeploykitError, match=rf"bad\.npz: .*{cause}"):
        read(tmp_path, TWO_INPUTS, limits={"T": 4})


def test_a_cut_or_altered_file_is_read_rightly_or_refused(tmp_path):
    path = saved(tmp_path / "a.npz", np.savez_compressed, x=X)
    whole, model, refused = path.read_bytes(), in_memory(ONE_INPUT), 0
    flipped = [whole[:i] + bytes([whole[i] ^ 0xFF]) + whole[i + 1 :] for i in range(len(whole))]
    for content in [whole[:i] for i in range(len(whole))] + flipped:
        path.write_bytes(content)
        try:
            np.testing.assert_array_equal(Samples(path, model_interface(model))[0].arrays["x"], X)
        except DeploykitError as error:
            refused += "a.npz" in str(error)
    assert refused > len(whole)


@pytest.mark.parametrize(("rows", "cause"), [(10**12, "over the limit"), (10**8, "cut short")])
def test_a_header_is_not_believed(rows, cause, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, 3)})
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(DeploykitError, match=rf"huge\.npz: .*{cause}"):
        read(tmp_path)


def test_data_without_usable_samples(tmp_path):
    for data, cause in [(tmp_path / "gone", "does not exist"), (tmp_path, "holds no samples"), ([], "no samples")]:
        with pytest.raises(DeploykitError, match=cause):
            read(data)
    np.save(tmp_path / "a.npy", X)
    with pytest.raises(DeploykitError, match=r"a\.npy: .*unnamed"):
        read(tmp_path, TWO_INPUTS)
    np.savez(tmp_path / "a.npz", x=X)
    with pytest.raises(DeploykitError, match="2 samples named 'a'"):
        read(tmp_path)


def test_a_sample_of_a_model_with_state_is_a_stream():
    samples = Samples([X], model_interface(in_memory(WITH_STATE, state={"h": "hn"})))
    assert [call["x"].tolist() for call in samples.interface.calls(samples[0].arrays)] == X.tolist()
    with pytest.raises(DeploykitError, match="leading axis for the calls"):
        read([X[0]], WITH_STATE, state={"h": "hn"})
    with pytest.raises(DeploykitError, match="'h' is state"):
        read([{"x": X, "h": X}], WITH_STATE, state={"h": "hn"})


def test_memory_does_not_grow_with_the_number_of_samples():
    model = in_memory(ONE_INPUT)
    tracemalloc.start()
    rows = sum(
        len(s.arrays["x"])
        for s in Samples((np.ones((20_000, 3), np.float32) for _ in range(100)), model_interface(model))
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 2_000_000
    assert peak < 10 * 240_000


def test_any_name_can_be_saved(tmp_path):
    arrays = {name: X + i for i, name in enumerate(["file", "allow_pickle", "a/b:0", "<script>"])}
    save_arrays(tmp_path / "a.npz", arrays)
    np.testing.assert_equal(dict(np.load(tmp_path / "a.npz")), arrays)


@pytest.mark.parametrize("tokens", ["int32", "float"])
def test_random_samples_have_valid_tokens_and_lengths(tokens):
    text = f"""g ({tokens}[T, batch] tokens, int64[batch] lengths) => (float[T, 1, batch, 2] y) {{
        index = Cast<to = 7>(tokens)
        x = Gather(table, index)
        steps = Cast<to = 6>(lengths)
        y = RNN<hidden_size = 2>(x, W, R, , steps) }}"""
    model = in_memory(text, {"table": (7, 3), "W": (1, 2, 3), "R": (1, 2, 2)}, limits={"T": 20})
    samples = random_samples(model)
    assert {int(token) for sample in samples for token in sample.arrays["tokens"].flat} == set(range(7))
    assert samples[0].arrays["lengths"].tolist() == [20]
    assert Reference(model).run(samples[0].arrays)["y"].all()
    np.testing.assert_equal(samples[3].arrays, random_samples(model)[3].arrays)
