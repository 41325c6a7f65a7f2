"""NVIDIA's machine code for a kernel, and the instructions of its main loop."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from attnc.backends.gpu.emit import ptxas
from attnc.backends.toolkits import programs
from support.tools import needed

_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@!?U?P\w+\s+)?(\S+)\s*(.*?)\s*;")
_TARGET = re.compile(r"`\((\.L_x_\d+)\)")


class Instruction(NamedTuple):
    name: str  # with its suffixes
    operands: str
    is_conditional: bool
    target: int | None  # of a branch

    @property
    def is_product(self):
        return self.name.startswith(("HMMA", "HGMMA"))

    @property
    def is_wide_load(self):
        return self.name.startswith("LDG") and ".128" in self.name


def disassemble(ptx, chip, symbol):
    assembler = needed("ptxas", ptxas.find())
    reader = needed("nvdisasm", next(iter(programs("nvdisasm")), None))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx)
        options = [f"--gpu-name={chip}", f"--entry={symbol}", "--output-file=kernel.cubin"]
        subprocess.run([assembler, *options, "kernel.ptx"], cwd=folder, check=True)
        text = subprocess.check_output([reader, "-c", "kernel.cubin"], cwd=folder, text=True)
    labels, found = {}, []
    for line in text.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(found)
        elif match := _INSTRUCTION.match(line):
            found.append(match.groups())
    return [_instruction(*each, labels) for each in found]


def _instruction(guard, name, operands, labels):
    target = _TARGET.search(operands) if name.startswith("BRA") else None
    is_conditional = bool(guard or (target and "," in operands))
    return Instruction(name, operands, is_conditional, target and labels[target[1]])


def main_trip(code):
    """The shortest way round the loop with most products that does all its products and loads."""
    heads = {x.target for at, x in enumerate(code) if x.target is not None and x.target <= at}
    return max((_trip(code, head) for head in sorted(heads)), key=_merit)


def _merit(path):
    return sum(x.is_product for x in path), sum(x.is_wide_load for x in path), -len(path)


def _trip(code, head):
    """Other loops are gone through once. ptxas moves blocks about, so not all jumps back loop."""
    order, seen, stack = [], {head}, [(head, iter(_following(code, head)))]
    while stack:
        at = next((x for x in stack[-1][1] if x not in seen), None)
        if at is None:
            order.append(stack.pop()[0])
        else:
            seen.add(at)
            stack.append((at, iter(_following(code, at))))
    best = {}  # by instruction: the merit of the way from there to the head, and its next step
    for at in order:
        ways = [((0, 0, 0), None) for x in _following(code, at) if x == head]
        ways += [(best[x][0], x) for x in _following(code, at) if x != head and x in best]
        if ways:
            merit, step = max(ways, key=lambda x: x[0])
            best[at] = tuple(map(sum, zip(merit, _merit([code[at]]), strict=True))), step
    path, at = [], head if head in best else None
    while at is not None:
        path.append(code[at])
        at = best[at][1]
    return path


def _following(code, at):
    x = code[at]
    leaves = x.target is not None or x.name.startswith(("EXIT", "RET"))
    goes_on = (x.is_conditional or not leaves) and at + 1 < len(code)
    return [at + 1] * goes_on + [x.target] * (x.target is not None)
