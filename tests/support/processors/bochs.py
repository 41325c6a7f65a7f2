"""x86-64 code in Bochs, on a PC with no operating system. qemu has neither AVX-512 nor AMX."""

import functools
import os
import re
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np

from support.processors.image import ADDRESS, LIMIT_SECONDS, PAGE_BYTES, Fault, build
from support.tools import needed

# With what Granite Rapids and Zen 4 add, since Bochs has no model of either.
WITH_UNITS = 'model=sapphire_rapids, add_features="amx_fp16 sse4a"'
WITHOUT_UNITS = 'model=sapphire_rapids, exclude_features="amx_bf16 avx512bf16", add_features=sse4a'

_REPORT = struct.Struct("<QQ")  # see rom.s
_RETURNED = 256
_EXCEPTIONS = {6: "illegal instruction", 14: "bad address {:#x}"}
_BLOCK_BYTES = 8 << 20  # Bochs loads a file rightly only if it lies within one block of memory
_MEMORY_BYTES = ADDRESS + _BLOCK_BYTES
_UNGUARDED = 1 << 30  # all memory is seen here again, for the debugger, which stops at a guard
_PLACES = {
    "PROGRAM": 0x10_0000,
    "STACK_TOP": 0x60_0000,
    "PAGE_TABLES": 0x60_0000,
    "REPORT": ADDRESS - _REPORT.size,
}
_SETTINGS = """
cpu: {model}, reset_on_triple_fault=0
memory: guest={megabytes}, host={megabytes}, block_size={block}
romimage: file=rom
vgaromimage: file=video
optramimage1: file=program, address={PROGRAM:#x}
optramimage2: file=tables, address={PAGE_TABLES:#x}
optramimage3: file=memory, address={ADDRESS:#x}
display_library: term
speaker: enabled=0
sound: driver=dummy
magic_break: enabled=1
log: log
panic: action=fatal
"""
_LAYOUT = "SECTIONS {{ . = {PROGRAM}; .text : {{ *(.text.launch) *(.text* .rodata*) }} }}"
_SHORT_DISPLACEMENT = re.compile(rb"\x62...\x52[\x40-\x7f]", re.DOTALL)  # EVEX, opcode, ModRM


@functools.cache
def _installed():
    """AMX came in Bochs 2.8."""
    if path := shutil.which("bochs"):
        said = subprocess.run([path, "--help", "cpu"], capture_output=True, text=True)
        return path if "sapphire_rapids" in said.stdout + said.stderr else None
    return None


def _page_tables(guards):
    """Four levels that map each address to itself, but for the guards and the first page."""
    entries, present_and_writable, gigabyte_page = PAGE_BYTES // 8, 0x03, 0x80
    pages = np.arange(0, _MEMORY_BYTES, PAGE_BYTES) | present_and_writable
    pages[[0, *(x // PAGE_BYTES for x in guards)]] = 0
    last_level = pages.reshape(-1, entries)
    tables = np.vstack([np.zeros((3, entries), int), last_level])
    links = _PLACES["PAGE_TABLES"] + PAGE_BYTES * np.arange(len(tables)) | present_and_writable
    tables[0, 0], tables[1, 0], tables[2, : len(last_level)] = links[1], links[2], links[3:]
    tables[1, _UNGUARDED >> 30] = gigabyte_page | present_and_writable
    return tables.astype("<u8").tobytes()


def _decodable(artifact, folder):
    """Bochs 3.0 scales a one-byte displacement of `vdpbf16ps` by 4, where a whole vector needs 64.

    A kernel that may have one is assembled again: the same instructions, with four-byte ones.
    """
    if not _SHORT_DISPLACEMENT.search(artifact.code):
        return artifact
    assembly = artifact.lower().text("assembly")
    (folder / "kernel.s").write_text(re.sub(r"\bvdpbf16ps\b(?=.*\()", r"{disp32} \g<0>", assembly))
    build(folder, "x86_64-linux-gnu-as", "kernel.s", "-o", "longer.o")
    return replace(artifact, code=(folder / "longer.o").read_bytes())


def run(artifact, image, model, folder):
    bochs = needed("Bochs 3 (see .ci/install-bochs)", _installed())
    assert ADDRESS + len(image.data) <= _MEMORY_BYTES
    settings = {"model": model, "megabytes": _MEMORY_BYTES >> 20, "block": _BLOCK_BYTES >> 10}
    dumped = f"{_UNGUARDED + _PLACES['REPORT']:#x} {_REPORT.size + image.array_bytes}"
    files = {
        "settings": _SETTINGS.format(**settings, **_PLACES, ADDRESS=ADDRESS).encode(),
        "commands": f'continue\nwritemem "result" {dumped}\nquit\n'.encode(),
        "layout": _LAYOUT.format(**_PLACES).encode(),
        "tables": _page_tables(image.guards),
        "memory": image.data,
        "video": bytes(512),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    artifact = _decodable(artifact, folder)
    image.link(artifact, folder, "--oformat=binary", "--entry=launch", "--script=layout")
    symbols = [f"--defsym={name}={x}" for name, x in (_PLACES | {"RETURNED": _RETURNED}).items()]
    build(folder, "x86_64-linux-gnu-as", *symbols, Path(__file__).with_name("rom.s"), "-o", "rom.o")
    build(folder, "x86_64-linux-gnu-objcopy", "-Obinary", "-j.text", "rom.o", "rom")
    done = subprocess.run(
        [bochs, "-q", "-f", "settings", "-debugger", "-rc", "commands"],
        cwd=folder,
        env=os.environ | {"TERM": "vt100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=LIMIT_SECONDS,
    )
    if not (folder / "result").exists():
        raise Fault(f"Bochs did not run to the end:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    result = (folder / "result").read_bytes()
    ending, address = _REPORT.unpack_from(result)
    if ending != _RETURNED:
        cause = _EXCEPTIONS.get(ending, f"exception {ending}").format(address)
        errors = re.findall(r"^\d+e\[CPU.*", (folder / "log").read_text(errors="replace"), re.M)
        raise Fault("\n".join([f"Bochs stopped: {cause}", *errors]))
    return result[_REPORT.size :]
