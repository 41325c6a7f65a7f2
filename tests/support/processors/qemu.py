"""AArch64 code in qemu, as a Linux program with no libc. Its memory is a file that it maps."""

import signal
import subprocess

from support.processors.image import ADDRESS, LIMIT_SECONDS, PAGE_BYTES, Fault
from support.tools import tool

WITH_UNITS = "max,sve-default-vector-length=32"  # Neoverse V1's vectors have 32 bytes
WITHOUT_UNITS = "a64fx"  # it has SVE, and no bf16
_SIGNALS = {signal.SIGILL: "illegal instruction", signal.SIGSEGV: "bad address"}

_START = """
; Arguments are where Linux wants them, and the seventh is the call's number:
; mov x8, x6; svc #0; ret
@linux = constant [3 x i32] [i32 u0xAA0603E8, i32 u0xD4000001, i32 u0xD65F03C0],
  section ".text.linux", align 4
define void @_start() nounwind {{
{before}
  call void @launch()
{after}
  unreachable
}}
"""
_EXIT, _MMAP, _MPROTECT = 93, 222, 226
_NO_ACCESS, _READ_WRITE, _SHARED_FIXED, _STDIN = 0, 0x3, 0x11, 0


def _linux(number, *arguments):
    words = [*arguments, *[0] * (6 - len(arguments)), number]
    return f"  call i64 @linux({', '.join(f'i64 {x}' for x in words)})"


def run(artifact, image, model, folder):
    qemu = tool("qemu-aarch64")
    before = [
        _linux(_MMAP, ADDRESS, len(image.data), _READ_WRITE, _SHARED_FIXED, _STDIN),
        *(_linux(_MPROTECT, page, PAGE_BYTES, _NO_ACCESS) for page in image.guards),
    ]
    start = _START.format(before="\n".join(before), after=_linux(_EXIT, 0))
    image.link(artifact, folder, start=start)
    (folder / "memory").write_bytes(image.data)
    with (folder / "memory").open("r+b") as memory:
        done = subprocess.run(
            [qemu, "-cpu", model, "program"],
            cwd=folder,
            stdin=memory,
            capture_output=True,
            text=True,
            timeout=LIMIT_SECONDS,
        )
        if done.returncode:
            cause = _SIGNALS.get(-done.returncode, f"status {done.returncode}")
            raise Fault(f"qemu stopped: {cause}\n{done.stderr}")
        return memory.read(image.array_bytes)
