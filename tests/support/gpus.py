"""The GPU targets that tests go through, and their lowerings."""

from dataclasses import replace

import numpy as np

from attnc.backends.gpu.emit import hsaco, ptxas
from attnc.backends.targets.gpu import GPUS
from attnc.calls.plan import scalars_of
from attnc.calls.prepare import by_regime
from attnc.compiler.search import search
from attnc.runtime.arrays.view import view_of
from attnc.runtime.emulator import emulate
from support.running import _prepared

ALL = GPUS | {
    "vulkan with subgroups and f16": replace(
        GPUS["vulkan"], lanes=8, converts_f16=True, memory_limit_bytes=32_768
    ),
    "gfx942 with 32 rows": GPUS["gfx942"].held_to("mfma_32x32x8"),
    "gfx950 with 32 rows": GPUS["gfx950"].held_to("mfma_32x32x16"),
}
CONSUMER = ("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200")
# The others differ from one of these only in their sizes, and gfx90a in its denormals.
# wgpu's code is vulkan's.
DISTINCT = [x for x in ALL if x not in ("gfx90a", *CONSUMER, "sm_86", "sm_89", "sm_90", "wgpu")]


def assert_fits(lowering, limit, *, may_spill=False):
    target = lowering.target
    assert 0 < lowering.arena_bytes <= limit
    if target.vendor == "amd":
        kernels = hsaco.metadata(lowering.code)["amdhsa.kernels"]
        assert max(x[".group_segment_fixed_size"] for x in kernels) == lowering.arena_bytes
        in_memory = [x[".vgpr_spill_count"] + x[".private_segment_fixed_size"] for x in kernels]
        assert may_spill or not any(in_memory)
    elif target.vendor == "nvidia":
        reports = ptxas.usage(lowering.code, target.name)
        assert may_spill or all(x.spills == 0 for x in reports)


class Lowered:
    """A call's kernels, to look at or to run in the emulator, as they are or changed."""

    def __init__(self, target, q, k, v, memory_limit=None, **options):
        gpu = ALL[target] if isinstance(target, str) else target
        call, schedule = _prepared(q, k, v, options)
        (self._call,) = by_regime(call)
        limit = memory_limit or gpu.memory_limit_bytes
        self.tiling, self.lowering, self.notes = search(self._call.op, schedule, gpu, limit)

    def run(self, program=None, target=None, banks=None):
        call = self._call
        out = np.full(call.shape("out"), np.nan, call.op.out.dtype.numpy)
        tensors = call.tensors | {"out": view_of("out", out)}
        program, target = program or self.lowering.lane, target or self.lowering.target
        emulate(program, target, tensors, scalars_of(call), banks=banks)
        return out
