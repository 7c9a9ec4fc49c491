import re
import runpy
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch import version


@pytest.mark.parametrize("installed", ["1.13.1", "2.7.1+cpu", "2.15.0.dev20261001", "2.16.0+cu130", "3.0.0"])
def test_an_untested_release_is_refused(monkeypatch, installed):
    monkeypatch.setattr(torch, "__version__", installed)
    with pytest.raises(DeploykitError, match=re.escape(f"needs PyTorch 2.8 to 2.14, and this is {installed}.")):
        runpy.run_path(version.__file__)


@pytest.mark.parametrize("installed", ["2.8.0a0+git5228986", "2.9.1", "2.10.0+cpu", "2.14.9"])
def test_any_build_of_a_release_in_the_range_is_taken(monkeypatch, installed):
    monkeypatch.setattr(torch, "__version__", installed)
    assert runpy.run_path(version.__file__)["NEWEST"] == version.NEWEST


def test_the_extra_and_the_makefile_have_the_same_bounds(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    (extra,) = [each for each in map(Requirement, project["optional-dependencies"]["torch"]) if each.name == "torch"]
    taken = list(extra.specifier.filter(f"2.{minor}" for minor in range(100)))
    tested = re.search(r"TORCH_VERSIONS \?= (\d+\.\d+)\S* (\d+\.\d+)", (pytestconfig.rootpath / "Makefile").read_text())
    assert (taken[0], taken[-1]) == tested.groups() == (version.OLDEST, version.NEWEST)
