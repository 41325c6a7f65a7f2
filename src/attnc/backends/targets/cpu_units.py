"""The matrix instructions of processors, and which models gain by them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from attnc.backends.targets.matrix import Matrix
from attnc.ir.dtypes import BF16, F16, UNSIGNED, DType


@dataclass(frozen=True)
class Unit(Matrix):
    """Its operands lie in words: `group` neighbours along k, side by side."""

    intrinsic: str
    speed: float  # over the same core's f32 multiply-adds, as published
    group: int = 2
    has_tiles: bool = False  # registers of its own, which only loads and stores reach

    def __repr__(self) -> str:
        return self.name

    @property
    def word(self) -> DType:
        return UNSIGNED[2 * self.group]

    def pieces(self, dtype: DType) -> int:
        """Into how many numbers a factor is split, or 0 if the unit cannot take it.

        An f16 is exactly the sum of two bf16. An f32 takes three, and six products, which on AMX
        ran no faster than multiply-adds.
        """
        return 1 if dtype in self.types else 2 * (dtype is F16 and BF16 in self.types)


AMX_BF16 = Unit("tdpbf16ps", 16, 16, 32, (BF16,), "x86.tdpbf16ps", 16, has_tiles=True)
AMX_F16 = replace(AMX_BF16, name="tdpfp16ps", types=(F16,), intrinsic="x86.tdpfp16ps")
AVX512_BF16 = Unit("vdpbf16ps", 1, 16, 2, (BF16,), "x86.avx512bf16.dpbf16ps.512", 2)
BFDOT = Unit("bfdot", 1, 4, 2, (BF16,), "aarch64.neon.bfdot.v4f32.v8bf16", 2)
BFMMLA = Unit("bfmmla", 2, 2, 4, (BF16,), "aarch64.neon.bfmmla", 4, group=4)

# On Apple's cores both of Arm's instructions are slower than multiply-adds.
_ARM = {
    **dict.fromkeys([f"neoverse-{x}" for x in ("v1", "v2", "v3", "v3ae", "n2", "n3")], BFMMLA),
    "oryon-1": BFDOT,
}


def needs_tiles(report: Mapping[str, object]) -> bool:
    return report.get("matrix_instruction") in (AMX_BF16.name, AMX_F16.name)


def units_of(model: str, features: frozenset[str]) -> tuple[Unit, ...]:
    if "amx-tile" in features and "avx512bw" in features:
        flagged = {"amx-fp16": AMX_F16, "amx-bf16": AMX_BF16}
        return tuple(unit for flag, unit in flagged.items() if flag in features)
    # Intel's cores have this flag too, and run the instruction at half the rate of multiply-adds.
    if "avx512bf16" in features and model.startswith("znver"):
        return (AVX512_BF16,)
    return (_ARM[model],) if model in _ARM else ()
