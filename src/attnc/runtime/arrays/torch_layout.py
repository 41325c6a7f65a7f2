"""Where a tensor's elements lie, in one call. Torch's methods take longer than a small kernel.

It asks through torch's stable C interface, whose handle is the address of a tensor's `_cdata`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from attnc.runtime.builtin import builtin
from attnc.runtime.threads import torch_library

_ASKED = ("dim", "sizes", "strides", "data_ptr", "storage_size", "storage_offset")
_ASK = """\
  %{0}.at = alloca i64
  %{0}.status = call i32 @aoti_torch_get_{0}(ptr %handle, ptr %{0}.at)
  %{0} = load i64, ptr %{0}.at
  %failed.{2} = or i32 %failed.{1}, %{0}.status
"""
_TEXT = f"""\
define ptr @layout(ptr %self, ptr %arguments, i64 %count) {{
start:
  %second = getelementptr ptr, ptr %arguments, i64 1
  %cdata.object = load ptr, ptr %arguments
  %width.object = load ptr, ptr %second
  %cdata = call i64 @PyLong_AsLongLong(ptr %cdata.object)
  %width = call i64 @PyLong_AsLongLong(ptr %width.object)
  %handle = alloca i64
  store i64 %cdata, ptr %handle
  %failed.0 = add i32 0, 0
{"".join(_ASK.format(name, n, n + 1) for n, name in enumerate(_ASKED))}\
  %is_plain = icmp eq i32 %failed.{len(_ASKED)}, 0
  br i1 %is_plain, label %plain, label %refuse
refuse:
  %nothing = call ptr @PyTuple_New(i64 0)
  ret ptr %nothing
plain:
  %sizes.list = inttoptr i64 %sizes to ptr
  %strides.list = inttoptr i64 %strides to ptr
  %both = mul i64 %dim, 2
  %length = add i64 %both, 1
  %tuple = call ptr @PyTuple_New(i64 %length)
  %is_made = icmp ne ptr %tuple, null
  br i1 %is_made, label %look, label %leave
look:
  %at = phi i64 [0, %plain], [%next, %dimension]
  %reach = phi i64 [%width, %plain], [%further, %dimension]
  %has_more = icmp slt i64 %at, %dim
  br i1 %has_more, label %dimension, label %end
dimension:
  %size.at = getelementptr i64, ptr %sizes.list, i64 %at
  %stride.at = getelementptr i64, ptr %strides.list, i64 %at
  %size = load i64, ptr %size.at
  %stride = load i64, ptr %stride.at
  %stride_bytes = mul i64 %stride, %width
  %later = add i64 %at, %dim
  call void @put(ptr %tuple, i64 %at, i64 %size)
  call void @put(ptr %tuple, i64 %later, i64 %stride_bytes)
  %steps = sub i64 %size, 1
  %span = mul i64 %steps, %stride_bytes
  %further = add i64 %reach, %span
  %next = add i64 %at, 1
  br label %look
end:
  %skipped = mul i64 %storage_offset, %width
  %room = sub i64 %storage_size, %skipped
  %fits = icmp sle i64 %reach, %room
  %address = select i1 %fits, i64 %data_ptr, i64 0
  call void @put(ptr %tuple, i64 %both, i64 %address)
  br label %leave
leave:
  ret ptr %tuple
}}

define internal void @put(ptr %tuple, i64 %at, i64 %number) noinline {{
  %object = call ptr @PyLong_FromLongLong(i64 %number)
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %at, ptr %object)
  ret void
}}

declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
""" + "".join(f"declare i32 @aoti_torch_get_{name}(ptr, ptr)\n" for name in _ASKED)


@cache
def reader() -> Callable[[int, int], tuple[int, ...]]:
    """From `_cdata` and an element's bytes: the sizes, the strides in bytes, and the address.

    The address is zero if the storage is too small. A tensor that is not strided gives nothing.
    """
    return builtin("layout", _TEXT, torch_library())
