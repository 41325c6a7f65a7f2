"""A function runs as it is written: its own arguments, results, calls and overwriting."""

import math

import ml_dtypes
import numpy as np
import pytest
from support.command_line import cli as cli
from support.mlir import (
    YIELD,
    assert_close,
    compiled,
    fixture,
    function,
    maps,
    normal,
    read_text,
    region,
    scores,
    weighted,
)

import attnc

Q, K, V = normal((2, 5, 4), (2, 7, 4), (2, 7, 4))
PLAIN = weighted(scores(Q, K, 0.5), V)
TOKENS, KEYS, VALUES = normal((1, 6, 8, 4), (1, 4, 7, 4), (1, 2, 7, 4))
HEADS = TOKENS.swapaxes(1, 2)
BY_HEAD = weighted(scores(HEADS, KEYS.repeat(2, 1), 0.5), VALUES.repeat(4, 1))
SIGNATURE = r"main\(out: 1x\?x8x4xf32 \(overwritten\), k: 1x4x7x4xf32, q: 1x\?x8x4xf32, v: 1x2x7"


def saved_as_inputs(*arrays):
    for position, array in enumerate(arrays):
        np.save(f"in{position}.npy", array)
    return [f"--input=@in{position}.npy" for position in range(len(arrays))]


def test_a_function_overwrites_its_argument(tmp_path):
    kernel = compiled("overwriting")
    kernel.save(tmp_path / "kernel")
    for each in (kernel, attnc.load(tmp_path / "kernel")):
        out = np.zeros((1, 6, 8, 8), np.float32)[..., ::2]
        assert each(out, KEYS, TOKENS, VALUES) is out
        assert_close(out, BY_HEAD.swapaxes(1, 2))
        assert each.report["arguments"][0] == {
            "name": "out",
            "type": "1x?x8x4xf32",
            "overwritten": True,
        }


def test_it_may_overwrite_what_it_reads():
    torch = pytest.importorskip("torch")
    x, k, v = (torch.tensor(each) for each in (TOKENS, KEYS, VALUES))
    assert compiled("overwriting")(x, k, x, v) is x
    assert_close(x.numpy(), BY_HEAD.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (np.broadcast_to(np.float32(0), TOKENS.shape), "overwrites out; pass a writable"),
        (TOKENS.tolist(), "out"),
        (TOKENS[:, :3].copy(), "overwrites it with 1x6x8x4xf32"),
        (TOKENS.astype(float), "type float64"),
    ],
    ids=["read-only", "list", "short", "f64"],
)
def test_wrong_storage_gets_the_signature(out, cause):
    with pytest.raises(attnc.InputError, match=f"{cause}.*{SIGNATURE}"):
        compiled("overwriting")(out, KEYS, TOKENS, VALUES)


def test_the_command_line_takes_the_functions_order(cli):
    path, inputs = fixture("overwriting"), saved_as_inputs(KEYS, TOKENS, VALUES)
    status, out, _ = cli("run", path, "--input=&1x6x8x4xf32", *inputs, "--output=@o.npy", "--check")
    assert (status, "check passed" in out) == (0, True)
    assert_close(np.load("o.npy"), BY_HEAD.swapaxes(1, 2))
    for wrong in (inputs, inputs[:2], ["--input=1x6x8x4xf32", *inputs[::-1]]):
        status, _, errors = cli("run", path, *wrong)
        assert status and "main(out: 1x?x8x4xf32 (overwritten), k:" in " ".join(errors.split())
    assert cli("run", path, "--check", "--dims=query=9")[0] == 0


def test_inputs_that_fit_only_the_op_still_run_it_and_are_told_so(cli):
    path, inputs = fixture("overwriting"), saved_as_inputs(HEADS, KEYS, VALUES)
    for flags, warns in (([], True), (["--function=attend"], False)):
        status, _, errors = cli("run", path, *inputs, "--output=@o.npy", *flags)
        assert (status, "takes them as a, b, c" in " ".join(errors.split())) == (0, warns)
        assert_close(np.load("o.npy"), BY_HEAD)
    with pytest.warns(UserWarning, match="do not fit main"):
        assert_close(compiled("overwriting")(HEADS, KEYS, VALUES), BY_HEAD)


def test_what_cannot_be_computed_is_named_with_the_order_of_the_operands(tmp_path):
    before = "\n%odd = my.odd %v : tensor<2x7x4xf32>\n%w = arith.negf %odd : tensor<2x7x4xf32>"
    (op,) = read_text(tmp_path, function(before=before).replace("%k, %v, %scale", "%w, %k, %scale"))
    assert "attnc does not compute my.odd (line 4). The op runs alone" in op.notes[-1]
    assert "in this order: q: 2x5x4xf32, k: 2x7x4xf32, v: 2x7x4xf32" in op.notes[-1]
    assert_close(attnc.compile(op)(Q, K, V), PLAIN)


@pytest.mark.parametrize("op", ["torch.aten.mul_.Scalar %out, %2", "my.store %out"])
def test_a_change_in_place_that_attnc_cannot_follow_is_named(tmp_path, op):
    text = fixture("overwriting").read_text().replace("    return\n", f"{op} : !t\nreturn\n")
    (read,) = read_text(tmp_path, text)
    assert f"cannot tell what {op.split()[0]} (line 26) does" in read.notes[-1]
    assert [x.name for x in read.arguments] == ["a", "b", "c"]


def test_a_read_finds_what_was_last_written(tmp_path):
    text = (
        fixture("overwriting").read_text().replace("%v: !v) {", "%v: !v) -> (!tokens, !tokens) {")
    )
    read = "torch.copy.to_vtensor %out : !tokens"
    text = text.replace("    torch.overwrite", f"%old = {read}\ntorch.overwrite")
    text = text.replace("    return\n", f"%new = {read}\nreturn %old, %new : !tokens, !tokens\n")
    out = np.ones_like(TOKENS)
    old, new = attnc.compile(*read_text(tmp_path, text))(out, KEYS, TOKENS, VALUES)
    assert (old == 1).all() and np.array_equal(new, out)
    assert_close(out, BY_HEAD.swapaxes(1, 2))


def test_an_embedding_as_iree_lowers_it(tmp_path):
    before = """
      %blank = tensor.empty() : tensor<2x7x4xf32>
      %v = linalg.generic {iterator_types = ["parallel", "parallel", "parallel"], indexing_maps = [
          affine_map<(a, b, c) -> (a, b)>, affine_map<(a, b, c) -> (a, b, c)>]}
          ins(%ids : tensor<2x7xindex>) outs(%blank : tensor<2x7x4xf32>) {
      ^bb0(%id: index, %old: f32):
        %rows = arith.constant 7 : index
        %fits = arith.cmpi slt, %id, %rows : index
        cf.assert %fits, "index must be smaller than dim size"
        %column = linalg.index 2 : index
        %found = tensor.extract %table[%id, %column] : tensor<7x4xf32>
        linalg.yield %found : f32
      } -> tensor<2x7x4xf32>"""
    arguments = "%table: tensor<7x4xf32>, %ids: tensor<2x7xindex>"
    text = function(before=before).replace("%v: tensor<2x7x4xf32>", arguments)
    kernel, ids = attnc.compile(*read_text(tmp_path, text)), np.arange(14).reshape(2, 7) // 2
    assert_close(kernel(Q, K, V[0], ids), weighted(scores(Q, K, 0.5), V[0][ids]))
    with pytest.raises(attnc.InputError, match="would take index 7"):
        kernel(Q, K, V[0], ids + 1)


def test_buffers_are_read_and_written(tmp_path):
    text = function().replace("-> tensor<2x5x4xf32>", "").replace("tensor<", "memref<")
    text = text.replace("@main(", "@main(%into: memref<2x5x4xf32>, ").replace("%out = ", "")
    text = text.replace("outs(%empty", "outs(%into").replace(
        "return %out : memref<2x5x4xf32>", "return"
    )
    out = np.zeros_like(Q)
    attnc.compile(*read_text(tmp_path, text))(out, Q, K, V)
    assert_close(out, PLAIN)


def test_storage_for_a_result_is_filled(tmp_path):
    text = function().replace("@main(", "@main(%s: !hal.buffer {iree.abi.output = 0 : index}, ")
    out = np.zeros_like(Q)
    assert_close(attnc.compile(*read_text(tmp_path, text))(out, Q, K, V), PLAIN)
    assert_close(out, PLAIN)


def with_callers(visibility, *names):
    q, kv = "tensor<2x5x4xf32>", "tensor<2x7x4xf32>"
    callers = "".join(
        f"""func.func @{name}(%v: {kv}, %k: {kv}, %q: {q}) -> {q} {{
          %0 = call @attend(%q, %k, %v) : ({q}, {kv}, {kv}) -> {q}
          %1 = call @negated(%0) : ({q}) -> {q}
          return %1 : {q} }}"""
        for name in names
    )
    negated = (
        f"func.func private @negated(%x: {q}) -> {q} {{ %0 = arith.negf %x : {q} return %0 : {q} }}"
    )
    return function().replace("@main", f"{visibility} @attend") + callers + negated


@pytest.mark.parametrize(
    ("visibility", "callers", "default"),
    [("private", ["f"], "f"), ("", ["f"], "attend"), ("private", ["f", "g"], "attend")],
)
def test_a_private_function_runs_through_its_one_caller(
    cli, tmp_path, visibility, callers, default
):
    (op,) = read_text(tmp_path, with_callers(visibility, *callers))
    assert op.name == default and any("--function" in note for note in op.notes)
    for name, arrays, sign in (("attend", (Q, K, V), 1), (callers[-1], (V, K, Q), -1)):
        inputs = saved_as_inputs(*arrays)
        assert (
            cli("run", tmp_path / "case.mlir", f"--function={name}", *inputs, "--output=@o.npy")[0]
            == 0
        )
        assert_close(np.load("o.npy"), sign * PLAIN)


def test_pages_are_gathered_and_a_region_calls_a_function(tmp_path):
    kernel = compiled("paged")
    kernel.save(tmp_path / "kernel")
    pool, new, q = normal((6, 5, 4), (1, 4), (2, 4))
    table, bits = np.array([4, 0, 5]), np.array([-91, 126], np.int8)
    keys = np.concatenate([*pool[table], new])
    logits = scores(q, keys, 0.5) + np.sin(np.arange(16) % 3 - 1)
    logits[:, np.unpackbits(bits.view(np.uint8), bitorder="little") == 0] = -np.inf
    for each in (kernel, attnc.load(tmp_path / "kernel")):
        out = np.zeros_like(q)
        each(out, pool, table, new, q, bits)
        assert_close(out, weighted(logits, keys))
    assert any("'match_status'" in note for note in kernel.report["notes"])
    with pytest.raises(attnc.InputError, match="index 6 of a dimension of size 6"):
        kernel(out, pool, table + 1, new, q, bits)
    assert_close(out, weighted(logits, keys))


T = "tensor<2x7x4xf32>"
PIECES = {
    "a slice at a run-time offset": (
        f"%p = tensor.extract_slice %v[0, %n, 0] [2, 3, 4] [1, 1, 1] : {T} to tensor<2x3x4xf32>\n"
        f"%w = tensor.insert_slice %p into %k[0, 1, 0] [2, 3, 4] [1, 1, 1]"
        f" : tensor<2x3x4xf32> into {T}",
        np.concatenate([K[:, :1], V[:, 2:5], K[:, 4:]], 1),
    ),
    "padding": (
        f"%p = tensor.extract_slice %v[0, 0, 0] [2, 4, 4] [1, 1, 1] : {T} to tensor<2x4x4xf32>\n"
        "%w = tensor.pad %p low[0, %n, 0] high[0, 1, 0] {\n^bb0(%a: index, %b: index, %c: index):\n"
        f"tensor.yield %scale : f32\n}} : tensor<2x4x4xf32> to {T}",
        np.pad(V[:, :4], ((0, 0), (2, 1), (0, 0)), constant_values=0.5),
    ),
    "a copy": (f"%w = linalg.copy ins(%k : {T}) outs(%v : {T}) -> {T}", K),
}


@pytest.mark.parametrize("name", PIECES)
def test_tensors_are_pieced_together(tmp_path, name):
    text = function(before=f"\n{PIECES[name][0]}").replace("%k, %v, %scale", "%k, %w, %scale")
    kernel = attnc.compile(*read_text(tmp_path, text.replace("@main(", "@main(%n: index, ")))
    assert_close(kernel(2, Q, K, V), weighted(scores(Q, K, 0.5), PIECES[name][1]))


def test_a_region_may_branch_and_wrap_its_values_in_tensors(tmp_path):
    body = region(
        "%one = tensor.from_elements %score : tensor<f32>",
        "%wrapped = torch_c.from_builtin_tensor %one : tensor<f32> -> !torch.vtensor<[],f32>",
        "%bent = torch.aten.erf %wrapped : !torch.vtensor<[],f32> -> !torch.vtensor<[],f32>",
        "%plain = torch_c.to_builtin_tensor %bent : !torch.vtensor<[],f32> -> tensor<f32>",
        "%x = tensor.extract %plain[] : tensor<f32>",
        "%high = arith.cmpf ogt, %score, %scale : f32",
        "%new = scf.if %high -> (f32) { scf.yield %x : f32 } else {",
        "%y = math.cos %score : f32  scf.yield %y : f32 }",
    )
    logits = scores(Q, K, 0.5)
    logits = np.where(logits > 0.5, np.vectorize(math.erf)(logits), np.cos(logits))
    kernel = attnc.compile(*read_text(tmp_path, function(region=body)))
    assert_close(kernel(Q, K, V), weighted(logits, V))


def online(max_type, sum_type, attributes=""):
    types = ["tensor<2x5x4xf32>", f"tensor<2x5x{max_type}>", f"tensor<2x5x{sum_type}>"]
    listed = maps("q", "k", "v", "scale", "out", "row", "row", row="b, m")
    kv, state = "tensor<2x?x4xf32>", ", ".join(types)
    return f"""func.func @f(%q: {types[0]}, %k: {kv}, %v: {kv}, %o: {types[0]}, %m: {types[1]},
        %s: {types[2]}) -> ({state}) {{
      %scale = arith.constant 0.5 : f32
      %0:3 = iree_linalg_ext.online_attention {{{attributes}{listed}}}
        ins(%q, %k, %v, %scale : {types[0]}, {kv}, {kv}, f32) outs(%o, %m, %s : {state})
        {YIELD} -> {state}
      return %0#0, %0#1, %0#2 : {state} }}"""


@pytest.mark.parametrize(
    ("max_type", "sum_type", "is_natural", "target"),
    [
        ("f16", "f16", False, "host"),
        ("bf16", "f32", True, "host"),
        ("f32", "f32", True, "host"),
        ("f16", "f32", False, "gfx942"),
    ],
)
def test_online_state_is_consistent_as_it_is_stored(
    cli, tmp_path, max_type, sum_type, is_natural, target
):
    attributes = "decomposition_config = {use_exp2 = false}, " * is_natural
    (op,) = read_text(tmp_path, online(max_type, sum_type, attributes))
    kernel = attnc.compile(op, target, emulate=target != "host")
    if target == "host":
        kernel.save(tmp_path / "kernel")
        kernel = attnc.load(tmp_path / "kernel")
        assert cli("run", tmp_path / "kernel", "--check", "--scale=20", "--dims=key=9")[0] == 0
    types = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
    q, k, unit = Q.copy(), K.copy(), 1 if is_natural else np.log(2)
    q[..., 0], k[..., 0] = 8, 17
    rows = np.zeros((2, 5))
    state = np.zeros_like(Q), (rows - 60000).astype(types[max_type]), rows.astype(types[sum_type])
    for part in (slice(3), slice(3, None)):
        state = kernel(q, k[:, part], V[:, part], *state)
    out, peak, total = (x.astype(float) for x in state)
    weights = np.exp(scores(q, k, 0.5) - peak[..., None] * unit)
    assert_close(peak * unit, scores(q, k, 0.5).max(-1), 2**-8)
    assert_close(total, weights.sum(-1), 1e-3 if sum_type == "f16" else 1e-4)
    assert_close(out, weights @ V, 1e-4)
