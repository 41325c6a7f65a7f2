"""Fill the argument block and run a short program on the calling thread, in one call.

Through `struct` and ctypes the same steps take twice as long as a step of decoding with few keys.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache

from attnc.backends import abi
from attnc.runtime.builtin import builtin
from attnc.runtime.jit import Executable

# The scratch memory holds the block, the arena and the workspace. The facts are four words, and
# then `struct`'s letter for each word after the header.
_TEXT = f"""\
%Facts = type <{{ptr, ptr, i64, i64, [0 x i8]}}>

define ptr @launch(ptr %self, ptr %arguments, i64 %count) {{
start:
  %second = getelementptr ptr, ptr %arguments, i64 1
  %third = getelementptr ptr, ptr %arguments, i64 2
  %fourth = getelementptr ptr, ptr %arguments, i64 3
  %facts.object = load ptr, ptr %arguments
  %words = load ptr, ptr %second
  %block.object = load ptr, ptr %third
  %room.object = load ptr, ptr %fourth
  %facts = call ptr @PyBytes_AsString(ptr %facts.object)
  %block = call ptr @PyLong_AsVoidPtr(ptr %block.object)
  %room = call i64 @PyLong_AsLongLong(ptr %room.object)
  %length = call i64 @PyTuple_Size(ptr %words)
  %known = load %Facts, ptr %facts, align 1
  %entry = extractvalue %Facts %known, 0
  %measure = extractvalue %Facts %known, 1
  %arena_start = extractvalue %Facts %known, 2
  %workspace_start = extractvalue %Facts %known, 3
  %holds_block = icmp sle i64 %workspace_start, %room
  br i1 %holds_block, label %look, label %leave
look:
  %at = phi i64 [0, %start], [%next, %integer], [%next, %real]
  %has_more = icmp slt i64 %at, %length
  br i1 %has_more, label %word, label %filled
word:
  %object = call ptr @PyTuple_GetItem(ptr %words, i64 %at)
  %place = getelementptr [{abi.HEADER_WORDS} x i64], ptr %block, i64 1, i64 %at
  %letter.at = getelementptr %Facts, ptr %facts, i64 0, i32 4, i64 %at
  %letter = load i8, ptr %letter.at
  %next = add i64 %at, 1
  %is_real = icmp eq i8 %letter, {ord("d")}
  br i1 %is_real, label %real, label %integer
real:
  %fraction = call double @PyFloat_AsDouble(ptr %object)
  store double %fraction, ptr %place
  br label %look
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %object)
  store i64 %whole, ptr %place
  br label %look
filled:
  %error = call ptr @PyErr_Occurred()
  %is_sound = icmp eq ptr %error, null
  br i1 %is_sound, label %size, label %fail
size:
  %arena = getelementptr i8, ptr %block, i64 %arena_start
  %workspace = getelementptr i8, ptr %block, i64 %workspace_start
  %arena.word = getelementptr i64, ptr %block, i64 {abi.ARENAS}
  %workspace.word = getelementptr i64, ptr %block, i64 {abi.WORKSPACE}
  store <{abi.HEADER_WORDS} x i64> zeroinitializer, ptr %block, align 8
  store ptr %arena, ptr %arena.word
  store ptr %workspace, ptr %workspace.word
  %workspace_bytes = call i64 %measure(ptr %block)
  %needed = add i64 %workspace_start, %workspace_bytes
  %fits = icmp sle i64 %needed, %room
  br i1 %fits, label %run, label %leave
run:
  %state = call ptr @PyEval_SaveThread()
  call void %entry(i64 0, i64 0, ptr %block)
  call void @PyEval_RestoreThread(ptr %state)
  br label %leave
leave:
  %wanted = phi i64 [%workspace_start, %start], [%needed, %size], [0, %run]
  %result = call ptr @PyLong_FromLongLong(i64 %wanted)
  ret ptr %result
fail:
  ret ptr null
}}

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyErr_Occurred()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)
"""


def facts_of(executable: Executable) -> bytes:
    signature = executable.signature
    letters = signature.letters.encode()
    arena_start = _whole_lines(8 * (signature.header_words + len(letters)))
    places = arena_start, arena_start + _whole_lines(executable.arena_bytes)
    return struct.pack("=4Q", executable.address, executable.workspace_address, *places) + letters


def _whole_lines(size_bytes: int) -> int:
    return -(-size_bytes // 64) * 64


@cache
def launcher() -> Callable[[bytes, tuple[float, ...], int, int], int]:
    """From the facts, the words and the scratch's address and size: zero, or the size it needs."""
    return builtin("launch", _TEXT)
