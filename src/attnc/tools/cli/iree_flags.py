"""Rewrite a command line that was written for IREE's tools into one of ours."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from attnc.backends.targets.cpu import PORTABLE
from attnc.errors import InputError
from attnc.tools.cli.terminal import tell

_BACK_ENDS = {
    **dict.fromkeys(["llvm-cpu", "local", "local-task", "local-sync"], "host"),
    **dict.fromkeys(["vmvx", "vmvx-inline"], "scalar"),
    **dict.fromkeys(["rocm", "hip", "amdgpu"], "gfx942"),
    **dict.fromkeys(["vulkan-spirv", "vulkan"], "vulkan"),
    **dict.fromkeys(["metal-spirv", "metal", "webgpu-spirv", "webgpu"], "wgpu"),
    "cuda": "sm_80",
}
_CARDS = {  # IREE also takes these for their chips
    **dict.fromkeys(["cdna2", "mi210", "mi250", "mi250x"], "gfx90a"),
    **dict.fromkeys(["cdna3", "mi300a", "mi300x"], "gfx942"),
    **dict.fromkeys(["rx7900xt", "rx7900xtx", "w7800", "w7900"], "gfx1100"),
    **dict.fromkeys(["rx7700xt", "rx7800xt", "v710", "w7700"], "gfx1101"),
    "rx9060xt": "gfx1200",
    **dict.fromkeys(["r9700", "rx9070", "rx9070xt"], "gfx1201"),
}
# Of several flags that name a target, the most exact wins.
_DEVICE, _BACK_END, _TRIPLE, _PROCESSOR, _CHIP = range(5)
_TARGET_FLAGS = {
    "--device": _DEVICE,
    "--iree-hal-target-device": _DEVICE,
    "--iree-hal-target-backends": _BACK_END,
    "--iree-hal-local-target-device-backends": _BACK_END,
    "--iree-llvmcpu-target-cpu": _PROCESSOR,
    "--iree-llvmcpu-target-triple": _TRIPLE,
    "--iree-rocm-target": _CHIP,
    "--iree-rocm-target-chip": _CHIP,
    "--iree-hip-target": _CHIP,
    "--iree-cuda-target": _CHIP,
}
_RENAMED = {
    "--iree-llvmgpu-shared-memory-limit": "--memory-limit",
    "--iree-llvmcpu-stack-allocation-limit": "--memory-limit",
    "--entry_function": "--function",
    "--function_input": "--input",
    "--module": "",  # the source
}
_IGNORED = (
    *("--iree-", "--mlir-", "--benchmark_", "--task_", "--device_", "--hip_", "--cuda_"),
    *("--vulkan_", "--compile-", "--output-format", "--output_max_", "--print_statistics"),
    *("--split-input-file", "--verify", "--trace_execution", "--parameter", "--batch_"),
    *("--dump-compilation-phases-to", "--debug", "--module_mode", "-O"),
    *("--executable_", "--time_unit", "--enable_output_processing", "--instrument_file"),
    *("--emit-mlir-bytecode", "--amdgpu_", "--metal_"),
)


def translated(arguments: Sequence[str]) -> list[str]:
    pending, ours, ignored = _with_flag_files(arguments)[::-1], list[str](), list[str]()
    aliases, chips = list[str](), list[str]()
    targets: dict[int, str] = {}
    while pending:
        word = pending.pop().removeprefix("--Xcompiler,")
        word = f"-{word}" if word.startswith(("-iree-", "-mlir-")) else word
        flag, has_value, value = word.partition("=")
        if flag in _TARGET_FLAGS or flag in _RENAMED:
            if not has_value and not pending:
                raise InputError(f"{flag} needs a value.")
            value = value if has_value else pending.pop()
        if flag in _RENAMED:
            renamed = f"{_RENAMED[flag]}={value}" if _RENAMED[flag] else value
            (aliases if _RENAMED[flag] == "--memory-limit" else ours).append(renamed)
        elif flag in _TARGET_FLAGS and (target := _target(flag, value)):
            targets[_TARGET_FLAGS[flag]] = target
            chips += [flag] * (_TARGET_FLAGS[flag] == _CHIP)
        elif flag.startswith(_IGNORED):
            ignored.append(flag)
        else:
            ours += ["-o", value] if flag == "-o" and has_value else [word]
    if {targets[x] for x in (_DEVICE, _BACK_END) if x in targets} in ({"host"}, {"scalar"}):
        targets.pop(_CHIP, None)  # IREE reads it only for the back end that it belongs to
        ignored += chips
    if _PROCESSOR in targets:  # even `host` overrules it
        targets.pop(_TRIPLE, None)
    targets = {exactness: name for exactness, name in targets.items() if name != "host"}
    if ignored:
        tell(f"note: Ignored IREE's flags {', '.join(dict.fromkeys(ignored))}.")
    if targets:
        aliases.append(f"--target={targets[max(targets)]}")
    return [*ours[:1], *aliases, *ours[1:]]  # the last value counts, so our own flags win


def _target(flag: str, value: str) -> str | None:
    if _TARGET_FLAGS[flag] == _CHIP:
        return _CARDS.get(value.lower(), value)
    if _TARGET_FLAGS[flag] == _TRIPLE:
        return "aarch64" if value.startswith(("aarch64", "arm64")) else None
    if _TARGET_FLAGS[flag] == _PROCESSOR:
        return value if value in (*PORTABLE, "host") else None
    name = value.partition("://")[0].partition("[")[0]
    if name not in _BACK_ENDS:
        raise InputError(f"{flag}={value} is not known; give one of {', '.join(_BACK_ENDS)}.")
    return _BACK_ENDS[name]


def _with_flag_files(arguments: Sequence[str]) -> list[str]:
    words = []
    for word in arguments:
        if not word.startswith("--flagfile="):
            words.append(word)
            continue
        try:
            lines = Path(word.partition("=")[2]).read_text("utf-8-sig").splitlines()
        except (OSError, ValueError) as error:
            raise InputError(f"{word} cannot be read: {error}") from error
        words += [line.strip() for line in lines if line.strip().startswith("-")]
    return words
