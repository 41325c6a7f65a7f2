"""Programs from `torch.export` load in a new process, and in later releases."""

import pytest
import torch
from support import exported
from support.in_torch import assert_close, gradients_of, one_thread  # noqa: F401
from support.paths import STORED
from support.running import run_python

import attnc  # noqa: F401

RELEASED = STORED / "release_1" / "exported.pt2"


def test_the_first_releases_program_runs_with_gradients():
    inputs, found = exported.inputs(29), []
    for layer in (torch.export.load(RELEASED).module(), exported.Layer()):
        torch.manual_seed(0)
        results = layer(*inputs)
        found.append((results, gradients_of(results, inputs)))
    assert_close(*found)


@pytest.mark.parametrize(
    "imports",
    [
        "attnc, torch",
        pytest.param("torch, attnc", marks=pytest.mark.thorough),
        pytest.param("attnc.torch, torch", marks=pytest.mark.thorough),
    ],
)
def test_importing_attnc_is_enough_to_load(imports):
    source = f"""
        import {imports}
        layer = torch.export.load({str(RELEASED)!r}).module()
        print(layer(torch.ones(2, 5, 4, 16), torch.zeros(5, 5))[0].mean().item())
        print(type(torch.__spec__.loader).__module__)
    """
    mean, loader = run_python(source).split()
    assert float(mean) == pytest.approx(1) and "attnc" not in loader
