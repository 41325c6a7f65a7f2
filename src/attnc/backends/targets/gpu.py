"""GPUs: their subgroups, registers, shared memory and matrix instructions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from attnc.backends.targets import gpu_sizes
from attnc.backends.targets.matrix import Matrix
from attnc.ir.dtypes import BF16, F16, DType

Step: TypeAlias = tuple[int, int]  # in rows and columns


class Fragment(NamedTuple):
    """Which lane holds which elements of a matrix.

    Each set bit of a lane's number, and of an element's, moves so many rows and columns. With
    `lanes=((0, 2), (0, 4), (1, 0))` and `elements=((0, 1),)`, element 1 of lane 5 (binary 101) is
    at (0, 2) + (1, 0) + (0, 1): row 1, column 3. A step of (0, 0) means that lanes hold copies.
    """

    lanes: tuple[Step, ...]
    elements: tuple[Step, ...]

    @property
    def transposed(self) -> Fragment:
        return Fragment(*(tuple((column, row) for row, column in steps) for steps in self))


@dataclass(frozen=True)
class Mma(Matrix):
    """Its operands are spread over the lanes of a subgroup."""

    a: Fragment
    b: Fragment
    c: Fragment


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: Literal["amd", "nvidia", "vulkan"]
    lanes: int  # of a subgroup; 1 if threads cannot exchange values
    memory_limit_bytes: int  # shared, for one workgroup
    registers: int  # of 4 bytes, the most for one thread
    workgroup_registers: int  # the most for all threads of a workgroup together
    matrices: tuple[Mma, ...] = ()  # the search tries the first of each height
    register_step: int = 8  # a thread is given a multiple of so many
    most_threads: int = 1024
    converts_f16: bool = True  # otherwise, as for bf16 on Vulkan, the bits are taken apart
    converts_bf16: bool = False  # whether one instruction rounds an f32 to it
    most_bindings: int = 8  # on Vulkan, the storage buffers that one kernel may use
    is_software: bool = False  # a CPU that plays a GPU
    # Some lanes read 16 bytes each from shared memory at once. Their numbers differ by these.
    wide_read_lanes: tuple[int, ...] = (1, 2, 4)
    vector: int = 16  # the most elements of one access
    copies_async: bool = False
    gets_matrices: bool = False
    # Whether matrix instructions take a denormal for zero: in f16, all below 6.1e-5.
    flushes_factors: bool = False
    is_ieee: bool = True  # whether there is f64, and arithmetic may meet infinity and NaN
    # Whether accesses to tensors are written out one by one. A Vulkan driver compiles while the
    # user waits, and unrolls a loop itself where that pays.
    unrolls: bool = True
    has_arena: bool = True  # whether shared buffers may overlap; WGSL has typed variables instead
    has_watchdog: bool = False  # then keys stay in parts, which keep a workgroup short
    # The instruction of a whole squad, if a workgroup can work in teams: see `ir/team_ops.py`.
    squad_matrix: Matrix | None = None
    llvm_features: str = ""
    assembler: str | None = None  # a program that tells how many registers the code takes
    size: gpu_sizes.CardSize | None = None  # of a typical card; a Vulkan adapter does not tell

    fast_memory: ClassVar = "shared", "workgroup"  # its name, and who has it
    computes_f64: ClassVar = False
    takes_threads: ClassVar = False  # whether the process's thread count matters
    can_be_emulated: ClassVar = True
    widens_fp8_to: ClassVar = F16  # for a matrix instruction, if no factor is wider

    def lanes_in_words(self, dtype: DType) -> str:
        return f"subgroups of {self.lanes} lanes" if self.lanes > 1 else "no subgroups"

    def held_to(self, instruction: str | None) -> Gpu:
        """With no other matrix instruction, if it has one of that name."""
        named = tuple(x for x in self.matrices if x.name == instruction)
        return replace(self, matrices=named or self.matrices)


def _rows(*steps: int) -> tuple[Step, ...]:
    return tuple((step, 0) for step in steps)


def _columns(*steps: int) -> tuple[Step, ...]:
    return tuple((0, step) for step in steps)


def _amd(name: str, k: int, a: Fragment, c: Fragment) -> Mma:
    side = 1 + sum(rows for rows, _ in a.lanes)
    return Mma(name, side, side, k, (F16, BF16), a, a.transposed, c)


_DOWN, _ACROSS = _rows(1, 2, 4, 8), _columns(1, 2, 4, 8)
_MFMA_C = Fragment(_ACROSS + _rows(4, 8), _rows(1, 2))
MFMA = _amd("mfma_16x16x16", 16, Fragment(_DOWN + _columns(4, 8), _columns(1, 2)), _MFMA_C)
MFMA_WIDE = _amd("mfma_16x16x32", 32, Fragment(_DOWN + _columns(8, 16), _columns(1, 2, 4)), _MFMA_C)
_TALL = _DOWN + _rows(16)
_TALL_C = Fragment(_ACROSS + _columns(16) + _rows(4), _rows(1, 2, 8, 16))
MFMA_TALL = _amd("mfma_32x32x8", 8, Fragment(_TALL + _columns(4), _columns(1, 2)), _TALL_C)
MFMA_TALL_WIDE = _amd(
    "mfma_32x32x16", 16, Fragment(_TALL + _columns(8), _columns(1, 2, 4)), _TALL_C
)
WMMA_11 = _amd(
    "wmma_16x16x16_gfx11",
    16,
    Fragment(_DOWN + _columns(0), _ACROSS),
    Fragment(_ACROSS + _rows(1), _rows(2, 4, 8)),
)
WMMA_12 = _amd(
    "wmma_16x16x16_gfx12",
    16,
    Fragment(_DOWN + _columns(4), _columns(1, 2, 8)),
    Fragment(_ACROSS + _rows(8), _rows(1, 2, 4)),
)
_QUADS = _columns(2, 4) + _rows(1, 2, 4)
MMA_SYNC = Mma(
    "mma_m16n8k16",
    16,
    8,
    16,
    (F16, BF16),
    Fragment(_QUADS, ((0, 1), (8, 0), (0, 8))),
    Fragment(_QUADS, _columns(1, 8)).transposed,
    Fragment(_QUADS, ((0, 1), (8, 0))),
)
MMA_TURING = Mma(
    "mma_m16n8k8",
    16,
    8,
    8,
    (F16,),
    Fragment(_QUADS, ((0, 1), (8, 0))),
    Fragment(_QUADS, _columns(1)).transposed,
    MMA_SYNC.c,
)

WGMMA = Matrix("wgmma_m64k16", 64, 8, 16, (F16, BF16))  # each subgroup's part lies as in MMA_SYNC

_CDNA = Gpu(
    "gfx942", "amd", 64, 65_536, 256, 131_072, (MFMA, MFMA_TALL), wide_read_lanes=(1, 2, 20)
)
_RDNA = Gpu("gfx1100", "amd", 32, 65_536, 256, 196_608, (WMMA_11,), register_step=24)
_SMALL_RDNA = replace(_RDNA, workgroup_registers=131_072, register_step=16)
_AMPERE = replace(
    Gpu("sm_80", "nvidia", 32, 166_912, 255, 65_536, (MMA_SYNC,), converts_bf16=True),
    copies_async=True,
    gets_matrices=True,
    llvm_features="+ptx80",
    assembler="ptxas",
    size=gpu_sizes.A100,
)
_TURING = replace(
    _AMPERE,
    name="sm_75",
    memory_limit_bytes=65_536,
    matrices=(MMA_TURING,),
    converts_bf16=False,
    copies_async=False,
    size=gpu_sizes.T4,
)
_HOPPER = replace(_AMPERE, name="sm_90", memory_limit_bytes=232_448, size=gpu_sizes.H100)
# What WebGPU promises of every adapter. A real one's own limits replace these.
_WEBGPU = replace(
    Gpu("vulkan", "vulkan", 1, 16_384, 256, 65_536, most_threads=256, converts_f16=False),
    vector=4,
    is_ieee=False,
    unrolls=False,
    has_arena=False,
    has_watchdog=True,
)
GPUS = {
    gpu.name: gpu
    for gpu in (
        replace(_CDNA, name="gfx90a", flushes_factors=True, size=gpu_sizes.MI210),
        replace(_CDNA, size=gpu_sizes.MI300X),
        replace(
            _CDNA,
            name="gfx950",
            memory_limit_bytes=163_840,
            matrices=(MFMA_WIDE, MFMA_TALL_WIDE, MFMA, MFMA_TALL),
            converts_bf16=True,
            wide_read_lanes=(1, 2, 12, 20),
            size=gpu_sizes.MI355X,
        ),
        replace(_RDNA, size=gpu_sizes.RX_7900_XTX),
        replace(_RDNA, name="gfx1101", size=gpu_sizes.RX_7800_XT),
        replace(_SMALL_RDNA, name="gfx1102", size=gpu_sizes.RX_7600),
        replace(_SMALL_RDNA, name="gfx1103", size=gpu_sizes.RADEON_780M),
        replace(_SMALL_RDNA, name="gfx1150", size=gpu_sizes.RADEON_890M),
        replace(_RDNA, name="gfx1151", size=gpu_sizes.RADEON_8060S),
        replace(_RDNA, name="gfx1200", matrices=(WMMA_12,), size=gpu_sizes.RX_9060_XT),
        replace(_RDNA, name="gfx1201", matrices=(WMMA_12,), size=gpu_sizes.RX_9070_XT),
        _TURING,
        _AMPERE,
        replace(_AMPERE, name="sm_86", memory_limit_bytes=101_376, size=gpu_sizes.RTX_3090),
        replace(_AMPERE, name="sm_89", memory_limit_bytes=101_376, size=gpu_sizes.RTX_4090),
        _HOPPER,
        replace(_HOPPER, name="sm_90a", squad_matrix=WGMMA),
        _WEBGPU,
        replace(_WEBGPU, name="wgpu"),  # the same code, for Metal and DirectX 12 adapters too
    )
}
