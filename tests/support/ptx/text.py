"""Read PTX into entries and instructions."""

import re
from typing import NamedTuple

_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?)^\{(.*?)^\}", re.DOTALL | re.MULTILINE)
_STATEMENT = re.compile(r"([$\w]+):|(?:@(!?)(%\w+)\s+)?([.a-z][\w.:]*)\s*([^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    operands: tuple  # each a name or a number as text, a list of those, or an Address
    guard: str | None
    negated: bool
    text: str


class Entry(NamedTuple):
    parameters: list[str]
    threads: int
    register_types: dict[str, str]  # by the letters that a register's name starts with
    instructions: list[Instruction]
    labels: dict[str, int]


def entries(text):
    found = _ENTRY.findall(re.sub(r"//.*", "", text))
    return {name: _entry(*parts) for name, *parts in found}


def _entry(parameters, directives, body):
    threads = int(re.search(r"\.reqntid (\d+)", directives)[1])
    entry = Entry(re.findall(r"\.param \.[uf]64 .*?(\w+),?\n", parameters), threads, {}, [], {})
    for statement in _STATEMENT.finditer(body):
        label, negated, guard, opcode, operands = statement.groups()
        if label:
            entry.labels[label] = len(entry.instructions)
        elif opcode == ".reg":
            kind, name = re.match(r"\.(\w+)\s+(%?[a-z_]+)", operands).groups()
            entry.register_types[name] = kind
        elif opcode != ".pragma":
            name, *suffixes = opcode.split(".")
            parsed = tuple(map(_operand, _OPERAND.findall(operands)))
            text = " ".join(statement[0].split())
            entry.instructions.append(
                Instruction(name, tuple(suffixes), parsed, guard, bool(negated), text)
            )
    return entry


def _operand(text):
    if text[0] == "{":
        return text[1:-1].replace(",", " ").split()
    if text[0] == "[":
        base, _, offset = text[1:-1].strip().partition("+")
        return Address(base, int(offset or 0))
    return text
