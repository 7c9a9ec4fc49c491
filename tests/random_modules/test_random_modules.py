"""A few of the random modules. `python -m tests.random_modules` tries as many as it is asked to."""

import pytest

from tests.random_modules.checking import check


@pytest.mark.parametrize("seed", range(10000, 10008))
def test_the_capture_is_exact(seed, tmp_path):
    check(seed, tmp_path, compiles=False, small=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [6, 7, 8])
def test_the_library_is_exact(seed, tmp_path):
    check(seed, tmp_path)
