"""Calls on sm_90a's kernels of two teams, as the search would first try them."""

from dataclasses import replace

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
    """Like `attnc.attention`, with no assembler to wait for. `choices` are `Teamwork`'s."""

    def __init__(self, device=EMULATOR, **choices):
        self.device, self._choices, self._lowerings = device, choices, {}

    @property
    def kernels(self):
        """Those of teams, among all that it has run."""
        return [x for each in self._lowerings.values() for x in each.lane.kernels if x.has_teams]

    def __call__(self, q, k, v, **options):
        return self.plan(q, k, v, **options).run()

    def plan(self, q, k, v, **options):
        call, schedule = _prepared(q, k, v, options)
        parts = [(part, self._artifact(part.op, schedule)) for part in by_regime(call)]
        return plan_on(self.device, call, parts)

    def _artifact(self, op, schedule):
        if (op, schedule) not in self._lowerings:
            self._lowerings[op, schedule] = self._lowering(op, schedule)
        lowering = self._lowerings[op, schedule]
        code = b"" if self.device is EMULATOR else lowering.code
        signature, plan = lowering.backend.interface(lowering)
        report = {"memory_bytes": lowering.arena_bytes}
        return Artifact(HOPPER, code, signature, report, plan=plan, lower=lambda: lowering)

    def _lowering(self, op, schedule):
        ranked = gpu_model.ranked(op, schedule, HOPPER)
        best = next(x for x in ranked if x.memory_bytes <= HOPPER.memory_limit_bytes)
        tactics = best.tactics
        if isinstance(tactics, Teamwork):
            tactics = replace(tactics, **self._choices)
        return Lowering(BACKENDS["nvidia"], program_of(op, best.tiling), HOPPER, tactics)
