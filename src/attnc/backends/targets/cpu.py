"""Processors: their vectors, their register block and their scratch memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

import llvmlite.binding as llvm

from attnc.backends.guards import exclusive
from attnc.ir.dtypes import DType

CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Cpu:
    """A matrix product is computed in blocks of `block_rows` by `block_vectors` registers."""

    name: str
    triple: str
    model: str
    features: frozenset[str]
    vector_bytes: int  # 0: no vectors
    registers: int
    block_rows: int
    block_vectors: int
    cache_bytes: int = 512 << 10  # what one core can expect to have to itself
    memory_limit_bytes: int = 4 << 20

    # What is asked of a target of any kind. `Gpu` explains these.
    vendor: ClassVar[str] = "cpu"
    has_arena: ClassVar = True
    assembler: ClassVar = None
    fast_memory: ClassVar = "scratch", "thread"
    computes_f64: ClassVar = True
    takes_threads: ClassVar = True
    can_be_emulated: ClassVar = False

    def lanes_in_words(self, dtype: DType) -> str:
        lanes = self.lanes(dtype)
        return f"{self.model}, {lanes} lane{'s' * (lanes > 1)} of {dtype}"

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // dtype.size_bytes)

    def panel(self, dtype: DType) -> int:
        """The lanes of one row of a register block."""
        return self.lanes(dtype) * self.block_vectors

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def converts_f16(self) -> bool:
        return self.architecture == "aarch64" or "f16c" in self.features


def _cpu(name: str, triple: str, model: str, features: frozenset[str]) -> Cpu:
    # A block leaves room for one row of one operand and a broadcast of the other.
    if "avx512bw" in features:
        return Cpu(name, triple, model, features, 64, 32, 8, 2, cache_bytes=1 << 20)
    if "avx2" in features:
        return Cpu(name, triple, model, features, 32, 16, 6, 2)
    if triple.startswith(("aarch64", "arm64")):
        return Cpu(name, triple, model, features, 16, 32, 6, 4)
    return Cpu(name, triple, model, features, 16, 16, 4, 2)


_V3 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
PORTABLE = {
    "x86-64-v3": _cpu("x86-64-v3", "x86_64-unknown-linux-gnu", "x86-64-v3", _V3),
    "x86-64-v4": _cpu("x86-64-v4", "x86_64-unknown-linux-gnu", "x86-64-v4", _V4),
    "aarch64": _cpu("aarch64", "aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})),
}


@cache
@exclusive
def host() -> Cpu:
    triple = llvm.get_process_triple()
    try:
        features = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    except RuntimeError:  # LLVM cannot list them on every system
        features = frozenset()
    if triple.startswith(("aarch64", "arm64")):
        features |= {"neon"}
    return _cpu("host", triple, llvm.get_host_cpu_name(), features)


@cache
def scalar() -> Cpu:
    """The host, one lane wide."""
    return replace(host(), name="scalar", vector_bytes=0, block_rows=4, block_vectors=1)
