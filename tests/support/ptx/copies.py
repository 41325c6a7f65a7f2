"""cp.async and TMA. The bytes arrive as late as they may, and until then their place is rubbish."""

from typing import NamedTuple

import numpy as np

from support.ptx import tensor_maps
from support.ptx.faults import Fault, unknown
from support.ptx.mbarriers import Late
from support.ptx.memory import CHUNK_BYTES, RUBBISH, swizzled

_HINTS = {"L2::64B", "L2::128B", "L2::256B", "L2::cache_hint", "tile"}
_COUNTED = "mbarrier::complete_tx::bytes"


class _Copy(NamedTuple):
    """One cp.async. Each field has an item for each thread."""

    addresses: np.ndarray
    rows: np.ndarray
    group_numbers: np.ndarray
    pending: np.ndarray


class Copies:
    """Those of one warpgroup."""

    def __init__(self, group):
        self._group, self._copies = group, []
        self._commits = np.zeros(group.threads, int)

    def run(self, step):
        active, operands = self._group.active, step.operands
        if "L2::cache_hint" in step.suffixes:
            operands = operands[:-1]
        match [x for x in step.suffixes if x not in _HINTS]:
            case ["async", "ca" | "cg" as level, "shared", "global"]:
                self._begin(level, *operands)
            case ["async", "commit_group"]:
                self._commits = self._commits + active
            case ["async", "wait_group"]:
                self._land(self._copies, active, self._commits - int(operands[0], 0))
            case ["async", "wait_all"]:
                self._commits = self._commits + active
                self._land(self._copies, active, self._commits)
            case ["async", "mbarrier", "arrive", *modes, "b64"] if {*modes} <= {"noinc", "shared"}:
                self._arrive_later(step, "noinc" in modes)
            case ["async", "bulk", "tensor", rank, "shared" | "shared::cluster", "global", how]:
                if how != _COUNTED or rank != f"{len(operands[1].coordinates)}d":
                    raise unknown()
                self._begin_boxes(*operands)
            case _:
                raise unknown()

    def leave(self, threads):
        if any((copy.pending & threads).any() for copy in self._copies):
            raise Fault("a thread leaves before its copies have arrived")

    def _spoil(self, addresses, size):
        self._group.shared.write(addresses, np.full((len(addresses), size), RUBBISH, np.uint8))
        self._group.ordering.begin_copy(addresses)

    def _begin(self, level, destination, source, size, taken=None):
        group, size = self._group, int(size, 0)
        if size not in ((4, 8, 16) if level == "ca" else (16,)):
            raise Fault(f"it cannot copy {size} bytes")
        if group.registers.type_of(taken) == "pred":
            counts = np.where(group.registers.get(taken, "pred"), 0, size)
        else:
            counts = group.registers.get(taken or str(size), "u32")
        rows, sources = np.zeros((group.threads, size), np.uint8), group.addresses(source, "global")
        for count in set(counts[group.active].tolist()) - {0}:
            if count > size:
                raise Fault(f"it cannot take {count} bytes for a copy of {size}")
            reads = group.active & (counts == count)
            rows[reads, :count] = group.spaces["global"].read(sources[reads], count, size)
        addresses = group.addresses(destination, "shared")
        self._spoil(addresses[group.active], size)
        self._copies.append(_Copy(addresses, rows, self._commits, group.active.copy()))

    def _land(self, copies, threads, before_group):
        group = self._group
        for addresses, rows, group_numbers, pending in copies:
            if (due := pending & threads & (group_numbers < before_group)).any():
                group.shared.write(addresses[due], rows[due])
                group.ordering.end_copy(addresses[due], group.warp_of[due])
                pending &= ~due
        self._copies = [copy for copy in self._copies if copy.pending.any()]

    def _arrive_later(self, step, was_counted_at_init):
        group, copies = self._group, list(self._copies)
        for barrier, threads in group.mbarriers.named_by(group, step, step.operands[0]):
            count, warps = int(threads.sum()), group.warps(threads)

            def land(threads=threads, warps=warps):
                self._land(copies, threads, np.inf)
                return group.ordering.release(warps)

            barrier.pending += 0 if was_counted_at_init else count
            barrier.late.append(Late(land, arrivals=count))
        group.signal()

    def _begin_boxes(self, destination, source, barrier):
        group = self._group
        corners = group.registers.gather(list(source.coordinates), "s32").view(np.int32)
        maps = group.addresses(source, None)
        starts, barriers = (group.addresses(x, "shared") for x in (destination, barrier))
        for thread in np.flatnonzero(group.active):
            memory, at = group.resolve(maps[thread : thread + 1])
            encoded = memory.read(at, tensor_maps.SIZE_BYTES, tensor_maps.ALIGNMENT_BYTES).tobytes()
            box = tensor_maps.read_box(encoded, corners[thread].tolist(), group.spaces["global"])
            self._begin_box(box, starts[thread], group.mbarriers.at(barriers[thread]))
        group.signal()

    def _begin_box(self, box, start, barrier):
        if start % 128:
            raise Fault("its destination is not aligned to 128 bytes")
        addresses = swizzled(start + CHUNK_BYTES * np.arange(len(box.chunks)), box.swizzle_bytes)
        self._spoil(addresses, CHUNK_BYTES)

        def land():
            self._group.shared.write(addresses, box.chunks)
            self._group.ordering.end_copy(addresses)
            return 0

        barrier.late.append(Late(land, size_bytes=box.chunks.size))
