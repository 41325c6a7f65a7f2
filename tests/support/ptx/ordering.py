"""Whether a wgmma may read what lies in shared memory, and whether anything may overwrite it.

wgmma reads through the async proxy. It sees a thread's write only if a chain of barriers leads
from the write to the read, with a `fence.proxy.async` somewhere on it. Vector clocks follow those
chains, warp by warp.
"""

import numpy as np

from support.ptx.faults import Fault
from support.ptx.memory import CHUNK_BYTES

_SEEN, _FENCED = 0, 1


class Ordering:
    def __init__(self, warps, chunks):
        self._now = 0
        # For each warp: up to what time it has seen each warp's writes, and knows them fenced.
        self._known = np.zeros((warps, 2, warps), np.int32)
        self._written = np.zeros((chunks, warps), np.int32)  # when each warp last did
        self._readers = np.zeros(chunks, np.int32)  # products in flight
        self._copies = np.zeros(chunks, np.int32)  # in flight

    # Between warps. A message is what a barrier hands from those who arrive to those who wait.

    def release(self, warps, message=0):
        return np.maximum(message, self._known[warps].max(0))

    def acquire(self, warps, message):
        self._known[warps] = np.maximum(self._known[warps], message)

    def fence(self, warps):
        self._known[warps, _FENCED] = self._known[warps, _SEEN]

    # Writes.

    def _overwritten(self, addresses):
        chunks = addresses // CHUNK_BYTES
        if self._readers[chunks].any():
            raise Fault("a wgmma that has not been waited for still reads this shared memory")
        return chunks

    def write(self, addresses, warps):
        """`warps` has the writer of each address."""
        self._now += 1
        self._written[self._overwritten(addresses), warps] = self._now
        self._known[warps, _SEEN, warps] = self._now

    def begin_copy(self, addresses):
        np.add.at(self._copies, self._overwritten(addresses), np.int32(1))

    def end_copy(self, addresses, warps=None):
        """cp.async writes as its `warps` would. TMA has none, and needs no fence."""
        chunks = addresses // CHUNK_BYTES
        np.add.at(self._copies, chunks, np.int32(-1))
        if warps is None:
            self._written[chunks] = 0
        else:
            self.write(addresses, warps)

    # Products.

    def begin_read(self, addresses, warps):
        chunks = addresses // CHUNK_BYTES
        if self._copies[chunks].any():
            raise Fault("it reads the destination of a copy that has not been waited for")
        written = self._written[chunks]
        if written.any():
            late = written.max(0) > self._known[warps].min(0)
            if late[_SEEN].any():
                raise Fault("it reads what another warp wrote, with no barrier in between")
            if late[_FENCED].any():
                raise Fault("it reads what threads wrote, with no fence.proxy.async in between")
        self._readers[chunks] += 1

    def end_read(self, addresses):
        self._readers[addresses // CHUNK_BYTES] -= 1


class Unwatched:
    """In place of `Ordering` in a kernel with no wgmma, which then pays nothing for it."""

    def _nothing(self, *_):
        return 0

    release = acquire = fence = write = begin_copy = end_copy = _nothing
