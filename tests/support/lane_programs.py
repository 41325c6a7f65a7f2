"""A small GPU lane program, written by hand, that uses every operation that a target has."""

from dataclasses import replace

from attnc.ir import gpu_ops as gpu
from attnc.ir.builder import building
from attnc.ir.dtypes import F32, I32, INDEX, U8
from attnc.ir.nodes import Shared, Tensor
from attnc.ir.ops import const, loop, present, stride, where
from attnc.ir.verify import verify


def every_operation(target, dtype, shared_bytes=4096, threads=128):
    """Two kernels over `x` (rows of 8 elements), `flags` and `y` (rows of 4 floats)."""
    staged = Shared("staged", dtype, {"row": threads, "column": 8}, shared_bytes)
    matrix = target.matrices[0]
    with building(hoists=False) as builder:
        x = builder.declare(Tensor("x", dtype, 2, 1))
        flags = builder.declare(Tensor("flags", U8, 1, 0))
        y = builder.declare(Tensor("y", F32, 2, 1, written=True))
        rows, scale = builder.scalar("rows"), builder.scalar("scale", F32)

        def multiply(item):
            thread = gpu.thread()
            a_lanes, b_lanes, c_lanes = (
                2 ** len(part.elements) for part in (matrix.a, matrix.b, matrix.c)
            )

            def step(first, carried):
                row = first + thread.to(INDEX)
                start = row * stride(x, 0)
                gpu.barrier()
                if target.copies_async:
                    gpu.copy(staged, thread * 16, x, start, 16, row < rows)
                    gpu.wait()
                else:
                    gpu.put(staged, thread * 16, gpu.get(x, start, dtype, 8, row < rows))
                gpu.barrier()
                if target.gets_matrices:
                    a = gpu.get_matrices(staged, thread * 16, dtype, a_lanes // 2, turned=False)
                    b = gpu.get_matrices(
                        staged, (thread ^ 32) * 16, dtype, b_lanes // 2, turned=True
                    )
                else:
                    a, b = (
                        gpu.pack([gpu.get(staged, at * 16, dtype, 4)] * (lanes // 4))
                        for at, lanes in ((thread, a_lanes), (thread ^ 64, b_lanes))
                    )
                return [gpu.mma(matrix.name, a, b, carried[0])]

            (sums,) = loop(0, rows, threads, [gpu.pack([const(0, F32)] * c_lanes)], step)
            peak = gpu.element(sums, 0)
            for mask in (1, 16, target.lanes // 2):
                peak = gpu.fmax(peak, gpu.exchange(peak, mask))
            weights = [gpu.quick_exp2((gpu.element(sums, i) - peak) * scale) for i in range(4)]
            rounded = gpu.pack([gpu.fmin(w, const(4, F32)) for w in weights]).to(dtype).to(F32)
            row = item * threads + thread.to(INDEX)
            gpu.put(y, row * stride(y, 0), rounded, row < rows)

        def overwrite(item):
            thread = gpu.thread()
            row = item * threads + thread.to(INDEX)
            flag = gpu.get(flags, row, U8, where=present(flags) & (row < rows))
            first = gpu.get(x, row * stride(x, 0), dtype, where=row < rows)
            old = gpu.get(y, row * stride(y, 0), F32, where=row < rows)
            subgroup = gpu.uniform(thread >> target.lanes.bit_length() - 1)
            aligned = (gpu.address(x) & 15).to(I32)
            new = where(flag.ne(0), first.to(F32), const(1.5, dtype).to(F32)) + (
                subgroup + aligned
            ).to(F32)
            gpu.put(y, row * stride(y, 0), old + new, row < rows)

        items = (rows + (threads - 1)) >> threads.bit_length() - 1
        builder.kernel("multiply", items, multiply, threads)
        builder.kernel("overwrite", items, overwrite, threads)
        program = builder.finish("gpu lane")
    first, second = program.kernels
    return verify(replace(program, kernels=(replace(first, offsets_bytes={staged: 32}), second)))
