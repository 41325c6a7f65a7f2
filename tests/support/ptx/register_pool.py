"""setmaxnreg: warpgroups hand registers to each other, and wait for those that are not free."""

from support.ptx.faults import Fault, unknown

_REGISTERS_PER_SM = 65_536


class RegisterPool:
    def __init__(self, entry):
        """Only ptxas knows what a thread starts with, so this is the most that it could be."""
        resident = entry.threads * entry.limits.get("minnctapersm", 1)
        self._at_entry = min(_REGISTERS_PER_SM // resident, entry.limits.get("maxnreg", 256))
        self._at_entry -= self._at_entry % 8
        self._held, self._free = {}, [0] * 4  # by warp, and by its place in a warpgroup

    def run(self, group, step):
        if step.suffixes not in [(x, "sync", "aligned", "u32") for x in ("inc", "dec")]:
            raise unknown()
        wanted = int(step.operands[0], 0)
        if wanted not in range(24, 257, 8):
            raise Fault("the count must be a multiple of 8, from 24 to 256")
        stay = group.active.copy()
        # The ISA wants a whole warpgroup at one instruction, but Triton parts its idle warps.
        for warp in group.warps().tolist():
            more = wanted - self._held.get(warp, self._at_entry)
            if warp in self._held and more and (more > 0) != ("inc" in step.suffixes):
                raise Fault(f"the warp holds {self._held[warp]} registers")
            if more <= self._free[warp % 4]:
                self._held[warp] = wanted
                self._free[warp % 4] -= more
                stay &= group.warp_of != warp
                group.signal()
        return stay
