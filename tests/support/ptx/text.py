"""Read PTX into entries and instructions."""

import re
from collections import ChainMap
from functools import lru_cache
from typing import NamedTuple

from support.ptx.faults import unknown

_NOISE = re.compile(r"//.*|/\*[\s\S]*?\*/|\.loc\s.*")
_ENTRY = re.compile(r"\.entry ([$\w]+)\s*\(([^)]*)\)([^{]*)")
_PARAMETER = re.compile(r"\.param\s+(?:\.align (\d+)\s+)?\.[a-z](\d+).*\s([$\w]+)(?:\[(\d+)\])?")
_SHARED = re.compile(r"\.extern \.shared \.align (\d+) \.\w+ ([$\w]+)\[\]")
_STATEMENT = re.compile(
    r"\s*(?:([{}])|([$\w]+)\s*:(?!:)|(?:@(!?)([%$\w]+)\s+)?(\.\w+|[a-z][\w.:]*)\s*([^;]*);)"
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_NAME = re.compile(r"(?<![%$\w])[%$a-zA-Z_][$\w]*")


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple[str, ...] = ()  # in the tensor whose map lies there


class Parameter(NamedTuple):
    offset_bytes: int
    size_bytes: int


class Instruction(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    operands: tuple  # each a name or a number as text, a list of those, or an Address
    guard: str | None  # a predicate, perhaps after "!"
    text: str


class Entry(NamedTuple):
    parameters: dict[str, Parameter]
    threads: int
    limits: dict[str, int]  # directives such as .maxnreg
    shared_alignments: dict[str, int]  # of each name for dynamic shared memory
    register_types: dict[str, str]
    instructions: list[Instruction]
    labels: dict[str, int]
    jump_tables: dict[str, list[str]]


@lru_cache(maxsize=16)
def entries(text):
    text, found = _NOISE.sub("", text), {}
    shared = {name: int(alignment) for alignment, name in _SHARED.findall(text)}
    for header in _ENTRY.finditer(text):
        name, parameters, directives = header.groups()
        limits = {key: int(n) for key, n in re.findall(r"\.(\w+)\s+(\d+)", directives)}
        threads = limits.get("reqntid") or limits["maxntid"]
        found[name] = Entry(_laid_out(parameters), threads, limits, shared, {}, [], {}, {})
        _read_body(found[name], text, header.end())
    return found


def _laid_out(declarations):
    parameters, end = {}, 0
    for declaration in filter(str.strip, declarations.split(",")):
        alignment, bits, name, count = _PARAMETER.search(declaration).groups()
        start, size = end + -end % int(alignment or int(bits) // 8), int(bits) // 8
        parameters[name] = Parameter(start, size * int(count or 1))
        end = sum(parameters[name])
    return parameters


def _read_body(entry, text, at):
    """What an inner scope declares gets a suffix, so that every name is unique in the entry."""
    scope, suffixes, statements, label = ChainMap(), [], [], None
    while True:
        if not (statement := _STATEMENT.match(text, at)):
            raise unknown(f"the syntax of `{text[at : at + 60].strip()}`")
        at, (brace, new_label, _, _, opcode, operands) = statement.end(), statement.groups()
        if brace == "{":
            scope = scope.new_child()
            suffixes.append(f"${at}" if suffixes else "")
        elif brace:
            scope = scope.parents
            suffixes.pop()
            if not suffixes:
                break
        elif new_label:
            label = scope[new_label] = new_label + suffixes[-1]
            entry.labels[label] = len(statements)
        elif opcode == ".reg":
            kind, names = operands.split(None, 1)
            for name in _declared(names):
                scope[name] = name + suffixes[-1]
                entry.register_types[name + suffixes[-1]] = kind[1:]
        elif opcode == ".branchtargets":
            entry.jump_tables[label] = _NAME.findall(operands)
        elif opcode != ".pragma":
            statements.append((statement, scope if suffixes[-1] else None))
    # Only now, since a branch may come before its label.
    entry.instructions.extend(_instruction(*each) for each in statements)


def _declared(names):
    for name, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", names):
        yield from (f"{name}{n}" for n in range(int(count))) if count else [name]


def _instruction(statement, scope):
    _, _, negated, guard, opcode, operands = statement.groups()
    if scope:
        operands = _NAME.sub(lambda name: scope.get(name[0], name[0]), operands)
        guard = scope.get(guard, guard)
    name, *suffixes = opcode.replace("shared::cta", "shared").split(".")
    parsed = tuple(map(_operand, _OPERAND.findall(re.sub(r"\s*\|\s*", "|", operands))))
    text = " ".join(statement[0].split())
    return Instruction(name or opcode, tuple(suffixes), parsed, guard and negated + guard, text)


def _operand(text):
    if text[0] == "{":
        return text[1:-1].replace(",", " ").split()
    if text[0] == "[":
        address, *coordinates = re.sub(r"[\s{}]", "", text[1:-1]).split(",")
        base, _, offset = address.partition("+")
        return Address(base, int(offset or "0", 0), tuple(coordinates))
    return text
