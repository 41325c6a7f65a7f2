"""Compiled code on disk. An entry that is missing, damaged or unwritable only costs a compile."""

from __future__ import annotations

import contextlib
import hashlib
import json
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from attnc.backends.guards import exclusive
from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.gpu import Gpu
from attnc.compiler import user_files

_DIGEST_BYTES = 32


@cache
def _compiler_digest() -> str:
    digest = hashlib.sha256(repr((llvmlite.__version__, llvm.llvm_version_info)).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@exclusive
def cache_key(target: Cpu | Gpu, *request: object) -> str:
    """`request` is all else that shapes the code. Its `repr` must say all of it."""
    machine = [sorted(x) if isinstance(x, frozenset) else x for x in astuple(target)]
    if isinstance(target, Gpu) and target.vendor == "nvidia":
        from attnc.backends.gpu.emit import ptxas

        machine.append(ptxas.find())  # the search heeds what it reports
    return hashlib.sha256(repr((_compiler_digest(), machine, request)).encode()).hexdigest()


def _path(key: str) -> Path:
    return user_files.folder("cache") / f"{key}.kernel"


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def fetch(key: str) -> tuple[dict[str, Any], bytes] | None:
    try:
        data = _path(key).read_bytes()
    except (OSError, ValueError):
        return None
    payload = data[_DIGEST_BYTES:]
    if data[:_DIGEST_BYTES] != _seal(key, payload):
        return None
    header, _, code = payload.partition(b"\n")
    return json.loads(header), code


def keep(key: str, header: dict[str, Any], code: bytes) -> None:
    payload = json.dumps(header).encode() + b"\n" + code
    with contextlib.suppress(OSError, ValueError):
        user_files.write_whole(_path(key), _seal(key, payload) + payload, syncs=False)
