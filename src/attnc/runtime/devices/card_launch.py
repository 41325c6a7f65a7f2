"""Fill a program's parameters and launch all its kernels on a card, in one call."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from attnc.runtime.builtin import builtin
from attnc.runtime.devices.driver import Driver

ELSEWHERE = -1  # another card is current, or none is


class Function(NamedTuple):
    handle: int
    threads: int
    dynamic_shared_bytes: int
    most_workgroups: int  # in one launch
    is_persistent: bool  # then one launch does all the items


# The facts are three words, a `Function` for each kernel, and `struct`'s letter for each word.
# The parameters lie on the stack, since the driver copies them as it launches.
_TEXT = f"""\
%Function = type <{{ptr, i64, i64, i64, i64}}>
%Facts = type <{{ptr, ptr, i64, [0 x %Function]}}>

define ptr @launch(ptr %self, ptr %arguments, i64 %count) {{
start:
  %given = load [5 x ptr], ptr %arguments
  %facts.object = extractvalue [5 x ptr] %given, 0
  %words = extractvalue [5 x ptr] %given, 1
  %maps = extractvalue [5 x ptr] %given, 2
  %counts = extractvalue [5 x ptr] %given, 3
  %stream.object = extractvalue [5 x ptr] %given, 4
  %facts = call ptr @PyBytes_AsString(ptr %facts.object)
  %known = load %Facts, ptr %facts, align 1
  %launch = extractvalue %Facts %known, 0
  %ask = extractvalue %Facts %known, 1
  %own = extractvalue %Facts %known, 2
  %current.at = alloca i64
  store i64 0, ptr %current.at
  %asked = call i32 %ask(ptr %current.at)
  %current = load i64, ptr %current.at
  %is_answered = icmp eq i32 %asked, 0
  %is_own = icmp eq i64 %current, %own
  %is_here = and i1 %is_answered, %is_own
  %objection = sub i32 {ELSEWHERE}, %asked
  br i1 %is_here, label %here, label %leave
here:
  %stream = call ptr @PyLong_AsVoidPtr(ptr %stream.object)
  %length = call i64 @PyTuple_Size(ptr %words)
  %boxes = call i64 @PyTuple_Size(ptr %maps)
  %kernels = call i64 @PyTuple_Size(ptr %counts)
  %letters = getelementptr %Facts, ptr %facts, i64 0, i32 3, i64 %kernels
  %with_rows = add i64 %length, %boxes
  %with_maps = add i64 %with_rows, %boxes
  %block = alloca i64, i64 %length
  %pointers = alloca ptr, i64 %with_maps
  %last = sub i64 %length, 1
  %first.at = getelementptr i64, ptr %block, i64 %last
  br label %look
look:
  %at = phi i64 [0, %here], [%next, %integer], [%next, %real]
  %has_words = icmp slt i64 %at, %length
  br i1 %has_words, label %word, label %filled
word:
  %object = call ptr @PyTuple_GetItem(ptr %words, i64 %at)
  %place = getelementptr i64, ptr %block, i64 %at
  call void @point(ptr %pointers, i64 %at, ptr %place)
  %letter.at = getelementptr i8, ptr %letters, i64 %at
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
  br i1 %is_sound, label %look.box, label %fail
look.box:
  %box = phi i64 [0, %filled], [%box.next, %map]
  %has_boxes = icmp slt i64 %box, %boxes
  br i1 %has_boxes, label %map, label %look.kernel
map:
  %encoded.object = call ptr @PyTuple_GetItem(ptr %maps, i64 %box)
  %encoded = call ptr @PyBytes_AsString(ptr %encoded.object)
  %map.at = getelementptr i64, ptr %encoded, i64 1
  %rows.number = add i64 %length, %box
  %map.number = add i64 %with_rows, %box
  call void @point(ptr %pointers, i64 %rows.number, ptr %encoded)
  call void @point(ptr %pointers, i64 %map.number, ptr %map.at)
  %box.next = add i64 %box, 1
  br label %look.box
look.kernel:
  %kernel = phi i64 [0, %look.box], [%kernel.next, %look.piece]
  %has_kernels = icmp slt i64 %kernel, %kernels
  br i1 %has_kernels, label %function, label %leave
function:
  %function.at = getelementptr %Facts, ptr %facts, i64 0, i32 3, i64 %kernel
  %fields = load %Function, ptr %function.at, align 1
  %handle = extractvalue %Function %fields, 0
  %threads.wide = extractvalue %Function %fields, 1
  %shared.wide = extractvalue %Function %fields, 2
  %most = extractvalue %Function %fields, 3
  %persists = extractvalue %Function %fields, 4
  %threads = trunc i64 %threads.wide to i32
  %shared = trunc i64 %shared.wide to i32
  %items.object = call ptr @PyTuple_GetItem(ptr %counts, i64 %kernel)
  %items = call i64 @PyLong_AsLongLong(ptr %items.object)
  %is_persistent = icmp ne i64 %persists, 0
  %step = select i1 %is_persistent, i64 %items, i64 %most
  %kernel.next = add i64 %kernel, 1
  br label %look.piece
look.piece:
  %first = phi i64 [0, %function], [%first.next, %piece]
  %left = sub i64 %items, %first
  %has_items = icmp sgt i64 %left, 0
  br i1 %has_items, label %piece, label %look.kernel
piece:
  store i64 %first, ptr %first.at
  %is_last = icmp slt i64 %left, %most
  %grid.wide = select i1 %is_last, i64 %left, i64 %most
  %grid = trunc i64 %grid.wide to i32
  %state = call ptr @PyEval_SaveThread()
  %launched = call i32 %launch(ptr %handle, i32 %grid, i32 1, i32 1, i32 %threads, i32 1, i32 1,
                               i32 %shared, ptr %stream, ptr %pointers, ptr null)
  call void @PyEval_RestoreThread(ptr %state)
  %first.next = add i64 %first, %step
  %is_queued = icmp eq i32 %launched, 0
  br i1 %is_queued, label %look.piece, label %leave
leave:
  %status = phi i32 [%objection, %start], [0, %look.kernel], [%launched, %piece]
  %status.wide = sext i32 %status to i64
  %result = call ptr @PyLong_FromLongLong(i64 %status.wide)
  ret ptr %result
fail:
  ret ptr null
}}

define internal void @point(ptr %pointers, i64 %number, ptr %parameter) {{
  %slot = getelementptr ptr, ptr %pointers, i64 %number
  store ptr %parameter, ptr %slot
  ret void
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


def facts_of(driver: Driver, number: int, functions: Sequence[Function], letters: str) -> bytes:
    words = [driver.address("launch"), driver.address("current"), driver.identity(number)]
    words += [field for function in functions for field in function]
    return struct.pack(f"={len(words)}Q", *words) + letters.encode()


@cache
def launcher() -> Callable[..., int]:
    """It takes the facts; tuples of the words, the encoded boxes and the items; and the stream.

    It gives the status of a launch, or `ELSEWHERE` less that of asking which card is current.
    """
    return builtin("launch", _TEXT)
