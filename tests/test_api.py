"""The package's public names."""

import subprocess
import sys

import pytest

import emsim
import emsim.api


def test_each_public_name_is_that_of_the_api_module():
    assert dir(emsim) == sorted(emsim.api.__all__)
    for name in emsim.__all__:
        assert getattr(emsim, name) is getattr(emsim.api, name)
    assert not hasattr(emsim, "Scenery")


@pytest.mark.slow
def test_a_name_imports_only_what_it_needs():
    program = "import sys, emsim; emsim.simulate, emsim.Dipole, emsim.ForwardModel; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not modules & {"emsim.api", "emsim.studies", "matplotlib", "torch"}
