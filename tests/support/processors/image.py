"""The memory of one launch as an emulator sees it, and the program that makes the launch."""

import ctypes
import struct
import subprocess

import numpy as np

from attnc.backends import abi
from attnc.backends.llvm.machine_code import object_code
from attnc.backends.targets.cpu import CACHE_LINE_BYTES
from attnc.runtime.devices.device import pack
from support.tools import tool

ADDRESS = 0x80_0000
PAGE_BYTES = 4096
LIMIT_SECONDS = 600  # it only turns a hang into a failure
_WORKSPACE_BYTES = 2 << 20
_POISON = b"\xff"  # NaN in f32, f16 and bf16

# Only the kernel knows how much workspace it needs, so its start is found in the emulator.
_LAUNCH = """
declare i64 @{entry}_workspace(ptr)
declare void @{entry}(i64, i64, ptr)
define void @launch() nounwind section ".text.launch" {{
  %block = inttoptr i64 {block} to ptr
  %size = call i64 @{entry}_workspace(ptr %block)
  %fits = icmp ule i64 %size, {room}
  br i1 %fits, label %run, label %refuse
run:
  %start = sub i64 {end}, %size
  %aligned = and i64 %start, -{line}
  %word = getelementptr i64, ptr %block, i64 {abi.WORKSPACE}
  store i64 %aligned, ptr %word
  call void @{entry}(i64 0, i64 0, ptr %block)
  ret void
refuse:
  call void @llvm.trap()
  unreachable
}}
"""


class Fault(Exception):
    """The program did not reach its end, or wrote where it must not."""


class Image:
    """Each array and each piece of scratch memory ends at a page that must not be mapped.

    What the call does not define is NaN. Arrays keep their strides, and what lies in their gaps.
    """

    def __init__(self, artifact, views, scalars):
        self.data, self.guards, self._copies = bytearray(), [], []
        moved = {name: self._copy(view) for name, view in views.items()}
        self.array_bytes = len(self.data)
        arena_bytes = artifact.report["memory_bytes"]
        arena = self._place(_POISON * (arena_bytes + -arena_bytes % CACHE_LINE_BYTES))
        block = bytearray(pack(artifact.signature, moved, scalars))
        struct.pack_into("q", block, 8 * abi.ARENAS, arena)
        self._block = self._place(block)
        self._workspace = self._place(_POISON * _WORKSPACE_BYTES)

    def _place(self, content):
        self.data += _POISON * (-len(content) % PAGE_BYTES) + content
        self.guards.append(end := ADDRESS + len(self.data))
        self.data += _POISON * PAGE_BYTES
        return end - len(content)

    def _copy(self, view):
        start, stop = view.reach_bytes
        address = self._place(ctypes.string_at(view.address + start, stop - start)) - start
        self._copies.append((view, address - ADDRESS))
        return view._replace(address=address)

    def write_back(self, arrays):
        """`arrays` is the first `array_bytes` of the memory after the launch."""
        expected = self.data[: self.array_bytes]
        for view, offset in self._copies:
            if view.empty:
                continue
            layout = {"dtype": f"V{view.dtype.size_bytes}", "strides": view.strides_bytes}
            old, new = (
                np.ndarray(view.shape, buffer=x, offset=offset, **layout)
                for x in (expected, arrays)
            )
            if old.tobytes() != new.tobytes():
                old[...] = view.raw(writable=True)[...] = new
        if expected != arrays:
            raise Fault("The kernel wrote outside the elements of its arrays.")

    def link(self, artifact, folder, *flags, start=""):
        """The file `program`: the kernel's object, a function `launch`, and `start`'s LLVM text."""
        launch = _LAUNCH.format(
            abi=abi,
            entry=artifact.entry,
            block=self._block,
            room=_WORKSPACE_BYTES,
            end=self._workspace + _WORKSPACE_BYTES,
            line=CACHE_LINE_BYTES,
        )
        (folder / "launch.o").write_bytes(object_code(launch + start, artifact.target))
        (folder / "kernel.o").write_bytes(artifact.code)
        build(folder, "ld.lld", "-static", *flags, "launch.o", "kernel.o", "-o", "program")


def build(folder, program, *arguments):
    done = subprocess.run([tool(program), *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
