"""A warpgroup's asynchronous matrix products.

A product is computed when it is issued. Until its wait nothing may read its sums or change its
operands, so no kernel can tell that from computing it at the wait.
"""

import re
from functools import cache, cached_property, lru_cache

import numpy as np

from support.ptx.arithmetic import TYPES
from support.ptx.faults import Fault, unknown
from support.ptx.memory import CHUNK_BYTES, swizzled
from support.ptx.registers import Sum

_FORM = re.compile(r"mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2")
_SWIZZLE_BYTES = (16, 128, 64, 32)  # by the top two bits of a descriptor


def _as_matrix(columns):
    """[register, thread] to [64, N].

    A warp has 16 rows. Each four lanes share rows r and r + 8, and take two of every 8 columns.
    """
    split = columns.reshape(-1, 2, 2, 4, 8, 4)  # eights, r or r + 8, pair; warp, r, lane
    return split.transpose(3, 1, 4, 0, 5, 2).reshape(64, -1)


def _as_columns(matrix):
    return matrix.reshape(4, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, 128)


@lru_cache(maxsize=4096)
def _chunk_addresses(descriptor, rows, is_mn_major):
    """The ISA's canonical layouts, as [row, k / 8] if K-major and as [row / 8, k] if not."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise unknown("descriptors with a base offset")
    if is_mn_major:
        eights, k = np.ogrid[: rows // 8, :16]
        atom, within = np.divmod(eights, width // CHUNK_BYTES)
        along_rows, along_k = (stride, leading) if width == CHUNK_BYTES else (leading, stride)
        offsets = atom * along_rows + within * CHUNK_BYTES + k // 8 * along_k + k % 8 * width
    else:
        row, eights = np.ogrid[:rows, :2]
        along_k = leading if width == CHUNK_BYTES else CHUNK_BYTES
        offsets = row // 8 * stride + row % 8 * width + eights * along_k
    return swizzled(start + offsets, width).ravel()


@cache
def _form(suffixes):
    form = _FORM.fullmatch(".".join(suffixes))
    if not form or int(form[1]) not in range(8, 257, 8):
        raise unknown()
    return int(form[1]), form[2]


class Product:
    def __init__(self, registers, fences):
        self.registers, self.reads = registers, []  # what it uses, there and in shared memory
        self.fences_when_issued, self.fences_when_read = fences, None
        self.sums, self.finished = None, False

    @cached_property
    def columns(self):
        return _as_columns(self.sums)


class Products:
    """Those of one warpgroup."""

    def __init__(self, group):
        self._group, self._registers = group, group.registers
        self._open, self._committed = [], []
        self.any_issued = False

    def run(self, step):
        match step.suffixes:
            case ("fence", "sync", "aligned"):
                self._registers.fences += 1
                self._registers.unfenced.clear()
            case ("commit_group", "sync", "aligned"):
                self._committed.append(self._open)
                self._open = []
            case ("wait_group", "sync", "aligned"):
                self._wait(int(step.operands[0], 0))
            case _:
                self._issue(*_form(step.suffixes), *step.operands)

    def _wait(self, spared):
        while len(self._committed) > spared:
            for product in self._committed.pop(0):
                product.finished = True
                for addresses in product.reads:
                    self._group.ordering.end_read(addresses)
        left = [product for each in (*self._committed, self._open) for product in each]
        self._registers.in_use = set().union(*(product.registers for product in left))

    def _issue(self, n, kind, d, a, b, keep, sign_a, sign_b, *majors):
        registers, a_is_held = self._registers, isinstance(a, list)
        if len(d) != n // 2 or len(majors) != 2 - a_is_held or (a_is_held and len(a) != 4):
            raise Fault("its operands do not fit its shape")
        if not ({sign_a, sign_b} <= {"1", "-1"} and {*majors} <= {"0", "1"}):
            raise Fault("a sign must be 1 or -1, and a transposition 0 or 1")
        product = Product(d + a if a_is_held else d, registers.fences)
        if not registers.fences:
            raise Fault("no wgmma.fence came before it")
        if touched := registers.unfenced.intersection(product.registers):
            raise Fault(f"no wgmma.fence came after the write to {min(touched)}")
        old_sums = self._old_sums(d, self._group.uniform(keep, "pred"))
        if a_is_held:
            halves = registers.gather(a, "b32").view(TYPES[kind])
            left = _as_matrix(halves.T.astype(np.float32))
        else:
            left = self._operand(product, a, 64, kind, majors[0] == "1", parts=4)
        right = self._operand(product, b, n, kind, majors[-1] == "1", parts=1)
        product.sums = int(sign_a) * int(sign_b) * left @ right.T + old_sums
        registers.hold_sums(d, product)
        registers.in_use.update(product.registers)
        self._open.append(product)
        self.any_issued = True

    def _old_sums(self, names, are_kept):
        registers = self._registers
        held = [registers.held(name) for name in names]
        earlier = {x.product for x in held if type(x) is Sum}
        if any(x.fences_when_read == registers.fences for x in earlier):
            raise Fault("no wgmma.fence came after its sums were read")
        if len(earlier) == 1:
            (last,) = earlier
            in_place = all(type(x) is Sum and x.index == n for n, x in enumerate(held))
            if in_place and last.sums.shape[1] == 2 * len(names):
                return last.sums if are_kept else np.float32(0)
        if not all(x.finished for x in earlier) or not registers.in_use.isdisjoint(names):
            raise Fault("its sums are in use by another wgmma that has not been waited for")
        if any(x.fences_when_issued == registers.fences for x in earlier):
            raise Fault("no wgmma.fence came after a product of another shape on its sums")
        if not are_kept:
            return np.float32(0)
        columns = [
            x.product.columns[x.index] if type(x) is Sum else registers.get(name, "f32")
            for name, x in zip(names, held, strict=True)
        ]
        return _as_matrix(np.array(columns))

    def _operand(self, product, descriptor, rows, kind, is_mn_major, parts):
        """[rows, 16]. Every warp reads all of B, but only its own quarter of A."""
        group = self._group
        addresses = _chunk_addresses(group.uniform(descriptor, "b64"), rows, is_mn_major)
        chunks = group.shared.read(addresses, CHUNK_BYTES).view(TYPES[kind]).astype(np.float32)
        readers = group.warps().reshape(parts, -1)
        for part, warps in zip(addresses.reshape(parts, -1), readers, strict=True):
            group.ordering.begin_read(part, warps)
            product.reads.append(part)
        if is_mn_major:
            chunks = chunks.reshape(-1, 16, 8).swapaxes(1, 2)
        return chunks.reshape(rows, 16)
