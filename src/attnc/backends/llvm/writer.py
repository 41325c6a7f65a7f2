"""Write the arithmetic and control flow of lane IR as LLVM text.

Nothing here knows a machine. A subclass says where parameters come from and how memory is
reached. No fast-math flag is ever set: masking needs both infinity and NaN.
"""

from __future__ import annotations

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from attnc.backends.abi import Signature
from attnc.ir.dtypes import BF16, BOOL, F16, F32, F64, I16, DType
from attnc.ir.nodes import Block, Op, Value

_FLOAT_TYPES = {F16: "half", F32: "float", F64: "double"}
_INSTRUCTIONS = {  # for floats, signed integers, and unsigned integers or booleans
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    **{"fma": "fmuladd", "sqrt": "sqrt", "floor": "floor", "abs": "fabs"},
    **{"fmax": "maxnum", "fmin": "minnum"},
}


def type_name(dtype: DType, lanes: int = 1) -> str:
    element = "i1" if dtype is BOOL else _FLOAT_TYPES.get(dtype) or f"i{8 * dtype.size_bytes}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_of(value: Value) -> str:
    return type_name(value.dtype, value.lanes)


def type_suffix(dtype: DType, lanes: int) -> str:
    """A type as it is spelled in the name of an intrinsic."""
    element = f"{'f' if dtype.is_float else 'i'}{8 * dtype.size_bytes}"
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(number: float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    if dtype is BF16:  # held as its bits, which no back end is tempted to widen
        return literal(np.array(number, dtype.numpy).view(np.int16).item(), I16)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", dtype.numpy.type(number)).hex().upper()
    half = 1 << (8 * dtype.size_bytes - 1)
    return str((int(number) + half) % (2 * half) - half)


def vector_literal(numbers: Iterable[int], element: str = "i32") -> str:
    return "<" + ", ".join(f"{element} {number}" for number in numbers) + ">"


class FunctionWriter(ABC):
    """Writes the body of one function. What that needs declared is added to `declarations`."""

    def __init__(self, declarations: dict[str, None], signature: Signature) -> None:
        self.words = signature.words
        self.lines = ["entry:"]
        self.declarations = declarations
        self.names: dict[Value, str] = {}
        self._label = "entry"
        self._count = 0

    @abstractmethod
    def machine_op(self, op: Op) -> str | None:
        """Write an operation that this class does not know, and give the name of its result."""

    @abstractmethod
    def number(self, kind: str, position: int) -> str:
        """The word at `position` of the arguments."""

    def loop_hint(self) -> str:
        """Metadata for the branch that repeats a loop."""
        return ""

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def assign(self, text: str) -> str:
        name = self.fresh()
        self.line(f"{name} = {text}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._label = label

    def call(self, result: str, function: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Call an intrinsic. Each argument is a type and a value."""
        types = ", ".join(kind for kind, _ in arguments)
        self.declarations[f"declare {result} @{function}({types})"] = None
        text = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.assign(text)
        self.line(text)
        return ""

    def use(self, value: Value, lanes: int = 1) -> str:
        """The name of `value`, spread over `lanes` if it is a scalar."""
        spread = lanes > value.lanes
        if value.constant is not None:
            text = literal(value.constant, value.dtype)
            return f"splat ({type_name(value.dtype)} {text})" if spread else text
        return self.spread(self.names[value], value.dtype, lanes) if spread else self.names[value]

    def typed(self, value: Value, lanes: int = 1) -> tuple[str, str]:
        return type_name(value.dtype, max(lanes, value.lanes)), self.use(value, lanes)

    def spread(self, name: str, dtype: DType, lanes: int) -> str:
        vector = type_name(dtype, lanes)
        first = self.assign(f"insertelement {vector} poison, {type_name(dtype)} {name}, i32 0")
        zeros = f"<{lanes} x i32> zeroinitializer"
        return self.assign(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def block(self, block: Block) -> list[str]:
        """Write the block's operations, and give the names of what it yields."""
        for op in block.ops:
            if op.blocks:
                names = self._loop(op) if op.name == "for" else self.branch(op)
                self.names.update(zip(op.results, names, strict=True))
            elif op.name != "const" and (name := self._operation(op)):
                self.names[op.results[0]] = name
        return [self.use(value) for value in block.yields]

    def choose(
        self, condition: str, types: Sequence[str], *arms: Callable[[], list[str]]
    ) -> list[str]:
        """Branch to the first arm or the second, and join what they give."""
        labels, join = [self.fresh("arm"), self.fresh("arm")], self.fresh("join")
        self.line(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        ends = []
        for label, arm in zip(labels, arms, strict=True):
            self.start(label)
            ends.append((arm(), self._label))
            self.line(f"br label %{join}")
        self.start(join)
        return self._phis(types, ends)

    def _phis(
        self, types: Sequence[str], sources: Sequence[tuple[Sequence[str], str]]
    ) -> list[str]:
        return [self.assign(_phi(kind, i, sources)) for i, kind in enumerate(types)]

    def branch(self, op: Op) -> list[str]:
        types = [type_of(value) for value in op.results]
        arms = [functools.partial(self.block, block) for block in op.blocks]
        return self.choose(self.use(op.operands[0]), types, *arms)

    def _loop(self, op: Op) -> list[str]:
        (body,) = op.blocks
        start, stop, *initial = (self.use(value) for value in op.operands)
        types = [type_of(value) for value in body.arguments]
        head, after, before = self.fresh("loop"), self.fresh("after"), self._label
        entered = self.assign(f"icmp slt i64 {start}, {stop}")
        self.line(f"br i1 {entered}, label %{head}, label %{after}")
        self.start(head)
        arguments, position = [self.fresh() for _ in types], len(self.lines)
        self.names.update(zip(body.arguments, arguments, strict=True))
        updated = self.block(body)
        following = self.assign(f"add nsw i64 {arguments[0]}, {op.attrs['step']}")
        again = self.assign(f"icmp slt i64 {following}, {stop}")
        self.line(f"br i1 {again}, label %{head}, label %{after}{self.loop_hint()}")
        sources = [([start, *initial], before), ([following, *updated], self._label)]
        self.lines[position:position] = [
            f"  {name} = {_phi(kind, i, sources)}"
            for i, (name, kind) in enumerate(zip(arguments, types, strict=True))
        ]
        self.start(after)
        return self._phis(types[1:], [(names[1:], label) for names, label in sources])

    def _operation(self, op: Op) -> str | None:
        match op.name:
            case "param" | "stride":
                return self.parameter(op)
            case "iota":
                return vector_literal(range(op.results[0].lanes), type_name(op.results[0].dtype))
            case "broadcast":
                return self.use(op.operands[0], op.results[0].lanes)
            case "shuffle":
                return self._shuffle(op)
            case "cast" | "bitcast":
                return self.cast(op)
            case "select":
                lanes = op.results[0].lanes
                arms = [
                    self.typed(op.operands[0]),
                    *(self.typed(x, lanes) for x in op.operands[1:]),
                ]
                return self.assign("select " + ", ".join(map(" ".join, arms)))
            case name if name in (*_INSTRUCTIONS, *_INTRINSICS, "min", "max", "neg", "not"):
                return self._arithmetic(op)
        return self.machine_op(op)

    def parameter(self, op: Op) -> str:
        if op.name == "stride":
            return self.number("i64", self.words[op.attrs["tensor"].name] + 1 + op.attrs["dim"])
        dtype = op.results[0].dtype
        word = self.number("double" if dtype.is_float else "i64", self.words[op.attrs["name"]])
        if dtype.size_bytes == 8:
            return word
        narrow = "fptrunc double" if dtype.is_float else "trunc i64"
        return self.assign(f"{narrow} {word} to {type_name(dtype)}")

    def _arithmetic(self, op: Op) -> str:
        dtype, lanes = op.operands[0].dtype, op.results[0].lanes
        kind = type_name(dtype, lanes)
        names = [self.use(value, lanes) for value in op.operands]
        column = 0 if dtype.is_float else 1 if dtype.kind == "int" else 2
        if op.name in _INSTRUCTIONS:
            return self.assign(f"{_INSTRUCTIONS[op.name][column]} {kind} {', '.join(names)}")
        if op.name in ("min", "max"):
            a, b = names
            ordered = f"{a}, {b}" if op.name == "min" else f"{b}, {a}"
            first = self.assign(f"{_INSTRUCTIONS['lt'][column]} {kind} {ordered}")
            return self.assign(f"select {type_name(BOOL, lanes)} {first}, {kind} {a}, {kind} {b}")
        if op.name == "neg":
            negate = f"fneg {kind}" if dtype.is_float else f"sub {kind} zeroinitializer,"
            return self.assign(f"{negate} {names[0]}")
        if op.name == "not":
            ones = literal(-1, dtype) if lanes == 1 else f"splat ({type_name(dtype)} -1)"
            return self.assign(f"xor {kind} {names[0]}, {ones}")
        arguments, suffix = [(kind, name) for name in names], type_suffix(dtype, lanes)
        if not dtype.is_float:
            return self.call(kind, f"llvm.abs.{suffix}", [*arguments, ("i1", "false")])
        return self.call(kind, f"llvm.{_INTRINSICS[op.name]}.{suffix}", arguments)

    def _shuffle(self, op: Op) -> str:
        picks = op.attrs["picks"]
        a, b = (" ".join(self.typed(value)) for value in op.operands)
        if len(picks) > 1:
            mask = f"<{len(picks)} x i32> {vector_literal(picks)}"
            return self.assign(f"shufflevector {a}, {b}, {mask}")
        second, lane = divmod(picks[0], op.operands[0].lanes)
        return self.assign(f"extractelement {b if second else a}, i32 {lane}")

    def cast(self, op: Op) -> str:
        (value,), (result,) = op.operands, op.results
        if op.name == "bitcast":
            return self.bits(self.typed(value), type_of(result))
        return self.converted(self.typed(value), value.dtype, result)

    def bits(self, value: tuple[str, str], kind: str) -> str:
        return value[1] if value[0] == kind else self.assign(f"bitcast {' '.join(value)} to {kind}")

    def converted(self, value: tuple[str, str], old: DType, result: Value) -> str:
        new, kind = result.dtype, type_of(result)
        if value[0] == kind:
            return value[1]
        if old.is_float and not new.is_float:
            suffix = f"{type_suffix(new, result.lanes)}.{type_suffix(old, result.lanes)}"
            name = "fptosi" if new.kind == "int" else "fptoui"
            return self.call(kind, f"llvm.{name}.sat.{suffix}", [value])
        grows = old is BOOL or old.size_bytes < new.size_bytes
        if old.is_float:
            instruction = "fpext" if grows else "fptrunc"
        elif new.is_float:
            instruction = "sitofp" if old.kind == "int" else "uitofp"
        else:
            instruction = ("sext" if old.kind == "int" else "zext") if grows else "trunc"
        return self.assign(f"{instruction} {' '.join(value)} to {kind}")


def _phi(kind: str, position: int, sources: Sequence[tuple[Sequence[str], str]]) -> str:
    return f"phi {kind} " + ", ".join(f"[{names[position]}, %{label}]" for names, label in sources)
