import numpy as np
import pytest

from deploykit.compiler.kernels import primitives, tir
from deploykit.compiler.kernels.assembly import generate
from deploykit.compiler.kernels.cache import FOLDER_VARIABLE
from tests.compiler.running import compiled, parse


def assembly(target="rk3588", factor=1.5):
    """As a new process would make it."""
    generate.cache_clear()
    text = "g (float[64] x) => (float[64] y) { s = Mul(x, k)  y = Tanh(s) }"
    return compiled(parse(text, k=np.float32(factor)), target).assembly


@pytest.fixture
def generated(tmp_path, monkeypatch):
    """Counts the kernels that TVM compiles, with an empty cache."""
    calls, to_assembly = [], tir.to_assembly
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(tir, "to_assembly", lambda *arguments: calls.append(1) or to_assembly(*arguments))
    yield calls
    generate.cache_clear()


def test_a_kernel_is_compiled_once(generated):
    assert assembly() == assembly()
    assert len(generated) == 1


def test_whatever_changes_a_kernel_changes_its_key(generated, monkeypatch):
    texts = [assembly(), assembly("rk3568"), assembly("android-arm64"), assembly(factor=1.5 + 2**-23)]
    monkeypatch.setitem(primitives.PRIMITIVES, "tanh", primitives.PRIMITIVES["erf"])
    assert len({*texts, assembly()}) == len(generated) == 5


def test_a_process_remembers_a_kernel_for_its_own_target_only():
    model = parse("g (float[64] x) => (float[64] y) { y = Tanh(x) }")
    generate.cache_clear()
    first, other, again = (compiled(model, target).assembly for target in ("rk3588", "rk3568", "rk3588"))
    assert first == again != other and generate.cache_info().hits == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:200] + bytes([own[200] ^ 1]) + own[201:],
        lambda own, other: b"",
        lambda own, other: other,
    ],
    ids=["cut short", "one bit changed", "emptied", "another kernel"],
)
def test_a_damaged_entry_is_made_again(generated, tmp_path, damage):
    right = assembly()
    (own,) = (tmp_path / "cache").iterdir()
    assembly(factor=2)
    (other,) = set((tmp_path / "cache").iterdir()) - {own}
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert assembly() == assembly() == right
    assert len(generated) == 3


def test_a_cache_that_cannot_be_written_is_done_without(generated, tmp_path):
    (tmp_path / "cache").touch()
    assert assembly() == assembly()
    assert len(generated) == 2
