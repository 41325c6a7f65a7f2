"""Control flow: which warpgroup of a workgroup runs next, and which of its threads."""

import numpy as np

from support.ptx import threads, warps
from support.ptx.barriers import Barriers
from support.ptx.copies import Copies
from support.ptx.faults import Fault, unknown
from support.ptx.mbarriers import Mbarriers
from support.ptx.memory import WINDOWS, SharedMemory
from support.ptx.ordering import Ordering, Unwatched
from support.ptx.register_pool import RegisterPool
from support.ptx.registers import Registers
from support.ptx.warps import WARP
from support.ptx.wgmma import Products

WARPGROUP = 4 * WARP
_DONE = 1 << 30
_MOST_TURNS = 2_000_000  # of one workgroup. A turn ends at each branch.

# Each returns None, or the threads that must stay at the instruction and try it again.
_MEANINGS = {
    **{name: getattr(threads, name) for name in ("mov", "cvta", "ld", "st", "atom", "prefetch")},
    **{"red": threads.atom, "fence": threads.fence, "membar": threads.fence},
    **{x: getattr(warps, x) for x in ("shfl", "vote", "elect", "ldmatrix", "stmatrix", "mma")},
    "cp": lambda group, step: group.copies.run(step),
    "wgmma": lambda group, step: group.products.run(step),
    "mbarrier": lambda group, step: group.mbarriers.run(group, step),
    "bar": lambda group, step: group.workgroup.barriers.run(group, step),
    "barrier": lambda group, step: group.workgroup.barriers.run(group, step),
    "setmaxnreg": lambda group, step: group.workgroup.register_pool.run(group, step),
}
# How many threads must be at an instruction before it runs.
_TOGETHER = {
    **dict.fromkeys(("bar", "barrier", "shfl", "vote", "elect"), WARP),
    **dict.fromkeys(("ldmatrix", "stmatrix", "mma", "setmaxnreg"), WARP),
    "wgmma": WARPGROUP,
}
_JUMPS = {"bra", "brx", "ret", "exit"}


class Workgroup:
    def __init__(self, entry, spaces, shared_bytes, number, count):
        self.entry, self.shared = entry, SharedMemory(entry, shared_bytes)
        self.spaces = spaces | {"shared": self.shared}
        self.barriers, self.mbarriers = Barriers(entry.threads), Mbarriers()
        self.register_pool, self.ordering = RegisterPool(entry), Unwatched()
        if any(step.name == "wgmma" for step in entry.instructions):
            self.ordering = Ordering(entry.threads // WARP, self.shared.chunk_count)
        self.signals = 0  # how often anything has happened that might end a wait
        self.symbols = spaces["param"].symbols | self.shared.symbols
        self.symbols |= {"%ctaid.x": number, "%nctaid.x": count, "%ntid.x": entry.threads}
        for axis in "yz":
            self.symbols |= {f"%{x}.{axis}": int(x[0] == "n") for x in ("tid", "ctaid", "nctaid")}
        self._groups = [Warpgroup(self, first) for first in range(0, entry.threads, WARPGROUP)]

    def run(self, producers_first):
        """After every signal, the first in line that can go on does."""
        turns = 0
        while line := [group for group in self._groups if group.places]:
            line.sort(key=lambda group: (group.products.any_issued, group.first_thread))
            signals, before = self.signals, turns
            for group in line if producers_first else reversed(line):
                while self.signals == signals and group.take_turn():
                    turns += 1
                    if turns > _MOST_TURNS:
                        raise self._deadlock(f"no end after {_MOST_TURNS} branches")
                if self.signals != signals:
                    break
            if (self.signals, turns) == (signals, before):
                raise self._deadlock("no warp can go on")
        self.mbarriers.close()

    def _deadlock(self, reason):
        lines = [line for group in self._groups for line in group.states()]
        lines += self.barriers.states() + self.mbarriers.states()
        return Fault("\n  ".join([f"deadlock: {reason}", *lines]))


class Warpgroup:
    """Up to 128 threads. Those at one instruction run it at once."""

    def __init__(self, workgroup, first_thread):
        self.workgroup, self.first_thread, self._entry = workgroup, first_thread, workgroup.entry
        self.spaces, self.shared = workgroup.spaces, workgroup.shared
        self.ordering, self.mbarriers = workgroup.ordering, workgroup.mbarriers
        self.threads = min(WARPGROUP, self._entry.threads - first_thread)
        numbers = first_thread + np.arange(self.threads, dtype=np.uint32)
        self.warp_of = numbers.astype(int) // WARP
        special = {"%tid.x": numbers, "%laneid": numbers % WARP}
        self.registers = Registers(self._entry.register_types, workgroup.symbols, special)
        self.copies, self.products = Copies(self), Products(self)
        self.everyone = self.active = np.ones(self.threads, bool)
        self._positions = np.zeros(self.threads, int)
        self.places = {0}  # the positions of those that have not left

    def take_turn(self):
        """Whether any thread moved. Those that need no others go first, so that all meet again."""
        steps = self._entry.instructions
        for at in sorted(self.places, key=lambda at: (steps[at].name in _TOGETHER, at)):
            present = self._positions == at
            if present.all():
                present = self.everyone
            elif size := _TOGETHER.get(steps[at].name):
                present = self._complete(present, size)
            if present.any() and self._run_from(at, present):
                self.places = set(self._positions.tolist()) - {_DONE}
                return True
        return False

    def _complete(self, present, size):
        """Those whose whole warp, or warpgroup, is here."""
        if size == WARPGROUP:
            return ~self.everyone
        accounted_for = present | (self._positions == _DONE)
        return present & accounted_for.reshape(-1, size).all(1).repeat(size)

    def _run_from(self, start, present):
        """Up to a branch, a wait, a signal, or a place where other threads may be needed."""
        is_part, workgroup, registers = present is not self.everyone, self.workgroup, self.registers
        others = set(self._positions[~present].tolist()) - {_DONE} if is_part else ()
        at, signals, stay = start, workgroup.signals, None
        while stay is None and workgroup.signals == signals:
            step = self._entry.instructions[at]
            if is_part and at != start and (at in others or step.name in _TOGETHER):
                break
            self.active, registers.mask = present, present if others else None
            at += 1
            try:
                if step.guard and not self._narrow(step, present):
                    continue
                if step.name in _JUMPS:
                    self._positions[present] = at
                    self._jump(step)
                    return True
                stay = _MEANINGS.get(step.name, threads.compute)(self, step)
            except Fault as fault:
                raise Fault(f"`{_brief(step)}`: {fault}") from None
            if stay is not None and not stay.any():
                stay = None
        self._positions[present] = at
        if stay is None:
            return True
        self._positions[stay] = at - 1
        return at - 1 != start or (present != stay).any()

    def _narrow(self, step, present):
        """To the threads whose guard holds. Returns whether there are any."""
        active = present & self.registers.get(step.guard, "pred")
        if (active != present).any():
            self.active = self.registers.mask = active
            if size := _TOGETHER.get(step.name):
                taking, skipping = (x.reshape(-1, size).any(1) for x in (active, present & ~active))
                if (taking & skipping).any():
                    raise Fault("only some threads reach it")
        return active.any()

    def _jump(self, step):
        labels = self._entry.labels
        if step.name == "bra":
            self._positions[self.active] = labels[step.operands[0]]
        elif step.name == "brx":
            index, table = step.operands
            targets = np.array([labels[x] for x in self._entry.jump_tables[table]])
            self._positions[self.active] = targets[self.registers.get(index, "u32")[self.active]]
        else:
            self.copies.leave(self.active)
            self._positions[self.active] = _DONE
            gone = (self._positions == _DONE).reshape(-1, WARP).all(1).repeat(WARP)
            self.workgroup.barriers.leave(len(self.warps(gone & self.active)))
            self.signal()

    def states(self):
        for at in sorted(self.places):
            numbers = self.first_thread + np.flatnonzero(self._positions == at)
            step = self._entry.instructions[at]
            yield f"{len(numbers)} threads from number {numbers[0]} are at `{_brief(step)}`"

    # What the instructions build on.

    def signal(self):
        self.workgroup.signals += 1

    def warps(self, threads=None):
        """The numbers, in the workgroup, of the warps of the active threads or of these."""
        threads = self.active if threads is None else threads
        return self.warp_of[::WARP][threads.reshape(-1, WARP).any(1)]

    def uniform(self, operand, kind, threads=None):
        values = self.registers.get(operand, kind)[self.active if threads is None else threads]
        if (values != values[0]).any():
            raise Fault(f"{operand} differs between threads")
        return values[0].item()

    def addresses(self, address, space):
        if space == "shared":
            return (self.registers.get(address.base, "s32") + address.offset).astype(np.int64)
        return self.registers.get(address.base, "s64") + address.offset

    def resolve(self, addresses, sample=0):
        """The memory of generic addresses, going by one of them, and their places in it."""
        space = next(
            (x for x, at in WINDOWS.items() if at == addresses[sample] >> 60 << 60), "global"
        )
        return self.spaces[space], addresses - WINDOWS[space]

    def place(self, step, address, everyone=False):
        """The memory that an instruction names, and the addresses of the active threads."""
        named = (x.partition("::")[0] for x in step.suffixes)
        space = next((x for x in named if x in (*WINDOWS, "local", "const")), None)
        addresses = self.addresses(address, space)
        if space:
            if space not in self.spaces:
                raise unknown(f"{space} memory")
            memory = self.spaces[space]
        else:
            memory, addresses = self.resolve(addresses, self.active.argmax())
        return memory, addresses if everyone else addresses[self.active]

    def write(self, memory, addresses, rows, threads):
        memory.write(addresses, rows)
        if memory is self.shared:
            self.ordering.write(addresses, self.warp_of[threads])


def _brief(step):
    return step.text if len(step.text) < 200 else f"{step.text[:90]} ... {step.text[-90:]}"
