"""The state spaces: global memory, a kernel's parameters, and a workgroup's shared memory."""

import ctypes

import numpy as np

from support.ptx.faults import Fault

CHUNK_BYTES = 16  # what a swizzle moves as one piece
RUBBISH = 0xFF  # NaN in any type

# Where a space lies among generic addresses: far above anything in this process.
WINDOWS = {"global": 0, "shared": 1 << 60, "param": 2 << 60}
# Where a space starts, so that an address which has lost its base is out of bounds.
_BASE = 1024


def swizzled(addresses, width_bytes):
    """Bits 7 and up of a shared address flip its bits 4 and up. A width of 16 changes nothing."""
    return addresses ^ (addresses >> 7 & width_bytes // CHUNK_BYTES - 1) << 4


class Memory:
    def __init__(self, regions):
        self._regions = regions

    @classmethod
    def of_process(cls, regions):
        def view(start, size):
            return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))

        return cls([(start, view(start, size)) for start, size in regions if size])

    def _locate(self, addresses, size, alignment):
        if (addresses % alignment).any():
            raise Fault(f"an access of {size} bytes is not aligned")
        lowest, end = addresses.min(), addresses.max() + size
        for start, data in self._regions:
            if start <= lowest and end <= start + data.size:
                return data, (addresses - start)[:, None] + np.arange(size)
        raise Fault(f"bytes {lowest:#x} to {end:#x} are out of bounds")

    def read(self, addresses, size, alignment=None):
        if not addresses.size:
            return np.empty((0, size), np.uint8)
        data, places = self._locate(addresses, size, alignment or size)
        return data[places]

    def write(self, addresses, rows):
        data, places = self._locate(addresses, rows.shape[1], rows.shape[1])
        data[places] = rows


class Parameters(Memory):
    def __init__(self, entry, packed):
        size = max(map(sum, entry.parameters.values()), default=0)
        if len(packed) not in (size, size + -size % 64):  # a struct with a tensor map is padded
            raise Fault(f"the entry declares {size} bytes of parameters, and got {len(packed)}")
        super().__init__([(_BASE, np.frombuffer(bytes(packed), np.uint8))])
        self.symbols = {name: _BASE + x.offset_bytes for name, x in entry.parameters.items()}


class SharedMemory(Memory):
    def __init__(self, entry, size_bytes):
        # No better aligned than the module asks for.
        self._base = _BASE + max(entry.shared_alignments.values(), default=0) % _BASE
        self._data = np.full(self._base + size_bytes + -size_bytes % CHUNK_BYTES, RUBBISH, np.uint8)
        self._limit = self._base + size_bytes
        self.symbols = dict.fromkeys(entry.shared_alignments, self._base)
        self.chunk_count = self._data.size // CHUNK_BYTES + 1
        self.end = 0

    def touch(self, lowest, end):
        if lowest < self._base or end > self._limit:
            raise Fault(f"bytes {lowest:#x} to {end:#x} of shared memory are out of bounds")
        self.end = max(self.end, int(end) - self._base)

    def _locate(self, addresses, size, alignment):
        """Whole accesses are the rows of a view, which is quicker to index than their bytes."""
        if (addresses % size).any():
            raise Fault(f"an access of {size} bytes is not aligned")
        self.touch(addresses.min(), addresses.max() + size)
        return self._data[: self._limit // size * size].reshape(-1, size), addresses // size
