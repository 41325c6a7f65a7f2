"""What the AMD and NVIDIA emitters make of a lane program that uses every operation."""

import copy
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support import ptx
from support.lane_programs import every_operation
from support.tools import needed, tool

import attnc
from attnc.backends import abi
from attnc.backends.gpu.emit import hsaco, ptxas
from attnc.backends.gpu.emit.module import gpu_module
from attnc.backends.gpu.stages import BACKENDS
from attnc.backends.pipeline import Lowering, Stage
from attnc.backends.targets.gpu import GPUS
from attnc.ir.dtypes import BF16, F16
from attnc.ir.verify import MalformedProgram
from attnc.runtime.emulator import emulate

AMD = [name for name, target in GPUS.items() if target.vendor == "amd"]
NVIDIA = [name for name, target in GPUS.items() if target.vendor == "nvidia"]


def lowered(program, target):
    """The back end's later stages, on a program that is already in lane IR."""
    backend = copy.copy(BACKENDS[target.vendor])
    backend.stages = backend.stages | {"lane": Stage(lambda _: program)}
    return Lowering(backend, program, target)


def code_of(program, target):
    return lowered(program, target).code


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("name", AMD)
def test_a_code_object_describes_its_kernels(name, dtype):
    target = GPUS[name]
    program = every_operation(target, dtype)
    lowering = lowered(program, target)
    described = hsaco.metadata(lowering.code)
    assert described["amdhsa.target"] == f"amdgcn-amd-amdhsa--{name}"
    size_bytes = struct.calcsize(abi.gpu_signature(program).format)
    for kernel, note in zip(program.kernels, described["amdhsa.kernels"], strict=True):
        assert note[".symbol"] == f"{abi.gpu_symbol(kernel.name)}.kd"
        assert (note[".wavefront_size"], note[".max_flat_workgroup_size"]) == (target.lanes, 128)
        assert note[".kernarg_segment_size"] == size_bytes  # so there are no hidden arguments
        assert [x[".offset"] for x in note[".args"]] == list(range(0, size_bytes, 8))
        access = [x[".actual_access"] for x in note[".args"] if ".actual_access" in x]
        assert access == ["read_only"] * 2
    assert [x[".group_segment_fixed_size"] for x in described["amdhsa.kernels"]] == [32 + 4096, 0]
    assert [x.spills for x in lowering.usage] == [0, 0]


def loaded(code):
    """What a loader sees: the memory that the segments make, and the exported symbols in it."""
    kind, start, count = struct.unpack_from("<16xH14xQ16xH", code)
    assert kind == 3  # a shared library
    image, runs, tags = bytearray(1 << 16), [], {}
    for row in struct.iter_unpack("<IIQQQQQQ", code[start : start + 56 * count]):
        kind, flags, offset, address, _, size, _, alignment = row
        assert (offset - address) % max(alignment, 1) == 0
        if kind == 1:
            image[address : address + size] = code[offset : offset + size]
            runs += [range(address, address + size)] * (flags & 1)
        if kind == 2:
            tags = dict(struct.iter_unpack("<QQ", code[offset : offset + size]))
    hashes, names, table, symbols = tags[4], tags[5], tags[6], {}
    for index in range(1, struct.unpack_from("<4xI", image, hashes)[0]):
        name, address, size = struct.unpack_from("<I4xQQ", image, table + 24 * index)
        symbols[image[names + name :].partition(b"\0")[0].decode()] = address, size
    return image, runs, symbols


def kernel_in(code, symbol):
    """Its descriptor and its instructions, with each distance replaced by what it leads to."""
    image, runs, symbols = loaded(code)
    (descriptor, _), (entry, size) = symbols[f"{symbol}.kd"], symbols[symbol]
    assert descriptor + struct.unpack_from("<q", image, descriptor + 16)[0] == entry
    assert entry % 256 == descriptor % 64 == 0 and any(entry in run for run in runs)
    words = np.frombuffer(image, "<u4", size // 4, entry).tolist()
    for at, word in enumerate(words.copy()):
        if word & 0xFF80FFFF in (0xBE801C00, 0xBE804700):  # s_getpc_b64; two additions follow
            low, high = [n for n in range(at, at + 8) if words[n] >> 8 & 0xFF == 0xFF][:2]
            distance = struct.unpack("<q", struct.pack("<II", words[low + 1], words[high + 1]))[0]
            place = entry + 4 * (at + 1) + distance
            assert place == descriptor + 64 * (1 + (symbol == "attnc_multiply"))  # the constants
            words[low + 1] = words[high + 1] = bytes(image[place : place + 16])
    return image[descriptor : descriptor + 16], image[descriptor + 24 : descriptor + 64], words


@pytest.mark.parametrize("name", ["gfx942", "gfx1100"])
def test_our_linker_agrees_with_lld(name, tmp_path, monkeypatch):
    target, link = GPUS[name], hsaco.link
    monkeypatch.setattr(hsaco, "link", lambda code: code)
    unlinked = code_of(every_operation(target, F16), target)
    unlinked = unlinked[:8] + b"\2" + unlinked[9:]  # version 4 links alike, and old linkers know it
    (tmp_path / "kernel.o").write_bytes(unlinked)
    command = [tool("ld.lld"), "-shared", "kernel.o", "-o", "kernel.hsaco"]
    subprocess.run(command, cwd=tmp_path, check=True)
    ours, theirs = link(unlinked), (tmp_path / "kernel.hsaco").read_bytes()
    assert (ours[:24], ours[48:52]) == (theirs[:24], theirs[48:52])  # the ABI and the chip
    assert hsaco.metadata(ours) == hsaco.metadata(theirs)
    assert loaded(ours)[2].keys() == loaded(theirs)[2].keys()
    for symbol in ("attnc_multiply", "attnc_overwrite"):
        assert kernel_in(ours, symbol) == kernel_in(theirs, symbol)
        assert bytes(16) in kernel_in(ours, symbol)[2]


def interpret(code, program, arrays, scalars, items, shared_bytes=None):
    module, words = ptx.Module(code), []
    for tensor in program.tensors:
        array = arrays[tensor.name]
        words += [0] * (1 + tensor.rank) if array is None else [array.ctypes.data, *array.strides]
    parameters = struct.pack(abi.gpu_signature(program).format, *words, *scalars.values(), 0)
    regions = [(x.ctypes.data, x.nbytes) for x in arrays.values() if x is not None]
    for kernel in program.kernels:
        size = kernel.shared_bytes if shared_bytes is None else shared_bytes
        module.launch(abi.gpu_symbol(kernel.name), parameters, items, size, regions)
    return module


def operands(rng, dtype, rows, has_flags=True):
    arrays = {
        "x": rng.normal(size=(rows, 8)).astype(dtype.numpy),
        "flags": rng.integers(0, 2, rows, np.uint8) if has_flags else None,
        "y": np.full((rows, 4), np.nan, np.float32),
    }
    return arrays, {"rows": rows, "scale": 0.125}


@pytest.mark.parametrize(("dtype", "has_flags"), [(F16, True), (BF16, False)], ids=str)
def test_ptx_does_what_its_lane_program_does(rng, dtype, has_flags):
    target = GPUS["sm_80"]
    program = every_operation(target, dtype)
    arrays, scalars = operands(rng, dtype, 300, has_flags)
    wanted = np.empty_like(arrays["y"])
    emulate(program, target, arrays | {"y": wanted}, scalars)
    module = interpret(code_of(program, target), program, arrays, scalars, items=3)
    assert wanted.std() > 0.1
    np.testing.assert_allclose(arrays["y"], wanted, rtol=1e-3)
    assert module.shared_end == 32 + 128 * 16


def test_the_ptx_interpreter_notices_faults(rng):
    target = GPUS["sm_80"]
    program = every_operation(target, F16)
    code, (arrays, scalars) = code_of(program, target), operands(rng, F16, 100)
    with pytest.raises(ptx.Fault, match="out of bounds"):
        interpret(code, program, arrays, scalars, items=1, shared_bytes=2048)
    with pytest.raises(ptx.Fault, match="out of bounds"):
        interpret(code, program, arrays, scalars | {"rows": 101}, items=1)
    with pytest.raises(ptx.Fault, match="does not know"):
        interpret(code.replace(b"ex2.approx", b"ex3.approx"), program, arrays, scalars, items=1)
    interpret(code, program, arrays, scalars, items=1)
    right = arrays["y"].copy()
    unawaited = code.replace(wait := b"cp.async.wait_all;", b"")
    with pytest.raises(ptx.Fault, match="leaves before its copies"):
        interpret(unawaited, program, arrays, scalars, items=1)
    interpret(unawaited.replace(b"ret;", wait + b"\nret;"), program, arrays, scalars, items=1)
    assert not np.allclose(arrays["y"], right)


@pytest.mark.parametrize("name", NVIDIA)
def test_ptxas_gives_the_registers(name):
    needed("ptxas", ptxas.find())
    used = lowered(every_operation(GPUS[name], GPUS[name].matrices[0].types[-1]), GPUS[name]).usage
    assert [x.spills for x in used] == [0, 0]
    assert 8 < used[1].registers < used[0].registers < 64


def test_without_ptxas_the_registers_are_unknown(monkeypatch):
    monkeypatch.setattr(ptxas, "find", lambda: None)
    target = GPUS["sm_80"]
    used = lowered(every_operation(target, F16), target).usage
    assert [(x.registers, x.spills) for x in used] == [(None, None)] * 2


def test_a_ptxas_that_is_too_old_is_passed_over(monkeypatch, tmp_path):
    usual, old = ptxas.find(), tmp_path / "ptxas"
    old.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.5, V11.5.119'\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert ptxas.find() == usual


def test_what_would_end_the_process_is_refused_first():
    target = GPUS["gfx1100"]
    generous = replace(target, memory_limit_bytes=1 << 20)
    with pytest.raises(attnc.ScheduleError, match=r"66,304 bytes .* gfx1100 has 65,536"):
        gpu_module(every_operation(target, F16, shared_bytes=66_272), generous)
    with pytest.raises(attnc.ScheduleError, match="2,048 threads"):
        gpu_module(every_operation(target, F16, threads=2048), target)
    for other in ("sm_80", "gfx942"):
        with pytest.raises(MalformedProgram, match="gfx1100 has no instruction"):
            gpu_module(every_operation(GPUS[other], F16), target)
