"""The ops that torch-mlir writes, within attention and around it."""

import re

import numpy as np
import pytest
from support.mlir import assert_close, compiled, fixture, normal, read_text, scores, weighted

import attnc
from attnc.backends.targets.cpu import host
from attnc.calls.plan import scalars_of
from attnc.compiler.search import search
from attnc.runtime.arrays.view import view_of
from attnc.runtime.checked_memory import CheckedMemory
from attnc.runtime.interpreter import interpret

ELEMENTS = {"float32": "f32", "float16": "f16", "int64": "si64", "int32": "si32", "bool": "i1"}


class Writer:
    """Writes torch's ops as MLIR. NumPy arrays stand for the tensors, and give their types."""

    def __init__(self, *arguments):
        self.lines, self.names = [], {}
        self.header = ", ".join(f"{self.named(x)}: {self.type(x)}" for x in arguments)

    def named(self, array):
        return self.names.setdefault(id(array), (f"%v{len(self.names)}", array))[0]

    def type(self, x):
        if isinstance(x, np.ndarray):
            return f"!torch.vtensor<{list(x.shape)},{ELEMENTS[x.dtype.name]}>"
        return "!torch.list<int>" if isinstance(x, list) else f"!torch.{self.kind(x)}"

    def kind(self, x):
        return "none" if x is None else type(x).__name__

    def value(self, x):
        if isinstance(x, np.ndarray):
            return self.named(x)
        if isinstance(x, list):
            text = f"prim.ListConstruct {', '.join(map(self.value, x))} : () -> !torch.list<int>"
        else:
            spelled = {type(None): "", str: f'"{x}"'}.get(type(x), str(x).lower())
            text = f"constant.{self.kind(x)} {spelled}"
        self.lines.append(f"%c{len(self.lines)} = torch.{text}")
        return f"%c{len(self.lines) - 1}"

    def __call__(self, name, *operands, gives, attributes=""):
        values, types = (", ".join(map(each, operands)) for each in (self.value, self.type))
        results = gives if isinstance(gives, tuple) else (gives,)
        names, made = (", ".join(map(each, results)) for each in (self.named, self.type))
        self.lines.append(f"{names} = torch.{name} {values} {attributes} : {types} -> {made}")
        return gives

    def kernel(self, folder, *results):
        names, types = (", ".join(map(each, results)) for each in (self.named, self.type))
        body = "\n".join(self.lines)
        text = (
            f"func.func @main({self.header}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}"
        )
        (op,) = read_text(folder, text)
        assert not any("alone" in note for note in op.notes), op.notes
        return attnc.compile(op)


def attend(write, q, k, v, mask=None, causal=False):
    blank = np.zeros((*q.shape[:-1], v.shape[-1]), np.float32)
    return write(
        "aten.scaled_dot_product_attention", q, k, v, mask, 0.0, causal, 0.5, True, gives=blank
    )


(Q,), (X,) = normal((1, 2, 5, 4)), normal((2, 6, 4))
ORDER, END = np.array([[3, 0], [5, -1]]), 2**63 - 1
AROUND = [
    ("aten.slice.Tensor", (X, -2, -5, END, 2), X[:, -5::2]),
    ("aten.slice.Tensor", (X, 1, None, -1, 1), X[:, :-1]),
    ("aten.narrow", (X, 1, 2, 3), X[:, 2:5]),
    ("aten.select.int", (X, 1, -2), X[:, -2]),
    ("aten.flatten.using_ints", (X, 0, -2), X.reshape(12, 4)),
    ("aten.unflatten.int", (X, 1, [-1, 2]), X.reshape(2, 3, 2, 4)),
    ("prims.split_dim", (X, 1, 2), X.reshape(2, 2, 3, 4)),
    ("aten.expand", (X, [3, -1, 6, -1], False), np.stack([X] * 3)),
    ("aten.repeat", (X, [2, 1, 2, 1]), np.tile(X, (2, 1, 2, 1))),
    ("aten.repeat_interleave.self_int", (X, 3, 1, None), X.repeat(3, 1)),
    ("aten.cat", ([X, X], -1), np.concatenate([X, X], -1)),
    ("aten.stack", ([X, X], 2), np.stack([X, X], 2)),
    ("aten.index.Tensor", (X, [None, ORDER]), X[:, ORDER]),
    ("aten.movedim.int", (X, 0, -1), np.moveaxis(X, 0, -1)),
    ("aten.flip", (X, [0, -1]), X[::-1, :, ::-1]),
    ("aten.roll", (X, [-7, 1], [1, 2]), np.roll(X, (-7, 1), (1, 2))),
    ("aten.pad", (X, [1, 2], "constant", None), np.pad(X, [(0, 0), (0, 0), (1, 2)])),
    (
        "aten.constant_pad_nd",
        (X, [-1, 0, 2, -3], 1.5),
        np.pad(X[:, :3, 1:], [(0, 0), (2, 0), (0, 0)], constant_values=1.5),
    ),
    ("aten.triu", (X, 1), np.triu(X, 1)),
    ("aten.tril", (X, -2), np.tril(X, -2)),
    ("aten.arange.start_step", (9, 2, -3, None, None, None, None), np.arange(9, 2, -3)),
    ("aten.full", ([2, 3], 1.5, None, None, None, None), np.full((2, 3), 1.5, np.float16)),
    ("aten.new_ones", (X, [3], None, None, None, None), np.ones(3, bool)),
    ("aten.rsub.Scalar", (X, 2, 3), 2 - 3 * X),
    ("aten.div.Scalar_mode", (ORDER, -2, "trunc"), np.trunc(ORDER / -2).astype(int)),
    ("aten.remainder.Scalar", (ORDER, -4), ORDER % -4),
    ("aten.clamp", (X, None, 0.25), X.clip(None, 0.25)),
    ("aten.pow.Tensor_Scalar", (X, 3), X**3),
    ("aten._to_copy", (X, 3, None, None, None, False, None), X.astype(np.int32)),
    ("aten.ge.Scalar", (X, 0), X >= 0),
]


@pytest.mark.parametrize(("name", "operands", "wanted"), AROUND, ids=[x[0] for x in AROUND])
def test_an_op_beside_attention(tmp_path, name, operands, wanted):
    write = Writer(Q, X, ORDER)
    kernel = write.kernel(
        tmp_path, attend(write, Q, Q, Q), write(name, *operands, gives=wanted.copy())
    )
    got = kernel(Q, X, ORDER)[1]
    assert got.dtype == wanted.dtype
    assert_close(got, wanted.astype(float))


@pytest.mark.parametrize(
    ("name", "operands", "parts"),
    [
        ("aten.split.Tensor", (4, 1), np.split(X, [4], 1)),
        ("aten.split_with_sizes", ([1, 3], -1), np.split(X, [1], -1)),
        ("aten.chunk", (3, 1), np.split(X, 3, 1)),
        ("aten.unbind.int", (0,), list(X)),
    ],
)
def test_a_tensor_is_cut_into_a_list(tmp_path, name, operands, parts):
    write = Writer(Q, X)
    pieces = write("prim.ListUnpack", write(name, X, *operands, gives=X.copy()), gives=tuple(parts))
    got = write.kernel(tmp_path, attend(write, Q, Q, Q), *pieces)(Q, X)[1:]
    assert [x.tolist() for x in got] == [x.tolist() for x in parts]


def test_an_op_that_torch_mlir_lacks_is_read_by_its_name(tmp_path):
    write = Writer(Q)
    out = write("aten.squeeze.dims", attend(write, Q, Q, Q), [0], gives=Q[0].copy())
    write.lines[-1] = re.sub(
        r"(torch\.\S+) (.*) : (.*) ->", r'torch.operator "\1"(\2) : (\3) ->', write.lines[-1]
    )
    assert_close(write.kernel(tmp_path, out)(Q), weighted(scores(Q, Q, 0.5), Q)[0])


def test_a_mask_that_torch_builds_from_positions_is_compiled_in(tmp_path):
    write, square = Writer(Q), np.zeros((5, 5), np.float32)
    full = write("aten.full", [5, 5], -1e999, None, None, None, None, gives=square)
    mask = write("aten.triu", full, 2, gives=square.copy())
    write.lines = [line.replace("-inf", "0xFFF0000000000000") for line in write.lines]
    kernel = write.kernel(tmp_path, attend(write, Q, Q, Q, mask))
    assert "The mask reads no tensor, so it is compiled in." in kernel.report["notes"]
    assert_close(kernel(Q), weighted(scores(Q, Q, 0.5) + np.triu(square - np.inf, 2), Q))


@pytest.mark.parametrize("heads", [(8, 4, 2), (6, 2, 3), (4, 1, 2), (4, 4, 1)])
def test_k_and_v_may_have_different_heads(tmp_path, heads):
    q, k, v = normal(*[(2, count, 5, 4) for count in heads])
    write = Writer(v, k, q)
    kernel = write.kernel(tmp_path, attend(write, q, k, v))
    wide_k, wide_v = (x.repeat(heads[0] // x.shape[1], 1) for x in (k, v))
    assert_close(kernel(v, k, q), weighted(scores(q, wide_k, 0.5), wide_v))


@pytest.mark.parametrize(
    ("name", "settings", "diagonal"),
    [
        ("flash_attention", (0.0, True, False, 0.5), 2),
        ("efficient_attention", (None, False, 0.0, True, 0.5), 0),
        ("cudnn_attention", (None, False, 0.0, True, False, 0.5), 0),
        ("attention_math", (None, 0.0, True, None, 0.5, False), 0),
    ],
)
def test_the_ops_of_torchs_back_ends(tmp_path, name, settings, diagonal):
    (k,) = normal((1, 2, 7, 4))
    write = Writer(Q, k)
    out = write(f"aten._scaled_dot_product_{name}", Q, k, k, *settings, gives=Q.copy())
    logits = np.where(np.tri(5, 7, diagonal, bool), scores(Q, k, 0.5), -np.inf)
    assert_close(write.kernel(tmp_path, out)(Q, k), weighted(logits, k))


def flex_case():
    q, k, v = normal((2, 4, 150, 8), (2, 2, 170, 8), (2, 2, 170, 8))
    gap, slopes = np.arange(150)[:, None] - np.arange(170), np.array([0.5, 0.25, 0.125, 0])
    logits = 3 * np.tanh(scores(q, k.repeat(2, 1), 0.5)) - slopes[:, None, None] * gap
    logits[..., (gap <= 0) | (gap >= 20)] = -np.inf
    with np.errstate(divide="ignore"):
        lse = np.log(np.exp(logits).sum(-1))
    return (q, k, v), (weighted(logits, v.repeat(2, 1)), lse, logits.max(-1))


def test_flex_attention_gives_its_result_lse_and_max():
    inputs, wanted = flex_case()
    for got, each in zip(compiled("flex")(*inputs), wanted, strict=True):
        assert_close(got, each)


def test_flex_attentions_functions_are_its_mods(tmp_path):
    text = fixture("flex").read_text().replace("%out, %lse, %max : !q, !rows, !rows", "%out : !q")
    (op,) = read_text(tmp_path, text)
    assert op.op.score_mod and op.op.mask_mod and not (op.op.mask or op.op.running)
    inputs, wanted = flex_case()
    assert_close(attnc.compile(op)(*inputs), wanted[0])


def test_flex_attention_reads_no_tile_that_its_mask_hides(tmp_path, monkeypatch):
    """Its positions are si32, so their differences may wrap."""
    text = fixture("flex").read_text().replace("%out, %lse, %max : !q, !rows, !rows", "%out : !q")
    (op,) = read_text(tmp_path, text.replace("[2,4,?", "[1,1,?").replace("[2,2,?", "[1,1,?"))
    inputs, counts, read = normal(*[(1, 1, 96, 8)] * 3), [], CheckedMemory.read
    call = op.bind(inputs, {}, refit=True).call

    def counting(memory, offsets, dtype):
        counts.append(np.size(offsets) * (memory.view is call.tensors["k"]))
        return read(memory, offsets, dtype)

    monkeypatch.setattr(CheckedMemory, "read", counting)
    schedule = attnc.Schedule(query_tile=8, key_tile=8)
    program = search(call.op, schedule, host(), host().memory_limit_bytes).lowering.tile
    out = {"out": view_of("out", np.empty_like(inputs[0]))}
    interpret(program, call.tensors | out, scalars_of(call) | {"threads": 1}, 0)
    gap = np.subtract.outer(np.arange(96), np.arange(96))
    tiles = ((gap > 0) & (gap < 20)).reshape(12, 8, 12, 8).any((1, 3)).sum()
    assert 0 < sum(counts) <= tiles * 8 * 8


def test_an_lse_that_torchs_exporter_rescales_ends_up_natural(tmp_path):
    ending = """%ln2 = torch.constant.float 0.69314718055994529
      %scaled = torch.aten.mul.Scalar %lse, %ln2 : !rows, !torch.float -> !rows
      return %scaled : !rows"""
    text = fixture("flex").read_text().replace("return %out, %lse, %max : !q, !rows, !rows", ending)
    inputs, wanted = flex_case()
    assert_close(attnc.compile(*read_text(tmp_path, text))(*inputs), wanted[1])


def rotated(x, cos, sin, interleaves):
    a, b = (
        (np.s_[..., 0:6:2], np.s_[..., 1:6:2]) if interleaves else (np.s_[..., :3], np.s_[..., 3:6])
    )
    y = x.copy()
    y[a], y[b] = x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin
    return y


@pytest.mark.parametrize(("interleaves", "window"), [(0, -1), (1, 3)])
@pytest.mark.parametrize(("new", "held", "pasts"), [(5, 0, [0, 0]), (1, 9, [6, 3]), (3, 6, [6])])
def test_group_query_attention(tmp_path, interleaves, window, new, held, pasts):
    text = fixture("group_query").read_text().replace("size = -1", f"size = {window}")
    text = text.replace("interleaved = 0", f"interleaved = {interleaves}")
    cache = (len(pasts), 2, held, 8)
    x, keys, values, cos, sin = normal((len(pasts), new, 64), cache, cache, (32, 3), (32, 3))
    last, kernel = np.array(pasts, np.int32) + new - 1, attnc.compile(*read_text(tmp_path, text))
    out, *present = kernel(x, keys, values, last, last.max() + 1, cos, sin)
    for b, past in enumerate(pasts):
        q, k, v = np.split(x[b].reshape(new, 8, 8).swapaxes(0, 1), [4, 6])
        q, k = (rotated(y, cos[past:][:new], sin[past:][:new], interleaves) for y in (q, k))
        k, v = (np.concatenate([old[b, :, :past], y], 1) for old, y in ((keys, k), (values, v)))
        gap = past + np.arange(new)[:, None] - np.arange(past + new)
        logits = scores(q, k.repeat(2, 0), 8**-0.5)
        logits[:, (gap < 0) | (gap >= window % 99)] = -np.inf
        assert_close(out[b], weighted(logits, v.repeat(2, 0)).swapaxes(0, 1).reshape(new, 32))
        for got, wanted in zip(present, (k, v), strict=True):
            assert got.shape[2] == max(held, last.max() + 1)
            assert_close(got[b, :, : past + new], wanted)
