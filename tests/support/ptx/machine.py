"""One workgroup: its registers, its memory, its control flow, and what a warp does together."""

import ctypes
from functools import cache

import numpy as np

from support.ptx.arithmetic import TYPES, is_float, meaning

_WARP = 32
_TOGETHER = ("bar", "barrier", "shfl", "ldmatrix", "mma")
_DONE = 1 << 30
_SHARED_BASE = 1024  # so that an address which has lost its base is out of bounds

# Where each lane's elements lie, by the formulas of the PTX ISA for mma.m16n8k16.
_GROUP, _IN_GROUP = np.divmod(np.arange(_WARP)[:, None], 4)
_I = np.arange(8)
_A = _GROUP + 8 * (_I >> 1 & 1), 2 * _IN_GROUP + (_I & 1) + 8 * (_I >> 2)
_B = 2 * _IN_GROUP + (_I[:4] & 1) + 8 * (_I[:4] >> 1), _GROUP
_C = _GROUP + 8 * (_I[:4] >> 1), 2 * _IN_GROUP + (_I[:4] & 1)


class Fault(Exception):
    pass


class Memory:
    """Regions of this process's memory."""

    def __init__(self, regions):
        self._regions = [
            (start, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start)))
            for start, size in regions
            if size
        ]

    def _locate(self, addresses, size):
        if (addresses % size).any():
            raise Fault(f"an access of {size} bytes is not aligned")
        lowest, end = addresses.min(), addresses.max() + size
        for start, data in self._regions:
            if start <= lowest and end <= start + data.size:
                return data, (addresses - start)[:, None] + np.arange(size)
        raise Fault(f"bytes {lowest:#x} to {end:#x} are out of bounds")

    def read(self, addresses, size):
        if not addresses.size:
            return np.empty((0, size), np.uint8)
        data, places = self._locate(addresses, size)
        return data[places]

    def write(self, addresses, rows):
        data, places = self._locate(addresses, rows.shape[1])
        data[places] = rows


class SharedMemory(Memory):
    def __init__(self, size_bytes):
        self._regions = [(_SHARED_BASE, np.full(size_bytes, 0xFF, np.uint8))]  # NaN in any type
        self.end = 0

    def _locate(self, addresses, size):
        self.end = max(self.end, int(addresses.max()) + size - _SHARED_BASE)
        return super()._locate(addresses, size)


@cache
def _immediate(text, kind, threads):
    if text == "shared":
        number = _SHARED_BASE
    else:
        number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    if kind == "pred":
        return np.full(threads, number != 0)
    return _retyped(np.full(threads, number % 2**64, np.uint64), kind)


def _retyped(bits, kind):
    dtype = TYPES[kind]
    return bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)


class Workgroup:
    def __init__(self, entry, arguments, number, memory, shared_bytes):
        self._entry, self._arguments, self._threads = entry, arguments, entry.threads
        self._global, self.shared = memory, SharedMemory(shared_bytes)
        self._everyone = self._active = np.ones(entry.threads, bool)
        self._copies = []  # begun, and not yet waited for
        self._registers = {
            "%tid.x": np.arange(entry.threads, dtype=np.uint32),
            "%ctaid.x": np.full(entry.threads, number, np.uint32),
        }

    def run(self):
        """Threads that part at a branch run in turns, until an instruction needs them all."""
        instructions = self._entry.instructions
        positions = np.zeros(self._threads, int)
        while places := sorted(set(positions.tolist()) - {_DONE}):
            if (positions == places[0]).all():
                self._run_from(places[0], self._everyone, positions)
            elif free := [at for at in places if instructions[at].name not in _TOGETHER]:
                self._run_from(free[0], positions == free[0], positions)
            else:
                raise Fault(f"only some threads reach `{instructions[places[0]].text}`")

    def _run_from(self, at, present, positions):
        """Up to the next branch, or to where other threads wait."""
        waiting = set(positions[~present].tolist())
        while True:
            step = self._entry.instructions[at]
            if at in waiting or (waiting and step.name in _TOGETHER):
                positions[present] = at
                return
            self._active, at = present, at + 1
            if step.guard:
                self._active = present & (self.get(step.guard, "pred") != step.negated)
            if step.name in ("bra", "ret"):
                positions[present] = at
                positions[self._active] = (
                    self._entry.labels[step.operands[0]] if step.operands else _DONE
                )
                return
            try:
                if not step.guard or self._active.any():
                    getattr(self, f"do_{step.name}", self._compute)(step)
            except Fault as fault:
                raise Fault(f"`{step.text}`: {fault}") from None

    # Registers.

    def _type_of(self, register):
        return self._entry.register_types.get(register.rstrip("0123456789"))

    def get(self, operand, kind):
        if operand not in self._registers:
            if not self._type_of(operand):
                return _immediate(operand, kind, self._threads)
            self._registers[operand] = _immediate("-1", self._type_of(operand), self._threads)
        return _retyped(self._registers[operand], kind)

    def set(self, register, value):
        """A narrower integer is extended as its own type says."""
        if register == "_":
            return
        kind = self._type_of(register)
        if value.dtype.kind not in "biu":
            value = value.view(f"u{value.itemsize}")
        value = _retyped(value, kind)
        if self._active is not self._everyone:
            value = np.where(self._active, value, self.get(register, kind))
        self._registers[register] = value

    def _gather(self, operand, kind):
        """One or several registers, as a row of bytes for each thread."""
        names = operand if isinstance(operand, list) else [operand]
        return np.stack([self.get(name, kind) for name in names], -1).view(np.uint8)

    def _scatter(self, operand, kind, rows):
        names = operand if isinstance(operand, list) else [operand]
        columns = np.ascontiguousarray(rows).view(TYPES[kind]).T.copy()
        for name, column in zip(names, columns, strict=True):
            self.set(name, column)

    def _compute(self, step):
        try:
            kinds, function = meaning(step.name, step.suffixes)
        except (KeyError, IndexError):
            raise Fault("the interpreter does not know this instruction") from None
        result, *sources = step.operands
        self.set(result, function(*map(self.get, sources, kinds)))

    def do_mov(self, step):
        result, source = step.operands
        if not (parts := next((x for x in step.operands if isinstance(x, list)), None)):
            return self._compute(step)
        whole = step.suffixes[-1]
        part = f"b{int(whole[1:]) // len(parts)}"
        old, new = (part, whole) if parts is source else (whole, part)
        return self._scatter(result, new, self._gather(source, old))

    # Memory.

    def _addresses(self, address, space):
        base = self.get(address.base, "u32" if space == "shared" else "s64")
        return base.astype(np.int64) + address.offset

    def _place(self, step, address):
        space = next(x for x in step.suffixes if x in ("shared", "global"))
        memory = self.shared if space == "shared" else self._global
        return memory, self._addresses(address, space)[self._active]

    def do_ld(self, step):
        (result, address), kind = step.operands, step.suffixes[-1]
        size = TYPES[kind].itemsize * (len(result) if isinstance(result, list) else 1)
        rows = np.zeros((self._threads, size), np.uint8)
        if "param" in step.suffixes:
            word = self._arguments[address.base].to_bytes(8, "little")
            rows[:] = list(word[address.offset : address.offset + size])
        else:
            memory, addresses = self._place(step, address)
            rows[self._active] = memory.read(addresses, size)
        self._scatter(result, kind, rows)

    def do_st(self, step):
        address, source = step.operands
        memory, addresses = self._place(step, address)
        memory.write(addresses, self._gather(source, step.suffixes[-1])[self._active])

    def do_cp(self, step):
        """The bytes arrive as late as they may, and until then their place holds rubbish."""
        if step.suffixes == ("async", "wait_all"):
            for places, rows, pending in self._copies:
                if (due := pending & self._active).any():
                    self.shared.write(places[due], rows[due])
                    pending &= ~due
            self._copies = [copy for copy in self._copies if copy[2].any()]
            return
        destination, source, size, *taken = step.operands
        size = int(size)
        counts = self.get(taken[0] if taken else str(size), "u32")
        if not np.isin(counts, (0, size)).all():
            raise Fault("the interpreter knows only whole and empty copies")
        rows, reads = np.zeros((self._threads, size), np.uint8), self._active & (counts > 0)
        rows[reads] = self._global.read(self._addresses(source, "global")[reads], size)
        places = self._addresses(destination, "shared")
        self.shared.write(places[self._active], np.full_like(rows[self._active], 0xFF))
        self._copies.append((places, rows, self._active.copy()))

    # All threads together.

    def do_bar(self, step):
        """They are in step already. Finding races is the emulator's job."""

    do_barrier = do_bar

    def do_shfl(self, step):
        result, source, mask, *rest = step.operands
        if step.suffixes != ("sync", "bfly", "b32") or rest != ["31", "-1"]:
            raise Fault("the interpreter knows only butterflies over a whole warp")
        partners = self.get("%tid.x", "u32") ^ self.get(mask, "u32") % _WARP
        self.set(result, self.get(source, "b32")[partners])

    def do_ldmatrix(self, step):
        result, address = step.operands
        count = len(result) if isinstance(result, list) else 1
        starts = self._addresses(address, "shared").reshape(-1, _WARP)[:, : 8 * count]
        matrices = self.shared.read(starts.ravel(), 16).view(np.uint16).reshape(-1, count, 8, 8)
        if "trans" in step.suffixes:
            matrices = matrices.swapaxes(2, 3)
        # Each row is dealt out to four lanes in turn, two elements to each.
        pairs = matrices.reshape(-1, count, _WARP, 2).swapaxes(1, 2)
        self._scatter(result, "b32", pairs.reshape(self._threads, -1))

    def do_mma(self, step):
        *form, kind, other, sum_kind = step.suffixes
        known = form == ["sync", "aligned", "m16n8k16", "row", "col", "f32"]
        if not (known and is_float(kind) and (other, sum_kind) == (kind, "f32")):
            raise Fault("the interpreter knows only m16n8k16 with sums in f32")

        def matrix(registers, element, places, shape):
            held = self._gather(registers, "b32").view(TYPES[element]).astype(np.float64)
            whole = np.empty((self._threads // _WARP, *shape))
            whole[:, *places] = held.reshape(len(whole), _WARP, -1)
            return whole

        d, a, b, c = step.operands
        sums = matrix(a, kind, _A, (16, 16)) @ matrix(b, kind, _B, (16, 8))
        sums += matrix(c, "f32", _C, (16, 8))
        self._scatter(d, "f32", sums[:, *_C].astype(np.float32).reshape(self._threads, -1))
