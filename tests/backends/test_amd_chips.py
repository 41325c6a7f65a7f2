"""AMD's chips: their register files, and the attention that IREE's users bring to them."""

import itertools
import re

import numpy as np
import pytest
from support.accuracy import assert_accurate
from support.arrays import normal, qkv, transposed
from support.gpus import CONSUMER, assert_fits
from support.marks import first
from support.mlir import compiled

import attnc
from attnc.backends.gpu.emit.module import gpu_machine
from attnc.backends.targets.gpu import GPUS
from attnc.compiler.occupancy import resident

_EMPTY_KERNEL = """
define amdgpu_kernel void @at_most_{0}() "amdgpu-flat-work-group-size"="64,64"
    "amdgpu-waves-per-eu"="1,{0}" {{ ret void }}
"""


@pytest.mark.parametrize("name", [x.name for x in GPUS.values() if x.vendor == "amd"])
def test_register_files_are_as_llvm_knows_them(name):
    """Told to let at most so many subgroups share a file, it takes the fewest registers that do."""
    target = GPUS[name]
    counts = range(6, 11 if target.lanes == 32 else 8)  # each of these has a step to itself
    module = 'target triple = "amdgcn-amd-amdhsa"' + "".join(map(_EMPTY_KERNEL.format, counts))
    taken = re.findall(r"amdhsa_next_free_vgpr (\d+)", gpu_machine(target).assembly(module))
    for count, registers in zip(counts, map(int, taken), strict=True):
        fewer, enough = (resident(target, 4 * target.lanes, 0, registers - x) for x in (1, 0))
        assert fewer > count == enough


def configured(rng, target):
    q, k, v = qkv(rng, 70, 45, batch=(), d=64, dtype="f16")
    return compiled("gpu_config", target=target, emulate=True), (q, k, v), {}


def decoding(rng, target):
    q, k, v = qkv(rng, 1, 150, d=128, dtype="f16")
    arrays, options = (q, k, transposed(v)), {"mask": normal(rng, (2, 2, 1, 150), "f16")}
    return attnc.compile(attnc.describe(*arrays, **options), target, emulate=True), arrays, options


def sdxl(d):
    def case(rng, target):
        large = np.broadcast_to(np.zeros(d, np.float16), (1, 4096, d))
        kernel = attnc.compile(attnc.describe(large, large, large), target, emulate=True)
        return kernel, qkv(rng, 40, 70, batch=(), heads=1, d=d, dtype="f16"), {}

    return case


CASES = {"configured": configured, "decoding": decoding, "unet": sdxl(64), "vae": sdxl(512)}


@pytest.mark.parametrize(("case", "target"), first(2, itertools.product(CASES, CONSUMER)))
def test_consumer_chips_fit_spill_nothing_and_match(rng, case, target):
    kernel, arrays, options = CASES[case](rng, target)
    assert_fits(kernel._compiled.lower(), 65_536)
    assert_accurate(kernel(*arrays, **options), *arrays, **options)
