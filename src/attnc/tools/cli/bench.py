"""Time a kernel, alone or in turns with PyTorch's attention on the same operands."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnc.backends.targets import Target
from attnc.backends.targets.cpu import Cpu
from attnc.calls import devices
from attnc.calls.call import Call
from attnc.calls.kernel import Kernel
from attnc.errors import DeviceError, InputError, UnsupportedError
from attnc.ir.dtypes import Array
from attnc.runtime.arrays.library import library_for
from attnc.runtime.cores import thread_limit
from attnc.runtime.devices.cards import device_for
from attnc.tools.cli.explain import headline
from attnc.tools.cli.terminal import duration, show, show_table
from attnc.tools.timing import alternate, speedup
from attnc.tools.work import band, operations

_ROUNDS = 7
_SETTLING_SECONDS = 0.02


def measure(kernel: Kernel, inputs: Sequence[Array], against: str | None) -> dict[str, Any]:
    call = kernel._description.bind(inputs, {}, refit=False).call
    target, peers = kernel._compiled.target, {}
    if against is not None:
        if against != "torch":
            raise InputError(f"--against is {against!r}; the only choice is torch.")
        peers["torch"] = _torch_call(call, _torch_device(target))
    with kernel._timed(*inputs) as ours:
        samples = alternate({"attnc": ours, **peers}, _ROUNDS, _SETTLING_SECONDS if against else 0)
    record = {key: kernel.report[key] for key in ("name", "target", "schedule")}
    record["device"] = devices.find(target).name
    record["threads"] = thread_limit() if target.takes_threads else None
    record |= {"sizes": call.sizes, **_figures(call, samples["attnc"])}
    if against:
        record["torch"] = _figures(call, samples["torch"])
        record["speedup"] = speedup(samples["attnc"], samples["torch"])
    return record


def _figures(call: Call, samples: list[float]) -> dict[str, Any]:
    op, seconds = call.op, statistics.median(samples)
    size_bytes = sum(
        math.prod(call.shape(name)) * operand.dtype.size_bytes
        for name, operand in op.operands.items()
    )
    return {
        "seconds": seconds,
        "gflops": operations(call) / seconds / 1e9,
        "gigabytes_per_second": size_bytes / seconds / 1e9,
        "samples": samples,
    }


def _torch_call(call: Call, device: str = "cpu") -> Callable[[], object]:
    op = call.op
    plain = set(call.tensors) <= {"q", "k", "v", "mask"} and call.scalars["v_scale"] == 1
    if not plain or op.score_mod or op.mask_mod or op.switches or op.q.dtype.size_bytes == 1:
        raise UnsupportedError(
            "torch's scaled_dot_product_attention has no fp8, regions, carried state or index "
            "arrays, so it cannot run this op; leave out --against."
        )
    torch = _torch()
    torch.set_num_threads(thread_limit())
    batch, query, key, head_dim, value_dim = op.roles
    position = tuple(axis for axis in query if axis == op.names.query)
    heads = batch + tuple(axis for axis in query if axis not in position)

    def tensor(name: str, *groups: tuple[str, ...]) -> Any:
        """In torch's usual layout, [1, heads, length, dim]."""
        array, axes = call.tensors[name].numpy(), op.operands[name].axes
        array = np.broadcast_to(array, call.shape(name)).reshape([call.sizes[x] for x in axes])
        order = [axis for group in groups for axis in group]
        array = array.transpose([axes.index(axis) for axis in order if axis in axes])
        array = np.expand_dims(array, [n for n, axis in enumerate(order) if axis not in axes])
        array = np.array(np.broadcast_to(array, [call.sizes[x] for x in order]), order="C")
        return library_for(torch.Tensor).adopt(array).reshape(1, *map(call.count, groups))

    q = tensor("q", heads, position, head_dim)
    k = tensor("k", batch, key, head_dim).to(q.dtype)
    v = tensor("v", batch, key, value_dim).to(q.dtype)
    options = {"scale": call.scalars["scale"], "enable_gqa": heads != batch}
    mask = tensor("mask", heads, position, key) if op.mask else None
    if mask is not None:
        mask = mask.to(q.dtype) if mask.is_floating_point() else (mask & 1).bool()
    if op.band:
        first, last, keys = band(call)
        top_left = not first.any() and (last == np.minimum(np.arange(len(last)) + 1, keys)).all()
        options["is_causal"] = bool(top_left and mask is None)
        if not options["is_causal"]:
            each = np.arange(keys).repeat(call.count(key) // max(keys, 1))
            seen = torch.from_numpy((first[:, None] <= each) & (each < last[:, None]))
            hidden = -math.inf if mask is not None and mask.is_floating_point() else False
            mask = seen if mask is None else torch.where(seen, mask, hidden)
    operands = [x if x is None else x.to(device) for x in (q, k, v, mask)]

    def run() -> object:
        result = torch.nn.functional.scaled_dot_product_attention(*operands, **options)
        if device != "cpu":
            torch.cuda.synchronize(device)
        return result

    return run


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise InputError("--against torch needs PyTorch; pip install 'attnc[torch]'.") from error
    return torch


def _torch_device(target: Target) -> str:
    """The processor that runs `target`, since a ratio between two processors says nothing."""
    if isinstance(target, Cpu):
        return "cpu"
    torch = _torch()
    build = {"amd": torch.version.hip, "nvidia": torch.version.cuda}.get(target.vendor)
    if not (build and torch.cuda.is_available()):
        raise DeviceError(
            f"torch {torch.__version__} cannot run on {devices.find(target).name} as "
            f"{target.name} does; leave out --against."
        )
    return f"cuda:{device_for(target).place.number}"


def show_figures(kernel: Kernel, record: dict[str, Any]) -> None:
    show(headline(kernel), "bold")
    rows = [
        [
            name,
            duration(figures["seconds"]),
            f"{duration(min(figures['samples']))} to {duration(max(figures['samples']))}",
            f"{figures['gflops']:,.1f}",
            f"{figures['gigabytes_per_second']:,.2f}",
        ]
        for name, figures in (("attnc", record), ("torch", record.get("torch")))
        if figures
    ]
    show_table(rows, ["", "median", "range", "GFLOP/s", "GB/s"], right=range(1, 5))
    count = record["threads"]
    threads = f"{count} thread{'s' * (count > 1)} of " if count else ""
    ratio = f"{record['speedup']:.2f} times torch's speed; " if "speedup" in record else ""
    show(f"  {ratio}{_ROUNDS} rounds on {threads}{record['device']}")
