"""Barriers in shared memory, which count arrivals and bytes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support.ptx.faults import Fault, unknown
from support.ptx.memory import RUBBISH

_DEFAULTS = {"shared", "shared::cluster", "b64", "release", "acquire", "cta", "cluster"}
_LIMIT = 1 << 20  # of either count


class Late(NamedTuple):
    """Asynchronous work that reports to an mbarrier."""

    land: Callable  # finishes it, and returns a message for `Ordering`
    arrivals: int = 0
    size_bytes: int = 0


class Mbarrier:
    def __init__(self, expected):
        if not 0 < expected < _LIMIT:
            raise Fault(f"an mbarrier cannot expect {expected} arrivals")
        self.expected = self.pending = expected
        self.phase = self.pending_bytes = 0
        self.late = []
        self._was_seen = True  # whether a wait has passed since the last phase ended
        self._gathered = self.message = 0  # of this phase, and of those that have ended

    def update(self, arrivals=0, size_bytes=0, message=0):
        if arrivals and not self._was_seen:
            raise Fault("it arrives in a new phase, and nobody has waited for the last")
        self.pending -= arrivals
        self.pending_bytes += size_bytes
        self._gathered = np.maximum(self._gathered, message)
        if self.pending < 0:
            raise Fault(f"more than the {self.expected} expected arrivals fall in one phase")
        if abs(self.pending_bytes) >= _LIMIT:
            raise Fault("the mbarrier's count of bytes overflows")
        if not (self.pending or self.pending_bytes):
            self.phase, self.pending = self.phase + 1, self.expected
            self._was_seen, self.message = False, self._gathered

    def has_left(self, parity):
        """Work lands only if this wait needs it, and only as much as ends the phase."""
        if (
            self.phase & 1 == parity
            and sum(x.arrivals for x in self.late) >= self.pending
            and sum(x.size_bytes for x in self.late) >= self.pending_bytes
        ):
            while self.late and self.phase & 1 == parity:
                land, arrivals, size_bytes = self.late.pop(0)
                self.update(arrivals, -size_bytes, land())
        self._was_seen |= self.phase & 1 != parity
        return self.phase & 1 != parity

    def __str__(self):
        arrivals = self.pending - sum(x.arrivals for x in self.late)
        size_bytes = self.pending_bytes - sum(x.size_bytes for x in self.late)
        return f"phase {self.phase} lacks {arrivals} arrivals and {size_bytes} bytes"


class Mbarriers:
    """Those of one workgroup."""

    def __init__(self):
        self._by_address = {}

    def at(self, address):
        if address not in self._by_address:
            raise Fault(f"no mbarrier has been initialised at {address:#x}")
        return self._by_address[address]

    def _places(self, group, step, address):
        memory, addresses = group.place(step, address, everyone=True)
        if memory is not group.shared:
            raise Fault("an mbarrier must lie in shared memory")
        for at in sorted(set(addresses[group.active].tolist())):
            yield at, group.active & (addresses == at)

    def named_by(self, group, step, address):
        """Each mbarrier that the active threads name, with those that name it."""
        return [(self.at(at), threads) for at, threads in self._places(group, step, address)]

    def run(self, group, step):
        match [x for x in step.suffixes if x not in _DEFAULTS], step.operands:
            case ["try_wait", "parity"], (result, address, parity, *_):
                return self._wait(group, step, result, address, parity)
            case ["init"], (address, count):
                for at, threads in self._places(group, step, address):
                    # Its bytes are opaque. Writing them checks their place.
                    group.shared.write(np.array([at]), np.full((1, 8), RUBBISH, np.uint8))
                    self._retire(at)
                    self._by_address[at] = Mbarrier(group.uniform(count, "u32", threads))
            case ["inval"], (address,):
                for at, _ in self._places(group, step, address):
                    self.at(at)
                    self._retire(at)
            case ["arrive"], (state, address, *count):
                self._update(group, step, address, count[0] if count else "1", "0")
                group.registers.set(state, group.registers.get("-1", "b64"))
            case ["arrive", "expect_tx"], (state, address, size_bytes):
                self._update(group, step, address, "1", size_bytes)
                group.registers.set(state, group.registers.get("-1", "b64"))
            case ["expect_tx"] | ["expect_tx", "relaxed"], (address, size_bytes):
                self._update(group, step, address, "0", size_bytes)
            case _:
                raise unknown()
        return None

    def _update(self, group, step, address, *counts):
        for barrier, threads in self.named_by(group, step, address):
            arrivals, size_bytes = (
                int(group.registers.get(x, "u32")[threads].sum()) for x in counts
            )
            message = group.ordering.release(group.warps(threads)) if arrivals else 0
            barrier.update(arrivals, size_bytes, message)
        group.signal()

    def _wait(self, group, step, result, address, parity):
        """A try may suspend its thread for any time. Here that is until it succeeds."""
        parities, stay = group.registers.get(parity, "u32"), group.active.copy()
        for barrier, threads in self.named_by(group, step, address):
            for wanted in set(parities[threads].tolist()):
                if wanted > 1:
                    raise Fault(f"a parity is 0 or 1, and not {wanted}")
                if barrier.has_left(wanted):
                    passed = threads & (parities == wanted)
                    group.ordering.acquire(group.warps(passed), barrier.message)
                    stay &= ~passed
        group.registers.set(result, ~stay)
        return stay

    def _retire(self, address):
        barrier = self._by_address.pop(address, None)
        if barrier and any(x.size_bytes for x in barrier.late):
            raise Fault(f"nobody waited for a TMA load that reports to {address:#x}")

    def close(self):
        """A load that outlived its workgroup would land in the shared memory of the next."""
        for address in list(self._by_address):
            self._retire(address)

    def states(self):
        return [f"at {address:#x}, {barrier}" for address, barrier in self._by_address.items()]
