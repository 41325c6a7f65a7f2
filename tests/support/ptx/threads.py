"""What each thread does alone: it computes, loads, stores and fences."""

import numpy as np

from support.ptx.arithmetic import TYPES, flushed, meaning
from support.ptx.faults import unknown
from support.ptx.memory import WINDOWS

_UPDATES = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "exch": lambda old, new: new,
    "inc": lambda old, last: np.where(old >= last, 0, old + 1),
}


def compute(group, step):
    try:
        kinds, function = meaning(step.name, step.suffixes)
    except (KeyError, IndexError):
        raise unknown() from None
    result, *sources = step.operands
    if len(sources) > len(kinds):
        raise unknown()
    group.registers.set(result, function(*map(group.registers.get, sources, kinds)))


def mov(group, step):
    registers, (result, source) = group.registers, step.operands
    if parts := next((x for x in step.operands if isinstance(x, list)), None):
        whole = step.suffixes[-1]
        part = f"b{int(whole[1:]) // len(parts)}"
        old, new = (part, whole) if parts is source else (whole, part)
        registers.scatter(result, new, registers.gather(source, old))
    elif registers.mask is None and registers.type_of(source):
        registers.rename(result, source)
    elif registers.in_flight(source):
        return group.active  # until the others are here too
    else:
        compute(group, step)
    return None


def cvta(group, step):
    (result, source), (*direction, space, kind) = step.operands, step.suffixes
    if kind != "u64" or (window := WINDOWS.get(space.removesuffix("::cluster"))) is None:
        raise unknown()
    group.registers.set(
        result, group.registers.get(source, "s64") + (-window if direction else window)
    )


def _size_bytes(operand, kind):
    return TYPES[kind].itemsize * (len(operand) if isinstance(operand, list) else 1)


def ld(group, step):
    (result, address, *_), kind = step.operands, step.suffixes[-1]
    memory, addresses = group.place(step, address)
    rows = np.zeros((group.threads, _size_bytes(result, kind)), np.uint8)
    rows[group.active] = memory.read(addresses, rows.shape[1])
    group.registers.scatter(result, kind, rows)


def st(group, step):
    address, source, *_ = step.operands
    rows = group.registers.gather(source, step.suffixes[-1])[group.active]
    group.write(*group.place(step, address), rows, group.active)


def atom(group, step):
    """Also `red`, which has no result. Threads that name one address take turns."""
    result, address, source, *_ = step.operands if step.name == "atom" else (None, *step.operands)
    kind = next(x for x in step.suffixes if x in TYPES)
    update = next((_UPDATES[x] for x in step.suffixes if x in _UPDATES), None)
    if not update or kind.endswith("x2"):
        raise unknown()
    memory, addresses = group.place(step, address, everyone=True)
    flush = flushed if kind == "f32" and memory is not group.shared else np.asarray
    given = group.registers.gather(source, kind).view(TYPES[kind])
    old, left = np.zeros_like(given), np.flatnonzero(group.active)
    while left.size:
        firsts = np.unique(addresses[left], return_index=True)[1]
        turn, left = left[firsts], np.delete(left, firsts)
        old[turn] = memory.read(addresses[turn], _size_bytes(source, kind)).view(TYPES[kind])
        new = flush(update(flush(old[turn]), flush(given[turn])))
        group.write(memory, addresses[turn], new.view(np.uint8), turn)
    if result:
        group.registers.scatter(result, kind, old)


def fence(group, step):
    """Ordinary accesses take effect at once here, so only the fence between proxies matters."""
    match step.suffixes:
        case ("proxy", "async") | ("proxy", "async", "shared" | "shared::cluster"):
            group.ordering.fence(group.warps())
        case ("proxy", "async", "global") | ("mbarrier_init", "release", "cluster"):
            pass
        case modes if not {*modes} <= {"sc", "acq_rel", "cta", "cluster", "gl", "gpu", "sys"}:
            raise unknown()


def prefetch(group, step):
    """A hint. A tensor map's address is checked all the same."""
    if "tensormap" in step.suffixes:
        memory, addresses = group.place(step, step.operands[0])
        memory.read(addresses, 64)
