"""The target `wgpu`. Metal and DirectX 12 adapters are mocks, whose work Vulkan's device does."""

import json
from functools import cache

import pytest
from support.accuracy import assert_accurate, check
from support.arrays import qkv
from support.command_line import cli as cli
from support.vulkan import SMALL, adapter

import attnc
from attnc.calls import devices
from attnc.runtime.binder import forget_calls
from attnc.runtime.devices.vulkan import adapter as adapters


class Handle:
    """As wgpu lists one. Its device refuses code that holds any of the words in `refuses`."""

    def __init__(self, name, kind, api, *, vendor=0, refuses=(), limits=()):
        self.info = {"device": name, "description": "", "vendor_id": vendor}
        self.info |= {"adapter_type": kind, "backend_type": api}
        self._real, self._refuses, self.modules = adapter().handle, refuses, []
        self.features, self.limits = self._real.features, self._real.limits | dict(limits)

    def request_device_sync(self, **_):
        return self

    def create_shader_module(self, code):
        if any(word in code for word in self._refuses):
            raise RuntimeError("FXC D3DCompile error")
        self.modules.append(code)
        return adapters._open(self._real).create_shader_module(code=code)

    def __getattr__(self, name):
        return getattr(adapters._open(self._real), name)


@pytest.fixture
def machine(monkeypatch):
    def having(*handles):
        monkeypatch.setattr("wgpu.gpu.enumerate_adapters_sync", lambda: handles)
        monkeypatch.setattr(adapters, "_found", cache(adapters._found.__wrapped__))
        forget_calls()

    adapter()
    for name in (adapters.CHOICE, adapters.API_CHOICE):
        monkeypatch.delenv(name, raising=False)
    yield having
    forget_calls()


def runs_on(target):
    return devices.find(devices.resolve(target)).name


CARD, CHIP = ("Card", "DiscreteGPU"), ("Chip", "IntegratedGPU")


@pytest.mark.parametrize(
    ("listed", "for_wgpu", "for_vulkan"),
    [
        ([(*CARD, "D3D12"), (*CARD, "Vulkan")], "Card", "Card"),
        ([(*CHIP, "Vulkan"), (*CARD, "D3D12")], "Card via D3D12", "Chip"),
        ([(*CHIP, "Vulkan"), (*CHIP, "Metal")], "Chip via Metal", "Chip"),
        ([("Soft", "CPU", "Vulkan"), (*CHIP, "D3D12")], "Chip via D3D12", "Soft"),
        ([(*CARD, "OpenGL"), ("Soft", "CPU", "Vulkan")], "Soft", "Soft"),
    ],
)
def test_the_best_adapter_is_taken(machine, listed, for_wgpu, for_vulkan):
    machine(*(Handle(*each) for each in listed))
    assert (runs_on("wgpu"), runs_on("vulkan")) == (for_wgpu, for_vulkan)


def test_the_environment_chooses(machine, monkeypatch):
    machine(*(Handle(*x, api) for x in (CARD, CHIP) for api in ("Vulkan", "D3D12")))
    monkeypatch.setenv("WGPU_BACKEND_TYPE", "D3D12")
    assert (runs_on("wgpu"), runs_on("vulkan")) == ("Card via D3D12", "Card")
    monkeypatch.setenv("WGPUPY_WGPU_ADAPTER_NAME", "Chip")
    assert (runs_on("wgpu"), runs_on("vulkan")) == ("Chip via D3D12", "Chip")
    monkeypatch.setenv("WGPU_BACKEND_TYPE", "Metal")
    with pytest.raises(attnc.DeviceError, match="'Metal', but the adapters use Vulkan, D3D12"):
        runs_on("wgpu")


def test_on_a_mac_wgpu_runs_and_vulkan_points_to_it(machine, rng, tmp_path):
    limits = {"max-storage-buffers-per-shader-stage": 31}
    machine(metal := Handle("Apple M2", "IntegratedGPU", "Metal", limits=limits))
    q, k, v = qkv(rng, 19, 40)
    check(q, k, v, target="wgpu", schedule=SMALL)
    attnc.compile(attnc.describe(q, k, v), "wgpu", SMALL).save(tmp_path)
    loaded = attnc.load(tmp_path)
    assert_accurate(loaded(q, k, v), q, k, v)
    assert (loaded.report["target"], devices.resolve("wgpu").most_bindings) == ("wgpu", 29)
    assert (tmp_path / "kernel.wgsl").read_text() in metal.modules
    with pytest.raises(attnc.DeviceError, match=r'No Vulkan adapter.*"wgpu".*Apple M2 via Metal'):
        attnc.attention(q, k, v, target="vulkan")


@pytest.mark.parametrize("refuses", [(), ("f16;",), ("subgroup",), ("f16;", "subgroup")], ids=str)
def test_directx_uses_only_what_its_compiler_takes(machine, refuses):
    machine(Handle(*CARD, "D3D12", refuses=refuses))
    target = devices.resolve("wgpu")
    assert target.converts_f16 == (adapter().has_f16 and "f16;" not in refuses)
    assert (target.lanes > 1) == (adapter().has_subgroups and "subgroup" not in refuses)


def test_a_call_runs_with_the_older_compiler(machine, rng):
    machine(Handle(*CARD, "D3D12", refuses=("enable f16", "subgroup")))
    check(*qkv(rng, 19, 40, dtype="f16"), target="wgpu", schedule=SMALL)


def test_with_no_adapter_it_compiles_what_vulkan_does(machine, rng):
    machine(Handle(*CARD, "OpenGL"))
    q, k, v = qkv(rng, 19, 40)
    ours, vulkan = (attnc.compile(attnc.describe(q, k, v), x, SMALL) for x in ("wgpu", "vulkan"))
    assert ours._compiled.code == vulkan._compiled.code
    with pytest.raises(attnc.DeviceError, match="No Vulkan, Metal or DirectX 12 adapter"):
        ours(q, k, v)


def test_targets_lists_every_kind(machine, cli, monkeypatch):
    machine(Handle(*CARD, "D3D12"), Handle(*CHIP, "Vulkan"))
    monkeypatch.setenv("WGPUPY_WGPU_ADAPTER_NAME", "Card")
    status, out, err = cli("targets")
    lines = {line.split()[0]: " ".join(line.split()) for line in out.splitlines()}
    assert (status, lines["wgpu"].endswith("yes"), "no, compile" in lines["vulkan"]) == (0, 1, 1)
    assert lines["DirectX"].startswith("DirectX 12 Card via D3D12: discrete")
    assert "the Vulkan adapters are: Chip" in err


@pytest.mark.parametrize(
    "flag",
    ["--iree-hal-target-backends=metal-spirv", "--device=metal", "--iree-hal-target-device=webgpu"],
)
def test_irees_back_ends(machine, cli, flag):
    machine()
    status, out, _ = cli("explain", "plain.mlir", flag, "--metal_serial_command_dispatch", "--json")
    assert (status, json.loads(out)[0]["target"]) == (0, "wgpu")
