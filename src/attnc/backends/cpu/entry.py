"""The entry point that every thread calls: it claims items until none are left.

Items are numbered through all of a program's kernels. A thread that finds a kernel exhausted
waits until the items that others have claimed are done. It never waits for a thread to arrive,
so any number of threads, at any times, give the same result. It waits likewise before an item of a
later wave.

After STOP an item returns at its next `poll`, and counts as done. No other is begun: a thread
claims all that are left and counts them too, so those who wait go on in the usual way.
"""

from __future__ import annotations

from collections.abc import Sequence

from attnc.backends import abi
from attnc.backends.llvm.writer import vector_literal
from attnc.backends.targets.cpu import Cpu
from attnc.ir.nodes import Kernel

# Denormal numbers cost a hundred cycles each on some processors. These lines make the thread
# treat them as zero, and put the caller's settings back.
_FLUSH = {
    "x86_64": (
        """\
  %saved = alloca i32
  %wanted = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %saved)
  store i32 40896, ptr %wanted ; 0x9fc0: flush, round to nearest, trap on nothing
  call void @llvm.x86.sse.ldmxcsr(ptr %wanted)""",
        "  call void @llvm.x86.sse.ldmxcsr(ptr %saved)",
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
    ),
    "aarch64": (
        """\
  %saved = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 16777216) ; 1 << 24: flush""",
        "  call void @llvm.aarch64.set.fpcr(i64 %saved)",
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
    ),
}

# All eight tile registers get 16 rows of 64 bytes. Releasing them spares later switches of thread
# the saving of 8 KiB.
_PALETTE = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
_TILES = (
    "  call void @llvm.x86.ldtilecfg(ptr @palette)",
    "  call void @llvm.x86.tilerelease()",
    f"@palette = private constant <64 x i8> {vector_literal(_PALETTE, 'i8')}\n"
    "declare void @llvm.x86.ldtilecfg(ptr)\ndeclare void @llvm.x86.tilerelease()",
)

_ENTRY = """\
define void @{name}(i64 %thread, i64 %unused, ptr %block) #0 {{
start:
{flush}
  %claimed = getelementptr i64, ptr %block, i64 {abi.CLAIMED}
  %finished = getelementptr i64, ptr %block, i64 {abi.FINISHED}
  %stop = getelementptr i64, ptr %block, i64 {abi.STOP}
  %arenas.word = getelementptr i64, ptr %block, i64 {abi.ARENAS}
  %arenas = load ptr, ptr %arenas.word
  %stride.word = getelementptr i64, ptr %block, i64 {abi.ARENA_STRIDE}
  %stride = load i64, ptr %stride.word
  %offset = mul i64 %thread, %stride
  %arena = getelementptr i8, ptr %arenas, i64 %offset
  %ticket.0 = atomicrmw add ptr %claimed, i64 1 monotonic
  %first.0 = add i64 0, 0
  br label %begin.0
{kernels}
begin.{count}:
{restore}
  ret void
}}

define internal void @wait(ptr %block, i64 %goal) noinline #0 {{
start:
  %finished = getelementptr i64, ptr %block, i64 {abi.FINISHED}
  %relax.word = getelementptr i64, ptr %block, i64 {abi.RELAX}
  %relax = load ptr, ptr %relax.word
  %can_relax = icmp ne ptr %relax, null
  br label %look
look:
  %looks = phi i64 [0, %start], [%more, %again], [%more, %rest]
  %done = load atomic i64, ptr %finished acquire, align 8
  %reached = icmp sge i64 %done, %goal
  br i1 %reached, label %leave, label %again
again:
  %more = add i64 %looks, 1
  %tired = icmp sgt i64 %more, 20000
  %rests = and i1 %tired, %can_relax
  br i1 %rests, label %rest, label %look
rest:
  call void %relax()
  br label %look
leave:
  ret void
}}

declare i64 @llvm.usub.sat.i64(i64, i64)
{declarations}"""

_KERNEL = """\
begin.{k}:
  %items.{k} = call i64 @items{k}(ptr %block)
  %first.{next} = add i64 %first.{k}, %items.{k}
  br label %claim.{k}
claim.{k}:
  %ticket.{next} = phi i64 [%ticket.{k}, %begin.{k}], [%another.{k}, %next.{k}]
  %done.{k} = phi i64 [0, %begin.{k}], [%more.{k}, %next.{k}]
  %is_ours.{k} = icmp slt i64 %ticket.{next}, %first.{next}
  br i1 %is_ours.{k}, label %ask.{k}, label %end.{k}
ask.{k}:
  %stop.{k} = load atomic i64, ptr %stop monotonic, align 8
  %goes_on.{k} = icmp eq i64 %stop.{k}, 0
  br i1 %goes_on.{k}, label %work.{k}, label %give_up.{k}
work.{k}:
  %item.{k} = sub i64 %ticket.{next}, %first.{k}
{joining}
  call void @kernel{k}(ptr %block, ptr %arena, i64 %item.{k}, i64 %thread)
  br label %next.{k}
give_up.{k}:
  %taken.{k} = atomicrmw max ptr %claimed, i64 %first.{next} monotonic
  %left.{k} = call i64 @llvm.usub.sat.i64(i64 %first.{next}, i64 %taken.{k})
  br label %next.{k}
next.{k}:
  %skipped.{k} = phi i64 [0, %work.{k}], [%left.{k}, %give_up.{k}]
  %untold.{k} = phi i64 [{untold}, %work.{k}], [%done.{k}, %give_up.{k}]
  %others.{k} = add i64 %untold.{k}, %skipped.{k}
  %more.{k} = add i64 %others.{k}, 1
  %another.{k} = atomicrmw add ptr %claimed, i64 1 monotonic
  br label %claim.{k}
end.{k}:
  %before.{k} = atomicrmw add ptr %finished, i64 %done.{k} release
  call void @wait(ptr %block, i64 %first.{next})
  br label %begin.{next}"""

# A thread tells of the items that it has done, since others may be waiting for them too.
_JOIN_WAVE = """\
  %wave.{k} = call i64 @wave{k}(ptr %block)
  %ahead.{k} = urem i64 %item.{k}, %wave.{k}
  %earlier.{k} = sub i64 %ticket.{next}, %ahead.{k}
  %told.{k} = atomicrmw add ptr %finished, i64 %done.{k} release
  call void @wait(ptr %block, i64 %earlier.{k})"""


def _claiming(k: int, kernel: Kernel) -> str:
    if kernel.wave is None:
        return _KERNEL.format(k=k, next=k + 1, joining="", untold=f"%done.{k}")
    return _KERNEL.format(k=k, next=k + 1, joining=_JOIN_WAVE.format(k=k, next=k + 1), untold=0)


def entry_function(name: str, kernels: Sequence[Kernel], target: Cpu, *, uses_tiles: bool) -> str:
    settings = [_FLUSH.get(target.architecture, ("", "", "")), *[_TILES] * uses_tiles]
    flush, restore, declarations = map("\n".join, zip(*settings, strict=True))
    return _ENTRY.format(
        name=name,
        abi=abi,
        flush=flush,
        restore=restore,
        declarations=declarations,
        count=len(kernels),
        kernels="\n".join(_claiming(*each) for each in enumerate(kernels)),
    )
