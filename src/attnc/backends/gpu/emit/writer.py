"""Write one kernel of GPU lane IR as LLVM text: the part that AMD and NVIDIA have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from attnc.backends import abi
from attnc.backends.llvm.writer import FunctionWriter, type_name, type_of
from attnc.backends.targets.gpu import Gpu
from attnc.ir.dtypes import BF16, F32
from attnc.ir.nodes import Kernel, Op, Program, Shared, Tensor, Value
from attnc.ir.prune import live

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
Typed = tuple[str, str]  # a type and a value


def words_type(count: int) -> str:
    return "i32" if count == 1 else f"<{count} x i32>"


class GpuWriter(FunctionWriter):
    """The operation `x` of `ir/gpu_ops.py` is written by the method `write_x`."""

    triple: ClassVar[str]
    models: ClassVar[tuple[str, str]]  # LLVM's, of relocation and of code
    llvm_options: ClassVar[tuple[str, ...]] = ()
    convention: ClassVar[str]
    thread_intrinsic: ClassVar[str]
    workgroup_intrinsic: ClassVar[str]
    exp2_intrinsic: ClassVar[str]
    reciprocal_intrinsic: ClassVar[str]

    def __init__(
        self, declarations: dict[str, None], program: Program, kernel: Kernel, target: Gpu
    ) -> None:
        super().__init__(declarations, abi.gpu_signature(program))
        self.program, self.kernel, self.target = program, kernel, target

    @abstractmethod
    def attributes(self) -> str:
        """What the back end must know of the kernel, such as the size of its workgroups."""

    @abstractmethod
    def arena(self) -> str:
        """Declare the kernel's shared memory, and give its name."""

    @abstractmethod
    def get_global_where(self, op: Op, pointer: Typed, where: str) -> str:
        """A tensor's elements, or zeros, without a branch: that would end the run of loads."""

    @abstractmethod
    def add_atomically(self, value: str, pointer: str) -> None:
        """To a tensor's element. Both come with their types."""

    @abstractmethod
    def in_any_lane(self, condition: str) -> str:
        """Whether it holds anywhere in this subgroup."""

    def function(self) -> str:
        used = set[Value]()
        body = live(self.kernel.body, used)
        workgroup = self.assign(f"zext i32 {self.call('i32', self.workgroup_intrinsic, [])} to i64")
        first = self._parameter(abi.FIRST_ITEM)
        self.names[body.arguments[0]] = self.assign(f"add nuw nsw i64 {first}, {workgroup}")
        self.block(live(replace(self.program.prelude, yields=()), used))
        self.block(body)
        self.line("ret void")
        name, parameters = abi.gpu_symbol(self.kernel.name), ", ".join(self._parameters())
        attributes = f"convergent nounwind {self.attributes()}"
        header = f"define {self.convention} void @{name}({parameters}) {attributes} {{"
        return "\n".join([header, *self.lines, "}"])

    def _parameter(self, name: str, word: int = 0) -> str:
        return f"%word{self.words[name] + word}"

    def _parameters(self) -> list[str]:
        parameters = []
        for tensor in (*self.program.tensors, *self.program.workspaces):
            access = "noalias" if tensor.written else "noalias readonly"
            parameters.append(f"{GLOBAL} {access} {self._parameter(tensor.name)}")
            parameters += [f"i64 {self._parameter(tensor.name, 1 + d)}" for d in range(tensor.rank)]
        for name, is_float in abi.gpu_signature(self.program).scalars:
            parameters.append(f"{'double' if is_float else 'i64'} {self._parameter(name)}")
        return parameters

    def machine_op(self, op: Op) -> str | None:
        write: Callable[[Op], str | None] = getattr(self, f"write_{op.name}")
        return write(op)

    # Parameters.

    def number(self, kind: str, position: int) -> str:
        return f"%word{position}"

    def write_present(self, op: Op) -> str:
        return self.assign(f"icmp ne {GLOBAL} {self._parameter(op.attrs['tensor'].name)}, null")

    def write_address(self, op: Op) -> str:
        return self.assign(f"ptrtoint {GLOBAL} {self._parameter(op.attrs['tensor'].name)} to i64")

    def write_thread(self, op: Op) -> str:
        self.declarations[f"declare i32 @{self.thread_intrinsic}()"] = None
        known = f"range(i32 0, {self.kernel.threads})"
        return self.assign(f"call {known} i32 @{self.thread_intrinsic}()")

    # Values.

    def write_quick_exp2(self, op: Op) -> str:
        return self.call("float", self.exp2_intrinsic, [self.typed(op.operands[0])])

    def write_quick_reciprocal(self, op: Op) -> str:
        return self.call("float", self.reciprocal_intrinsic, [self.typed(op.operands[0])])

    def write_pack(self, op: Op) -> str:
        elements = [name for part in op.operands for name in self.elements(self.typed(part))]
        return self.vector(type_name(op.results[0].dtype), elements)

    def write_rescale(self, op: Op) -> str:
        sums, factors = (self.elements(self.typed(x)) for x in op.operands)
        changes, width = "false", len(sums) // len(factors)
        for factor in factors:
            changes = self.assign(
                f"or i1 {changes}, {self.assign(f'fcmp une float {factor}, 1.0')}"
            )

        def scaled() -> list[str]:
            return [
                self.assign(f"fmul float {x}, {factors[n // width]}") for n, x in enumerate(sums)
            ]

        names = self.choose(self.in_any_lane(changes), ["float"] * len(sums), scaled, lambda: sums)
        return self.vector("float", names)

    def cast(self, op: Op) -> str:
        (value,), (result,) = op.operands, op.results
        if op.name == "bitcast" or BF16 not in (value.dtype, result.dtype):
            return super().cast(op)
        wide = type_name(F32, value.lanes)
        brain = wide.replace("float", "bfloat")
        if value.dtype is BF16:
            name = self.assign(f"fpext {brain} {self.bits(self.typed(value), brain)} to {wide}")
            return self.converted((wide, name), F32, result)
        assert value.dtype is F32, "only f32 is rounded to bf16"
        rounded = self.assign(f"fptrunc {wide} {self.use(value)} to {brain}")
        return self.bits((brain, rounded), type_of(result))

    def elements(self, value: Typed) -> list[str]:
        kind, name = value
        if not kind.startswith("<"):
            return [name]
        count = int(kind[1:].split()[0])
        return [self.assign(f"extractelement {kind} {name}, i32 {i}") for i in range(count)]

    def vector(self, element: str, names: Sequence[str]) -> str:
        if len(names) == 1:
            return names[0]
        kind, whole = f"<{len(names)} x {element}>", "poison"
        for position, name in enumerate(names):
            whole = self.assign(f"insertelement {kind} {whole}, {element} {name}, i32 {position}")
        return whole

    # Memory.

    def pointer(self, memory: Tensor | Shared, offset: str) -> Typed:
        """Never `inbounds`: an access that is switched off may point anywhere."""
        if isinstance(memory, Tensor):
            base = self._parameter(memory.name)
            return GLOBAL, self.assign(f"getelementptr i8, {GLOBAL} {base}, i64 {offset}")
        at = self.kernel.offsets_bytes[memory]
        start = f"getelementptr (i8, {SHARED} {self.arena()}, i32 {at})"
        return SHARED, self.assign(f"getelementptr i8, {SHARED} {start}, i32 {offset}")

    def load(self, result: Value, pointer: Typed) -> str:
        return self.assign(
            f"load {type_of(result)}, {' '.join(pointer)}, align {result.size_bytes}"
        )

    def write_get(self, op: Op) -> str:
        (offset, where), (result,), memory = op.operands, op.results, op.attrs["memory"]
        if where.constant:
            return self.load(result, self.pointer(memory, self.use(offset)))
        condition = self.use(where)
        if isinstance(memory, Tensor):
            return self.get_global_where(op, self.pointer(memory, self.use(offset)), condition)
        # Reading the start of the buffer in vain is cheaper than a branch.
        safe = self.assign(f"select i1 {condition}, i32 {self.use(offset)}, i32 0")
        loaded, kind = self.load(result, self.pointer(memory, safe)), type_of(result)
        return self.assign(f"select i1 {condition}, {kind} {loaded}, {kind} zeroinitializer")

    def write_put(self, op: Op) -> None:
        value, offset, where = op.operands

        def store() -> list[str]:
            pointer = " ".join(self.pointer(op.attrs["memory"], self.use(offset)))
            typed = " ".join(self.typed(value))
            if "adds" in op.attrs:
                self.add_atomically(typed, pointer)
            else:
                self.line(f"store {typed}, {pointer}, align {value.size_bytes}")
            return []

        if where.constant:
            store()
        else:
            self.choose(self.use(where), [], store, list)
