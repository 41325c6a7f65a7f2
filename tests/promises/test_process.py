"""attnc as a guest in somebody's process: its memory, threads, forks and signals."""

from support.running import run_python


def test_code_runs_wherever_memory_lies():
    source = """
        import ctypes, mmap
        import numpy as np
        import attnc

        q = np.ones((2, 20, 8), "f4")
        kernels = [attnc.compile(attnc.describe(q, q, q, causal=x)) for x in (False, True)]
        attnc.attention(*[q[:, :1]] * 3)

        def address(mapping):
            return ctypes.addressof(ctypes.c_char.from_buffer(mapping))

        # Fill every gap above a large array, then open one that is too small for any code.
        large, pages = mmap.mmap(-1, 3 << 30), []
        while not pages or address(pages[-1]) > address(large):
            pages.append(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
        for kernel in kernels:
            pages.pop(0).close()
            print(kernel(q, q, q).mean())
    """
    assert run_python(source).split() == ["1.0", "1.0"]
