"""Calls on sm_90a's kernels of two teams, as the search would first try them, or changed."""

from dataclasses import replace
from functools import lru_cache

from attnc.algorithm.programs import program_of
from attnc.backends.artifact import Artifact
from attnc.backends.gpu.stages import BACKENDS
from attnc.backends.gpu.teams.supply import Teamwork
from attnc.backends.pipeline import Lowering
from attnc.backends.targets.gpu import GPUS
from attnc.calls.plan import plan_on
from attnc.calls.prepare import by_regime
from attnc.compiler import gpu_model
from attnc.runtime.devices.emulation import Emulator
from support.running import _prepared

HOPPER = GPUS["sm_90a"]
EMULATOR = Emulator(HOPPER, None)


class InTeams:
    """Like `attnc.attention`, and with no assembler to wait for. `choices` are `Teamwork`'s.

    `change` takes the lane program's kernel of teams, and gives another.
    """

    def __init__(self, device=EMULATOR, change=None, **choices):
        self._device, self._change, self._choices = device, change, tuple(choices.items())
        self.kernels = []  # of teams, in the last call

    def __call__(self, q, k, v, **options):
        call, schedule = _prepared(q, k, v, options)
        self.kernels = []
        parts = [(part, self._artifact(part.op, schedule)) for part in by_regime(call)]
        return plan_on(self._device, call, parts).run()

    def _artifact(self, op, schedule):
        lowering = _lowering(op, schedule, self._choices)
        self.kernels += [kernel for kernel in lowering.lane.kernels if kernel.has_teams]
        if self._change:
            lowering = _changed(lowering, self._change)
        code = b"" if self._device is EMULATOR else lowering.code
        signature, plan = lowering.backend.interface(lowering)
        report = {"memory_bytes": lowering.arena_bytes}
        return Artifact(HOPPER, code, signature, report, plan=plan, lower=lambda: lowering)


@lru_cache(maxsize=8)
def _lowering(op, schedule, choices):
    ranked = gpu_model.ranked(op, schedule, HOPPER)
    best = next(x for x in ranked if x.memory_bytes <= HOPPER.memory_limit_bytes)
    tactics = best.tactics
    if isinstance(tactics, Teamwork):
        tactics = replace(tactics, **dict(choices))
    return Lowering(BACKENDS["nvidia"], program_of(op, best.tiling), HOPPER, tactics)


@lru_cache(maxsize=1)
def _changed(lowering, change):
    kernels = tuple(change(x) if x.has_teams else x for x in lowering.lane.kernels)
    changed = replace(lowering)
    changed._made.update(plan=lowering["plan"], lane=replace(lowering.lane, kernels=kernels))
    return changed
