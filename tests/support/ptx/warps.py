"""What the lanes of a warp do together."""

import numpy as np

from support.ptx.arithmetic import TYPES
from support.ptx.faults import Fault, unknown

WARP = 32

# Where each lane's elements lie, by the formulas of the PTX ISA for mma.m16n8k16.
# Those of m16n8k8 are the first half of A's and of B's.
_GROUP, _IN_GROUP = np.divmod(np.arange(WARP)[:, None], 4)
_I = np.arange(8)
_A = _GROUP + 8 * (_I >> 1 & 1), 2 * _IN_GROUP + (_I & 1) + 8 * (_I >> 2)
_B = 2 * _IN_GROUP + (_I[:4] & 1) + 8 * (_I[:4] >> 1), _GROUP + 0 * _I[:4]
_C = _GROUP + 8 * (_I[:4] >> 1), 2 * _IN_GROUP + (_I[:4] & 1)
_DEPTHS = {"m16n8k8": 8, "m16n8k16": 16}


def _lanes(group, members):
    """[warp, lane]: which take part."""
    if members != "-1" and group.uniform(members, "s32") != -1:
        raise unknown("masks that name part of a warp")
    return group.active.reshape(-1, WARP)


def _whole_warps(group):
    lanes = group.active.reshape(-1, WARP)
    if group.active is not group.everyone and (lanes != lanes[:, :1]).any():
        raise Fault("only some threads of a warp reach it")
    return lanes[:, 0]


def shfl(group, step):
    results, source, step_or_lane, bounds, members = step.operands
    _lanes(group, members)
    get = group.registers.get
    lane, b, c = get("%laneid", "s32"), get(step_or_lane, "s32") & 31, get(bounds, "s32")
    segment = c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    match step.suffixes:
        case ("sync", "bfly", "b32"):
            partner = lane ^ b
        case ("sync", "idx", "b32"):
            partner = lane & segment | b & ~segment
        case ("sync", "down", "b32"):
            partner = lane + b
        case ("sync", "up", "b32"):
            partner = lane - b
        case _:
            raise unknown()
    is_valid = partner >= bound if "up" in step.suffixes else partner <= bound
    partners = np.arange(group.threads) + (partner - lane) * is_valid
    if (group.active & ~group.active[partners]).any():
        raise Fault("it reads from a thread that has left")
    for name, value in zip(
        results.split("|"), (get(source, "b32")[partners], is_valid), strict=False
    ):
        group.registers.set(name, value)


def vote(group, step):
    result, source, members = step.operands
    lanes, votes = _lanes(group, members), group.registers.get(source, "pred").reshape(-1, WARP)
    some, every = (votes & lanes).any(1), (votes | ~lanes).all(1)
    match step.suffixes:
        case ("sync", "any", "pred"):
            outcome = some
        case ("sync", "all", "pred"):
            outcome = every
        case ("sync", "uni", "pred"):
            outcome = every | ~some
        case ("sync", "ballot", "b32"):
            outcome = np.packbits(votes & lanes, 1, bitorder="little").view(np.uint32)
        case _:
            raise unknown()
    group.registers.set(result, outcome.repeat(WARP))


def elect(group, step):
    results, members = step.operands
    leaders = _lanes(group, members).argmax(1).astype(np.uint32).repeat(WARP)
    lane, is_leader = results.split("|")
    group.registers.set(lane, leaders)
    group.registers.set(is_leader, group.registers.get("%laneid", "u32") == leaders)


def _matrix_rows(group, step, registers, address):
    """The warps that take part, how many matrices each moves, and the threads that name rows."""
    count = len(registers) if isinstance(registers, list) else 1
    if {*step.suffixes} - {"trans", "shared"} != {"sync", "aligned", "m8n8", f"x{count}", "b16"}:
        raise unknown()
    memory, addresses = group.place(step, address, everyone=True)
    if memory is not group.shared:
        raise Fault("matrices must lie in shared memory")
    threads = group.active & (group.registers.get("%laneid", "u32") < 8 * count)
    return _whole_warps(group), count, threads, addresses[threads]


def ldmatrix(group, step):
    result, address = step.operands
    warps, count, _, addresses = _matrix_rows(group, step, result, address)
    matrices = np.zeros((len(warps), count, 8, 8), np.uint16)
    matrices[warps] = group.shared.read(addresses, 16).view(np.uint16).reshape(-1, count, 8, 8)
    if "trans" in step.suffixes:
        matrices = matrices.swapaxes(2, 3)
    # Each row is dealt out to four lanes in turn, two elements to each.
    pairs = matrices.reshape(-1, count, WARP, 2).swapaxes(1, 2)
    group.registers.scatter(result, "b32", pairs.reshape(group.threads, -1))


def stmatrix(group, step):
    address, source = step.operands
    warps, count, threads, addresses = _matrix_rows(group, step, source, address)
    pairs = group.registers.gather(source, "b32").view(np.uint16).reshape(-1, WARP, count, 2)
    matrices = pairs[warps].swapaxes(1, 2).reshape(-1, count, 8, 8)
    if "trans" in step.suffixes:
        matrices = matrices.swapaxes(2, 3)
    rows = np.ascontiguousarray(matrices).reshape(-1, 8).view(np.uint8)
    group.write(group.shared, addresses, rows, threads)


def mma(group, step):
    match step.suffixes:
        case ("sync", "aligned", shape, "row", "col", "f32", "f16" | "bf16" as kind, other, "f32"):
            if shape not in _DEPTHS or other != kind:
                raise unknown()
        case _:
            raise unknown()
    warps, depth = len(_whole_warps(group)), _DEPTHS[shape]

    def matrix(registers, element, places, rows, columns):
        held = group.registers.gather(registers, "b32").view(TYPES[element]).astype(np.float64)
        if WARP * held.shape[1] != rows * columns:
            raise Fault("its operands do not fit its shape")
        whole = np.empty((warps, rows, columns))
        whole[:, *(x[:, : held.shape[1]] for x in places)] = held.reshape(warps, WARP, -1)
        return whole

    d, a, b, c = step.operands
    sums = matrix(a, kind, _A, 16, depth) @ matrix(b, kind, _B, depth, 8)
    sums += matrix(c, "f32", _C, 16, 8)
    group.registers.scatter(d, "f32", sums[:, *_C].astype(np.float32).reshape(group.threads, -1))
