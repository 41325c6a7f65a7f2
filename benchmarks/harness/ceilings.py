"""The machine's two ceilings: multiply-adds in registers, and reading memory."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

from attnc.backends.llvm.machine_code import object_code
from attnc.backends.targets.cpu import host
from attnc.ir.dtypes import F32

READ_BYTES = 1 << 30
_FMA_STEPS = 20_000_000


def _loop(sums, step):
    """A function that updates `sums` independent vectors, `%steps` times."""
    lanes = host().lanes(F32)
    vector = f"<{lanes} x float>"
    each = range(sums)
    lines = [
        "define void @run(ptr %data, i64 %steps, ptr %result) #0 {",
        "entry:",
        *(f"%first{n} = load volatile {vector}, ptr %data, align 4" for n in range(sums + 1)),
        "br label %loop",
        "loop:",
        "%i = phi i64 [0, %entry], [%next, %loop]",
        *(f"%sum{n} = phi {vector} [%first{n}, %entry], [%new{n}, %loop]" for n in each),
        *(step.format(n=n, sums=sums, vector=vector, lanes=lanes) for n in each),
        "%next = add i64 %i, 1",
        "%more = icmp slt i64 %next, %steps",
        "br i1 %more, label %loop, label %done",
        "done:",
        *(f"store volatile {vector} %new{n}, ptr %result, align 4" for n in each),
        "ret void }",
        f"declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})",
        'attributes #0 = { "min-legal-vector-width"="512" }',
    ]
    library = llvm.JITLibraryBuilder().add_object_img(object_code("\n".join(lines), host()))
    linker = llvm.create_lljit_compiler()
    loaded = library.export_symbol("run").link(linker, "ceiling")
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    function = signature(loaded["run"])
    function.owners = loaded, linker
    return function, sums * lanes


def _on_all(threads, function, parts, steps):
    pool, results = ThreadPoolExecutor(threads), np.empty((threads, 64), np.float32)

    def one(thread):
        function(parts[thread].ctypes.data, steps, results[thread].ctypes.data)

    return lambda: list(pool.map(one, range(threads)))


def fma_peak(threads):
    """A call, and the floating-point operations that it does."""
    step = (
        "%new{n} = call {vector} @llvm.fmuladd.v{lanes}f32"
        "({vector} %first{sums}, {vector} %first{sums}, {vector} %sum{n})"
    )
    function, floats = _loop(host().registers * 3 // 4, step)
    data = np.full((threads, 64), 1e-3, np.float32)
    return _on_all(threads, function, data, _FMA_STEPS), 2 * floats * _FMA_STEPS * threads


def read_rate(threads):
    """A call, and the bytes that it reads."""
    step = (
        "%at{n} = getelementptr [{sums} x {vector}], ptr %data, i64 %i, i64 {n}\n"
        "%got{n} = load {vector}, ptr %at{n}, align 4\n"
        "%new{n} = fadd {vector} %sum{n}, %got{n}"
    )
    function, floats = _loop(8, step)
    steps = READ_BYTES // (4 * floats * threads)
    data = np.ones((threads, steps * floats), np.float32)
    return _on_all(threads, function, data, steps), data.nbytes
