"""What the stand-in library does. It is stricter than the real ones, and really runs each kernel.

A card's memory is this process's, but kernels and copies may touch only what was handed out for
that card. Arguments are read as the artifact's own metadata describes them.
"""

import ctypes
import re
import struct
from ctypes import c_int, c_uint32, c_uint64
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attnc.backends.abi import FIRST_ITEM, gpu_symbol
from attnc.backends.gpu.emit import hsaco
from attnc.ir.dtypes import U8
from attnc.runtime.arrays.view import View
from attnc.runtime.emulator.frame import Run
from attnc.runtime.emulator.global_memory import GlobalMemory
from attnc.runtime.emulator.machine import launch
from support import ptx
from support.ptx import tensor_maps
from support.ptx.card import laid_out

FREE_BYTES = 5 << 30
_CONTEXTS = 2**41  # the first card's
_INVALID_VALUE, _NO_BINARY_FOR_GPU, _INVALID_PTX = 1, 209, 218
_SHARED_BYTES = {
    "sm_75": 65_536,
    "sm_80": 166_912,
    "sm_87": 166_912,
    "sm_90": 232_448,
    "sm_100": 232_448,
}  # otherwise 101,376


class Launch(NamedTuple):
    symbol: str
    card: int
    stream: int
    workgroups: int
    shared_bytes: int


@dataclass
class _Function:
    card: int
    code: bytes
    symbol: str
    allowed_bytes: int = 48 * 1024


def _give(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class _Driver:
    def __init__(self, architectures):
        self.architectures = architectures
        self.calls, self.launches, self.faults = [], [], []
        self.failing = {}  # a function's name, and the status that it gives
        self.sources = {}  # for each artifact, what it was compiled from
        self.regions = {}  # by address: card, size, owner
        self._allocated, self._handles = set(), {}

    def handle(self, name, arguments):
        self.calls.append(name)
        try:
            return self.failing.get(name) or getattr(self, name)(*arguments) or 0
        except BaseException as error:  # it cannot cross the C frames
            self.faults.append(error)
            return 999

    def is_as_found(self):
        return not self._allocated or bool(self.failing)

    def _handle(self, address, thing):
        self._handles[handle := 2**40 + len(self._handles)] = thing
        _give(address, handle)

    def region_at(self, address, size_bytes=0):
        for start, (card, size, _) in self.regions.items():
            if card == self.card and start <= address <= address + size_bytes <= start + size:
                return start, size
        raise AssertionError(f"{address:#x} is not in the memory of card {self.card}")

    def _start(self, flags):
        return 0 if self.architectures else 100

    def _count(self, count):
        _give(count, len(self.architectures), c_int)

    def _name(self, text, room, device):
        ctypes.memmove(text, b"Stand-in\0", min(room, 9))

    def _allocate(self, address, size_bytes):
        assert size_bytes
        memory = np.full(size_bytes + 256, 0xFF, np.uint8)
        start = memory.ctypes.data + -memory.ctypes.data % 256
        self.regions[start] = self.card, size_bytes, memory
        self._allocated.add(start)
        _give(address, start)

    def _free(self, address):
        self._allocated.remove(address)
        del self.regions[address]

    def _memory(self, free, total):
        _give(free, FREE_BYTES)
        _give(total, 2 * FREE_BYTES)

    def _upload(self, to, source, size_bytes, stream):
        self.region_at(to, size_bytes)
        ctypes.memmove(to, source, size_bytes)

    def _download(self, to, source, size_bytes, stream):
        self.region_at(source, size_bytes)
        ctypes.memmove(to, source, size_bytes)

    def _wait(self, stream):
        assert self.card is not None

    capture_mode = 0

    def _exchange_mode(self, mode):
        cell = c_int.from_address(mode)
        self.capture_mode, cell.value = cell.value, self.capture_mode

    cuThreadExchangeStreamCaptureMode = hipThreadExchangeStreamCaptureMode = _exchange_mode

    def _function(self, function, module, name):
        self._handle(function, _Function(*self._handles[module], ctypes.string_at(name).decode()))

    def _launch(self, handle, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra):
        function = self._handles[handle]
        assert (function.card, gy, gz, by, bz, extra) == (self.card, 1, 1, 1, 1, 0)
        assert 0 < gx < 2**31

        def parameter(number, size_bytes):
            return ctypes.string_at(
                c_uint64.from_address(parameters + 8 * number).value, size_bytes
            )

        self.launches.append(Launch(function.symbol, self.card, stream, gx, shared_bytes))
        self._run(function, parameter, gx, bx, shared_bytes)


class Cuda(_Driver):
    """Its kernels are run from their PTX."""

    units = 3  # so few that a persistent kernel loops
    version = 13_000
    objection = b""  # of its compiler, to any code

    def __init__(self, architectures):
        super().__init__(architectures)
        self._contexts, self._modules = [], {}
        self.torchs_card = None  # whose context is current unless another has been pushed

    cuInit, cuDeviceGetCount, cuDeviceGetName = _Driver._start, _Driver._count, _Driver._name
    cuMemAlloc_v2, cuMemFree_v2, cuMemGetInfo_v2 = _Driver._allocate, _Driver._free, _Driver._memory
    cuMemcpyHtoDAsync_v2, cuMemcpyDtoHAsync_v2 = _Driver._upload, _Driver._download
    cuModuleGetFunction, cuLaunchKernel = _Driver._function, _Driver._launch
    cuStreamSynchronize = _Driver._wait

    @property
    def card(self):
        return self._contexts[-1] - _CONTEXTS if self._contexts else self.torchs_card

    def is_as_found(self):
        return super().is_as_found() and (
            not self._contexts or "cuCtxPopCurrent_v2" in self.failing
        )

    def cuDeviceGet(self, device, number):
        _give(device, 10 + number, c_int)  # a handle, which need not be the number

    def cuDeviceGetAttribute(self, value, which, device):
        name = self.architectures[device - 10]
        facts = {75: int(name[3:-1]), 76: int(name[-1]), 97: _SHARED_BYTES.get(name, 101_376)}
        _give(value, (facts | {16: self.units})[which], c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        _give(context, _CONTEXTS + device - 10)

    def cuCtxGetCurrent(self, context):
        _give(context, 0 if self.card is None else _CONTEXTS + self.card)

    def cuDriverGetVersion(self, version):
        _give(version, self.version, c_int)

    def cuCtxPushCurrent_v2(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent_v2(self, context):
        _give(context, self._contexts.pop())

    def cuModuleLoadDataEx(self, module, image, count, options, values):
        lists = (c_int * count).from_address(options), (c_uint64 * count).from_address(values)
        if self.objection:
            given = dict(zip(*lists, strict=True))
            ctypes.memmove(given[5], self.objection, min(len(self.objection), given[6]))
            return _INVALID_PTX
        text = ctypes.string_at(image)
        needed, exactly = re.search(rb"\.target sm_(\d+)(a?)", text).groups()
        own = int(self.architectures[self.card][3:])
        if int(needed) != own if exactly else int(needed) > own:
            return _NO_BINARY_FOR_GPU
        self._modules[text] = ptx.Module(text)
        return self._handle(module, (self.card, text))

    def cuTensorMapEncodeTiled(self, map, type, rank, address, dims, strides, box, steps, *modes):
        assert map % tensor_maps.ALIGNMENT_BYTES == 0
        self.region_at(address)
        lists = (
            (c_uint64 * rank).from_address(dims),
            (c_uint64 * (rank - 1)).from_address(strides),
            (c_uint32 * rank).from_address(box),
            (c_uint32 * rank).from_address(steps),
        )
        try:
            encoded = tensor_maps.encode(type, rank, address, *lists, *modes)
        except ValueError:
            return _INVALID_VALUE
        ctypes.memmove(map, encoded, len(encoded))
        return 0

    def cuFuncSetAttribute(self, function, which, value):
        assert which == 8
        assert value <= _SHARED_BYTES.get(self.architectures[self.card], 101_376)
        self._handles[function].allowed_bytes = value

    def _run(self, function, parameter, workgroups, threads, shared_bytes):
        entry = self._modules[function.code].entries[function.symbol]
        assert threads == entry.threads
        assert shared_bytes <= function.allowed_bytes
        sizes = [x.size_bytes for x in entry.parameters.values()]
        packed = laid_out(entry, [parameter(*each) for each in enumerate(sizes)])
        regions = [(at, size) for at, (card, size, _) in self.regions.items() if card == self.card]
        self._modules[function.code].launch(
            function.symbol, packed, workgroups, shared_bytes, regions
        )


class Hip(_Driver):
    """Nothing here can run AMD's machine code, so the emulator runs the lane program behind it."""

    card = 0
    hipInit, hipGetDeviceCount, hipDeviceGetName = _Driver._start, _Driver._count, _Driver._name
    hipMalloc, hipFree, hipMemGetInfo = _Driver._allocate, _Driver._free, _Driver._memory
    hipMemcpyHtoDAsync, hipMemcpyDtoHAsync = _Driver._upload, _Driver._download
    hipModuleGetFunction, hipModuleLaunchKernel = _Driver._function, _Driver._launch
    hipStreamSynchronize = _Driver._wait

    def is_as_found(self):
        return super().is_as_found() and self.card == 0

    def hipGetDevicePropertiesR0600(self, properties, device):
        name = f"{self.architectures[device]}:sramecc+:xnack-".encode()
        ctypes.memmove(properties, struct.pack("1160s312s", b"Stand-in", name), 1472)

    def hipGetDevice(self, device):
        _give(device, self.card, c_int)

    def hipSetDevice(self, device):
        self.card = device

    def hipModuleLoadData(self, module, image):
        head = ctypes.string_at(image, 64)  # an ELF file ends with its table of sections
        (start,), (size, count) = (
            struct.unpack_from("Q", head, 40),
            struct.unpack_from("HH", head, 58),
        )
        code = ctypes.string_at(image, start + size * count)
        assert hsaco.metadata(code)["amdhsa.target"].endswith(self.architectures[self.card])
        self._handle(module, (self.card, code))

    def _run(self, function, parameter, workgroups, threads, shared_bytes):
        kernels = hsaco.metadata(function.code)["amdhsa.kernels"]
        (facts,) = (kernel for kernel in kernels if kernel[".name"] == function.symbol)
        assert (threads, shared_bytes) == (facts[".max_flat_workgroup_size"], 0)
        assert workgroups * threads < 2**32
        segment = bytearray(facts[".kernarg_segment_size"])
        for number, each in enumerate(facts[".args"]):
            assert not each[".value_kind"].startswith("hidden")
            at, size = each[".offset"], each[".size"]
            segment[at : at + size] = parameter(number, size)
        compiled = self.sources[function.code]
        signature, memories = compiled.signature, {}
        words = struct.unpack(signature.format, segment)
        for name, rank in signature.tensors:
            address, *strides = words[signature.words[name] :][: 1 + rank]
            if address:
                start, size = self.region_at(address)
                memory = GlobalMemory(
                    name, View(address, (start + size - address,), (1,), U8, None)
                )
                memory.view, memories[name] = memory.view._replace(strides_bytes=strides), memory
        scalars = {name: words[signature.words[name]] for name, _ in signature.scalars}
        (kernel,) = (x for x in compiled.lane.kernels if gpu_symbol(x.name) == function.symbol)
        items = range(scalars[FIRST_ITEM], scalars[FIRST_ITEM] + workgroups)
        run = Run(compiled.lane, kernel, workgroups, compiled.target, memories, scalars, None)
        with np.errstate(all="ignore"):
            launch(run, items)
