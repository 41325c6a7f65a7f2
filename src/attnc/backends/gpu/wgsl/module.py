"""Print a GPU's lane IR as one WGSL module, with an entry point for each kernel.

`wgsl_abi` says how to call it.
"""

from __future__ import annotations

from attnc.backends import abi
from attnc.backends.gpu.wgsl import wgsl_abi
from attnc.backends.gpu.wgsl.arithmetic import Scalar
from attnc.backends.gpu.wgsl.library import library_for
from attnc.backends.gpu.wgsl.memory import Memory
from attnc.backends.gpu.wgsl.widths import paired_values
from attnc.backends.gpu.wgsl.writer import KernelWriter
from attnc.backends.targets.gpu import Gpu
from attnc.ir.nodes import Block, Kernel, Program, Tensor
from attnc.ir.prune import live


def wgsl(program: Program, target: Gpu) -> str:
    memory = Memory(program, target.most_bindings)
    kernels = "\n\n".join(_entry(program, kernel, memory, target) for kernel in program.kernels)
    uses_f16 = any(variable.scalar == "f16" for variable in memory.variables.values())
    variables = [
        f"@group(0) @binding({wgsl_abi.PARAMETERS_BINDING}) var<uniform> parameters: Parameters;",
        f"@group(0) @binding({wgsl_abi.STATUS_BINDING}) "
        "var<storage, read_write> status: atomic<u32>;",
        *memory.declarations,
    ]
    parts = [
        *(["enable f16;"] if uses_f16 else []),
        "alias pair = vec2<u32>; // a 64-bit integer, lower word first",
        _parameters(abi.gpu_signature(program)),
        "\n".join(variables),
        *library_for(kernels),
        kernels,
    ]
    return "\n\n".join(parts) + "\n"


def _parameters(signature: abi.Signature) -> str:
    names = []
    for name, rank in signature.tensors:
        names += [f"{name}_address", *(f"{name}_stride{dim}" for dim in range(rank))]
    names += [f"{name}_value" for name, _ in signature.scalars]
    return "\n".join(["struct Parameters {", *(f"  {name}: pair," for name in names), "}"])


def _entry(program: Program, kernel: Kernel, memory: Memory, target: Gpu) -> str:
    used = {x for op in kernel.body.ops for x in op.uses()}
    prelude = live(Block((), program.prelude.ops, ()), used)
    writer = KernelWriter(memory, paired_values(prelude, kernel.body))
    writer.values[kernel.body.arguments[0]] = [Scalar("item", "i32")]
    memories = [op.attrs.get("memory") for op in (*prelude.walk(), *kernel.body.walk())]
    writer.find(dict.fromkeys(x.name for x in memories if isinstance(x, Tensor)))
    writer.block(prelude)
    writer.block(kernel.body)
    inputs = {
        "group: vec3<u32>": "workgroup_id",
        "groups: vec3<u32>": "num_workgroups",
        "thread: u32": "local_invocation_index",
    }
    checks = [
        "  // A dispatch is one row of workgroups, so this makes two turns unless loops are cut.",
        "  var turns = 0u;",
        "  while turns <= groups.y { turns++; }",
        f"  if turns < 2u {{ atomicOr(&status, {wgsl_abi.LOOPS_CUT_SHORT}u); }}",
    ]
    if any(op.name == "exchange" for op in kernel.body.walk()):
        inputs |= {"lanes: u32": "subgroup_size", "lane: u32": "subgroup_invocation_id"}
        checks += [
            f"  if lanes < {target.lanes}u || (lane ^ thread) % {target.lanes}u != 0u {{",
            f"    atomicOr(&status, {wgsl_abi.OTHER_SUBGROUPS}u);",
            "  }",
        ]
    return "\n".join(
        [
            f"@compute @workgroup_size({kernel.threads})",
            f"fn {abi.gpu_symbol(kernel.name)}(",
            *(f"  @builtin({builtin}) {name}," for name, builtin in inputs.items()),
            ") {",
            f"  let item = i32(parameters.{abi.FIRST_ITEM}_value.x + group.x);",
            *writer.lines,
            *checks,
            "}",
        ]
    )
