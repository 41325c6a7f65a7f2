"""Mutable tensors, buffers and globals: a write is followed or named, and never passed over."""

import numpy as np
import pytest
from support.mlir import assert_close, compiled, function, normal, read_text, scores, weighted

import attnc

X, Y = normal((2, 4, 4), (2, 4, 4))
Q, K, V = normal((2, 5, 4), (2, 7, 4), (2, 7, 4))
VALUES = "tensor<2x7x4xf32>"


def in_torch(before="", after="return %out : !v", mutable="2,4,4],f32"):
    """`%out` attends from what the mutable `%q` holds after `before`, to `%k`."""
    return f"""!v = !torch.vtensor<[2,4,4],f32>
    !m = !torch.tensor<[2,4,4],f32>
    !other = !torch.tensor<[{mutable}>
    func.func @main(%q: !m, %k: !v, %other: !other) {{
      %none = torch.constant.none
      %zero = torch.constant.float 0.0
      %no = torch.constant.bool false
      {before}
      %now = torch.copy.to_vtensor %q : !v
      %out = torch.aten.scaled_dot_product_attention %now, %k, %k, %none, %zero, %no, %none, %no
          : !v, !v, !v, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !v
      {after}
    }}"""


WRITES = {
    "torch.aten.neg_": '%x = torch.operator "torch.aten.neg_"(%q) : (!m) -> !m',
    "torch.aten.abs_": '%x = "torch.operator"(%q) <{name = "torch.aten.abs_"}> : (!m) -> !m',
    "torch.aten.neg.out": '%x = torch.operator "torch.aten.neg.out"(%k, %q) : (!v, !m) -> !m',
    "torch.aten.__iand__.Tensor": "%x = torch.aten.__iand__.Tensor %q, %k : !m, !v -> !m",
    "call": "%x = call @elsewhere(%q) : (!m) -> !v",
    "my.fill": "%view = torch.aten.alias %q : !m -> !m\nmy.fill %view : !m",
    "torch.prim.If": """%x = torch.prim.If %no -> (!v) { torch.prim.If.yield %k : !v } else {
        torch.overwrite.tensor.contents %k overwrites %q : !v, !m
        torch.prim.If.yield %k : !v }""",
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_cannot_be_followed_is_named(tmp_path, name):
    (op,) = read_text(tmp_path, in_torch(WRITES[name]))
    assert f"cannot tell what {name} (line" in op.notes[-1]
    assert [x.name for x in op.arguments] == ["q", "k", "v"]


def test_an_op_that_only_reads_a_mutable_tensor_is_no_obstacle(tmp_path):
    (op,) = read_text(tmp_path, in_torch("%x = torch.aten.neg %q : !m -> !m"))
    assert_close(attnc.compile(op)(X, Y, X), weighted(scores(X, Y, 0.5), Y))


def test_a_write_through_a_view_of_a_buffer_is_named(tmp_path):
    before = f"""
      %part = memref.subview %held[0, 0, 0] [1, 7, 4] [1, 1, 1] : !b to memref<1x7x4xf32>
      linalg.fill ins(%scale : f32) outs(%part : memref<1x7x4xf32>)
      %v = bufferization.to_tensor %held : !b to {VALUES}"""
    text = function(before=before).replace(f"%v: {VALUES}", "%held: !b")
    (op,) = read_text(tmp_path, f"!b = memref<2x7x4xf32>\n{text}")
    assert "cannot tell what memref.subview (line 5)" in op.notes[-1]


def test_buffers_are_copied():
    out = np.zeros_like(X)
    assert compiled("buffers")(out, Y, X) is out
    assert_close(out, weighted(scores(X, Y, 0.5), Y))


COPY = "%copy = torch.aten.copy_ %other, %out, %no : !other, !v, !torch.bool -> !other\n"


def test_torchs_copy_casts_and_broadcasts(tmp_path):
    text = in_torch(after=f"{COPY}return %copy : !other", mutable="3,2,4,4],f64")
    other = np.zeros((3, 2, 4, 4))
    returned = attnc.compile(*read_text(tmp_path, text))(X, Y, other)
    for got in (returned, other):
        assert_close(got, np.stack([weighted(scores(X, Y, 0.5), Y)] * 3))


def test_the_result_of_torchs_copy_is_not_taken_for_a_value(tmp_path):
    again = "torch.overwrite.tensor.contents %k overwrites %other : !v, !other\n"
    (op,) = read_text(tmp_path, in_torch(after=f"{COPY}{again}return %copy : !other"))
    assert "cannot tell what torch.overwrite.tensor.contents" in op.notes[-1]


def with_global(number):
    main = function(before=f"\n%v = util.global.load @values : {VALUES}")
    declared = f"util.global private @values = dense<{number}> : {VALUES}\n"
    return declared + main.replace(f", %v: {VALUES}", "")


def test_each_module_has_its_own_globals(tmp_path):
    text = "".join(f"module @m{n} {{ {with_global(f'{n}.0')} }}\n" for n in (1, 2))
    for number, op in enumerate(read_text(tmp_path, text), 1):
        assert_close(attnc.compile(op)(Q, K), np.full(Q.shape, number))


def test_a_global_that_an_initializer_stores_to_is_no_constant(tmp_path):
    initializer = f"""util.initializer {{
      %ones = arith.constant dense<1.0> : {VALUES}
      util.global.store %ones, @values : {VALUES}
      util.return
    }}"""
    (op,) = read_text(tmp_path, with_global("0.0") + initializer)
    assert "attnc does not compute util.global.load" in op.notes[-1]
    assert_close(attnc.compile(op)(Q, K, V), weighted(scores(Q, K, 0.5), V))


def test_a_buffer_view_has_the_type_that_it_is_imported_as(tmp_path):
    before = f'\n%v = hal.tensor.import %view "v" : !hal.buffer_view -> tensor<56xf32> as {VALUES}'
    text = function(before=before).replace(f"%v: {VALUES}", "%view: !hal.buffer_view")
    assert_close(attnc.compile(*read_text(tmp_path, text))(Q, K, V), weighted(scores(Q, K, 0.5), V))
