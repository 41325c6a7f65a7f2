"""Ops from MLIR give what their text means, by formulas written apart from the compiler."""

import ml_dtypes
import numpy as np
import pytest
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
    wrapped_formula,
)

import attnc

Q, K, V = normal((2, 5, 4), (2, 7, 4), (2, 7, 4))
SPELLINGS = {
    "no scale": (function("", "", scale=False), 1),
    "implied maps": (function("", ""), 0.5),
    "four maps": (function(f"{{{maps('q', 'k', 'v', 'out')}}}", ""), 0.5),
    "five maps": (function(f"{{{maps()}}}", ""), 0.5),
    "a region": (function(f"{{{maps()}}}"), 0.5),
    "properties": (function(), 0.5),
    "one line": (" ".join(function().split()), 0.5),
}


def run_text(folder, text, *arguments, **options):
    (op,) = read_text(folder, text)
    return attnc.compile(op)(*arguments, **options)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling(tmp_path, name):
    text, scale = SPELLINGS[name]
    assert_close(run_text(tmp_path, text, Q, K, V), weighted(scores(Q, K, scale), V))


def test_first_form_says_what_it_assumes_and_takes_a_scale(tmp_path):
    text = function("{transpose_v = true}", "", scale=False, v="2x4x7")
    kernel = attnc.compile(*read_text(tmp_path, text))
    assert "1 is assumed" in kernel.report["notes"][0]
    assert_close(kernel(Q, K, V.swapaxes(1, 2), scale=0.3), weighted(scores(Q, K, 0.3), V))


@pytest.mark.parametrize(("queries", "keys"), [(101, 67), (49, 21)])
def test_a_cpu_schedule_is_followed_on_dynamic_shapes(queries, keys):
    kernel = compiled("dynamic")
    shapes = (3, queries, 24), (3, keys, 24), (3, 12, keys), (queries, keys)
    q, k, v, mask = normal(*shapes, dtype=np.float16)
    wanted = weighted(scores(q, k, 0.25) + mask, v.swapaxes(1, 2))
    assert_close(kernel(q, k, v, mask=mask), wanted, 2e-3)
    schedule = kernel.report["schedule"]
    assert (schedule["query_tile"], schedule["key_tile"]) == (48, 20)
    assert any("vector_common_parallel" in note for note in kernel.report["notes"])


@pytest.mark.thorough
def test_a_files_schedule_is_adapted_but_a_users_is_not():
    limit = compiled("dynamic").report["memory_bytes"] // 3
    report = compiled("dynamic", memory_limit=limit).report
    assert report["memory_bytes"] <= limit
    assert any("does not fit" in note for note in report["notes"])
    with pytest.raises(attnc.ScheduleError):
        compiled("dynamic", memory_limit=limit, schedule=attnc.Schedule(48, 20))


@pytest.mark.parametrize(
    ("attributes", "scale", "wanted"),
    [
        ("lowering_config = #iree_codegen.lowering_config<tile_sizes = [[1, 8]]>", False, (8, 8)),
        (
            "lowering_config = #iree_codegen.lowering_config<"
            "tile_sizes = [[1, 4, 0, 0, 2], [0, [2], 0, 0, 0], [0, 0, 2, 3, 0]]>",
            True,
            (4, 3, 2, 2),
        ),
        (
            "compilation_info = #iree_codegen.compilation_info<lowering_config = "
            "#iree_gpu.lowering_config<{workgroup = [1, 64, 0, 0, 0], partial_reduction = "
            "[0, 0, 0, 32, 0]}>, translation_info = #iree_codegen.translation_info<"
            "LLVMGPUVectorDistribute workgroup_size = [64, 4] subgroup_size = 64, {mma_schedule = "
            "#iree_gpu.mma_schedule<subgroup_m_count = 4, subgroup_n_count = 1>}>>",
            True,
            (64, 32, None, None, None, (4, 1, 1)),
        ),
    ],
)
def test_configurations_become_schedules(tmp_path, attributes, scale, wanted):
    (op,) = read_text(tmp_path, function(f"{{{attributes}}}", "", scale=scale))
    assert op.advice.schedule == attnc.Schedule(*wanted)
    assert op.advice.for_gpu == ("gpu" in attributes)
    assert_close(attnc.compile(op)(Q, K, V), weighted(scores(Q, K, 0.5 if scale else 1), V))


def test_a_dispatch_with_its_normalising_generic_is_plain_attention():
    kernel = compiled("dispatch")
    q, k, v = normal(*[(2, 37, 16)] * 3, dtype=np.float16)
    mask = np.random.default_rng(0).integers(-4, 4, (37, 37), np.int8)
    mask[3] = 2
    wanted = weighted(np.where(mask & 1, scores(q, k, 0.25), -np.inf), v).swapaxes(0, 1)
    assert_close(kernel(q, k, v, mask), wanted, 2e-3)
    report = kernel.report
    assert report["file_schedule"]["value_tile"] == 8
    assert report["score_repeats"] == 1
    assert any("sized for a GPU" in note for note in report["notes"])
    assert not any("Left out" in note for note in report["notes"])


@pytest.mark.parametrize(("rows", "schedule"), [(40, attnc.Schedule(value_tile=8)), (1, None)])
def test_carried_state_continues_a_softmax(rows, schedule):
    kernel = compiled("carried", schedule=schedule)
    q, k, v = normal((2, rows, 8), (2, 2600, 8), (2, 2600, 20))
    mask = np.random.default_rng(0).integers(-4, 4, (rows, 2600), np.int8)
    mask[0, :100] = 2
    lowest = np.full((rows, 2), np.finfo(np.float32).min)
    state = np.zeros((2, rows, 20), np.float32), lowest, np.zeros_like(lowest)
    for part in (slice(100), slice(100, None)):
        state = kernel(q, k[:, part], v[:, part], mask[:, part], *state)
        assert np.isfinite(state[1]).all()
    logits = np.where(mask & 1, scores(q, k, 0.5), -np.inf)
    assert_close(state[1].T, logits.max(-1) / np.log(2))
    assert_close(state[2].T, np.exp(logits - logits.max(-1, keepdims=True)).sum(-1), 1e-4)
    assert_close(state[0] / state[2].T[..., None], weighted(logits, v))


def test_a_function_keeps_its_own_arguments_and_its_mask_is_compiled_in():
    (op,) = attnc.read_mlir(fixture("wrapped"))
    assert op.op.mask_mod and not op.op.mask and not op.op.score_mod
    x, kv = normal((1, 70, 2, 8), (2, 150, 16))
    assert_close(attnc.compile(op)(x, kv), wrapped_formula(x, kv))


@pytest.mark.parametrize("width", [3, 50])
def test_a_region_sees_positions_constants_and_arguments(width):
    q, k, v = normal(*[(2, 230, 8)] * 3)
    distance = np.arange(230)[:, None] - np.arange(230)
    logits = 2 * np.tanh(scores(q, k, 0.7) / 2) + np.array([-0.5, -0.125])[:, None, None] * distance
    logits[:, (distance < 0) | (distance >= width)] = -np.inf
    assert_close(compiled("region")(q, k, v, 0.7, width), weighted(logits, v))


def test_integer_ops_round_and_wrap_as_mlir_does(tmp_path):
    body = region(
        "%i = iree_linalg_ext.index 1 : index",
        "%j = iree_linalg_ext.index 3 : index",
        "%d = arith.subi %i, %j : index",
        "%three = arith.constant 3 : i8",
        "%byte = arith.index_cast %d : index to i8",
        "%a = arith.divsi %byte, %three : i8",
        "%b = arith.remsi %byte, %three : i8",
        "%c = arith.remui %byte, %three : i8",
        "%ab = arith.muli %a, %b : i8",
        "%abc = arith.addi %ab, %c : i8",
        "%bias = arith.sitofp %abc : i8 to f32",
        "%low = arith.cmpf ult, %score, %bias : f32",
        "%new = arith.select %low, %bias, %score : f32",
    )
    d = np.arange(5)[:, None] - np.arange(7)
    wanted = weighted(np.maximum(scores(Q, K, 0.5), np.fix(d / 3) * np.fmod(d, 3) + d % 256 % 3), V)
    assert_close(run_text(tmp_path, function(region=body), Q, K, V), wanted)


def test_each_op_of_a_model_stands_alone_and_names_what_is_left_out():
    grouped, causal = map(attnc.compile, attnc.read_mlir(fixture("model")))
    q, v, x = normal((1, 4, 20, 2), (1, 2, 3, 2), (1, 4, 33, 2))
    k, keep = (np.arange(12) / 4 - 1).reshape(v.shape), np.array([[True, False, True]])
    logits = np.where(keep, scores(q, k.repeat(2, 1), 0.75), -np.inf)
    assert_close(grouped(q, v, keep), weighted(logits, v.repeat(2, 1)))
    notes = " ".join(grouped.report["notes"])
    assert "torch.aten.gelu (line 12)" in notes and "torch.aten.relu (line 14)" in notes
    out, lse = causal(q, x, x)
    logits = np.where(np.tri(20, 33, dtype=bool), scores(q, x, 2**-0.5), -np.inf)
    assert_close(out, weighted(logits, x))
    assert_close(lse, np.log(np.exp(logits).sum(-1)))


@pytest.mark.parametrize(
    "spelled",
    [
        str(K.tolist()),
        str(K.tolist()).replace("],", "], // row -> 1\n"),
        f'"0x{K.tobytes().hex()}"',
        "0.25",
    ],
    ids=["list", "comments", "hex", "splat"],
)
def test_constant_operands(tmp_path, spelled):
    before = f"\n%keys = util.unfoldable_constant dense<{spelled}> : tensor<2x7x4xf32>"
    text = function(before=before).replace("ins(%q, %k,", "ins(%q, %keys,")
    k = np.full_like(K, 0.25) if spelled == "0.25" else K
    assert_close(run_text(tmp_path, text, Q, K * 0, V), weighted(scores(Q, k, 0.5), V))


def test_dynamic_head_sizes_and_several_axes_in_a_role(tmp_path):
    listed = ["m1, b, m0, k1", "k2a, k2b, k1, b", "n, k2b, k2a", "", "n, m0, b, m1"]
    listed = ", ".join(f"affine_map<(b, m0, m1, k1, k2a, k2b, n) -> ({x})>" for x in listed)
    four, three = "tensor<?x?x?x?xbf16>", "tensor<?x?x?xbf16>"
    text = f"""func.func @f(%q: {four}, %k: {four}, %v: {three}, %s: bf16, %o: {four}) -> {four} {{
      %0 = iree_linalg_ext.attention {{indexing_maps = [{listed}]}}
        ins(%q, %k, %v, %s : {four}, {four}, {three}, bf16) outs(%o : {four}) {YIELD} -> {four}
      return %0 : {four} }}"""
    q, k, v, o = normal(
        (9, 2, 3, 6), (5, 4, 6, 2), (7, 4, 5), (7, 3, 2, 9), dtype=ml_dtypes.bfloat16
    )
    weights = np.exp(0.5 * np.einsum("mbgd,ijdb->gbmij", q.astype(float), k.astype(float)))
    wanted = np.einsum("gbmij,nji->ngbm", weights, v.astype(float)) / weights.sum((-1, -2))
    assert_close(run_text(tmp_path, text, q, k, v, 0.5, o), wanted, 2e-2)


def test_a_round_trip_through_a_narrow_type_rounds(tmp_path):
    type, same = "tensor<2x7x4xf32>", "affine_map<(a, b, c) -> (a, b, c)>"
    before = f"""
      %coarse = linalg.generic {{indexing_maps = [{same}, {same}],
          iterator_types = ["parallel", "parallel", "parallel"]}}
          ins(%v : {type}) outs(%v : {type}) {{
        ^bb0(%x: f32, %unused: f32):
          %byte = arith.truncf %x : f32 to f8E5M2
          %wide = arith.extf %byte : f8E5M2 to f32
          linalg.yield %wide : f32
      }} -> {type}"""
    text = function(before=before).replace("%k, %v, %scale", "%k, %coarse, %scale")
    wanted = weighted(scores(Q, K, 0.5), V.astype(ml_dtypes.float8_e5m2))
    assert_close(run_text(tmp_path, text, Q, K, V), wanted)


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("arith.addi", np.not_equal),
        ("arith.maxsi", np.logical_and),
        ("arith.cmpi slt,", np.greater),
    ],
)
def test_an_i1_wraps_and_its_true_is_negative(tmp_path, line, meaning):
    body = region(
        "%i = iree_linalg_ext.index 1 : index",
        "%j = iree_linalg_ext.index 3 : index",
        "%a = arith.index_cast %i : index to i1",
        "%b = arith.index_cast %j : index to i1",
        f"%bit = {line} %a, %b : i1",
        "%new = arith.uitofp %bit : i1 to f32",
    )
    logits = meaning(np.arange(5)[:, None] % 2, np.arange(7) % 2).astype(float)
    assert_close(run_text(tmp_path, function(region=body), Q, K, V), weighted(logits, V))


@pytest.mark.parametrize(
    "maker",
    [
        "affine.apply affine_map<()[s] -> (-s + (s * 5) ceildiv 2 - 1 mod 1)>()[%n]",
        "tensor.extract %t[%n] : tensor<4xindex>",
    ],
)
def test_a_region_takes_a_number_that_is_computed_or_else_given(tmp_path, maker):
    body = region(
        "%j = iree_linalg_ext.index 3 : index",
        "%least = arith.minsi %j, %limit : index",
        "%new = arith.sitofp %least : index to f32",
    )
    text = function(region=body, before=f"\n%limit = {maker}")
    text = text.replace("@main(", "@main(%n: index, %t: tensor<4xindex>, ")
    logits = np.minimum(np.arange(7), 3) + np.zeros((5, 1))
    assert_close(run_text(tmp_path, text, 2, np.array([0, 0, 3, 0]), Q, K, V), weighted(logits, V))
    with pytest.warns(UserWarning, match="takes them as q, k, v, number0"):
        assert_close(run_text(tmp_path, text, Q, K, V, 3), weighted(logits, V))


def test_sizes_are_read_from_buffer_views(tmp_path):
    text = fixture("wrapped").read_text()
    for old, view in (
        ("%0, %c1 : tensor<1x?x2x8xf32>", "x"),
        ("%1, %c1 : tensor<2x?x16xf32>", "kv"),
    ):
        new = f"hal.buffer_view.dim<%{view} : !hal.buffer_view>[1] : index"
        text = text.replace(f"tensor.dim {old}", new)
    assert text.count("buffer_view.dim") == 2
    x, kv = normal((1, 70, 2, 8), (2, 150, 16))
    assert_close(run_text(tmp_path, text, x, kv), wrapped_formula(x, kv))


def test_a_parameter_is_an_argument(tmp_path):
    before = '\n%keys = flow.tensor.constant #flow.parameter.named<"m"::"k"> : tensor<2x7x4xf32>'
    (op,) = read_text(tmp_path, function(before=before).replace("%q, %k,", "%q, %keys,"))
    assert [x.name for x in op.arguments] == ["q", "k", "v"]
    assert "Left out: flow.tensor.constant" in op.notes[0]


def test_a_call_with_no_results_is_an_op_of_its_own(tmp_path):
    text = function().replace("  return", "  call @show(%out) : (tensor<2x5x4xf32>) -> ()\n return")
    assert_close(run_text(tmp_path, text, Q, K, V), weighted(scores(Q, K, 0.5), V))


def test_an_op_around_it_is_named(tmp_path):
    text = function(before="\n%made = scf.forall (%i) in (2) -> (tensor<2x5x4xf32>) {")
    text = text.replace("  return %out", "scf.yield %out : tensor<2x5x4xf32> }\nreturn %made")
    (op,) = read_text(tmp_path, text)
    assert "Left out: scf.forall (line 4) around it" in op.notes[-2]
    assert "The op runs alone" in op.notes[-1]


def test_a_scale_attribute_needs_no_type(tmp_path):
    text = function("{scale = 0.25}", "", scale=False).replace("iree_linalg_ext", "tm_tensor")
    assert read_text(tmp_path, text)[0].options.scale == 0.25


def test_a_tile_out_of_range_is_dropped_with_a_note(tmp_path):
    config = "#iree_cpu.lowering_config<distribution = [1, 4], vector_reduction = [0,0,0,9999999]>"
    (op,) = read_text(tmp_path, function(f"{{lowering_config = {config}}}"))
    assert op.advice.schedule == attnc.Schedule(4) and "key_tile, 9999999" in op.notes[0]


def test_a_keyword_supplies_only_the_argument_that_it_names():
    kernel, (q, k, v) = compiled("region"), normal(*[(2, 9, 8)] * 3)
    with pytest.raises(attnc.InputError, match="takes 5 arguments"):
        kernel(q, k, v, 0.7, scale=3)
    for width in (2.7, np.nan, 2.0**70):
        with pytest.raises(attnc.InputError, match="but the function takes"):
            kernel(q, k, v, 0.7, width)


def test_a_mask_and_a_scale_by_keyword_in_either_order(tmp_path):
    listed = maps("q", "k", "v", "scale", "mask", "out", mask="m, k2")
    text = function(f"<{listed}>").replace("%scale :", "%s, %mask :")
    text = text.replace(", f32)", ", f32, tensor<5x7xf32>)")
    text = text.replace(") -> tensor", ", %s: f32, %mask: tensor<5x7xf32>) -> tensor", 1)
    (mask,) = normal((5, 7))
    got = run_text(tmp_path, text, Q, K, V, mask=mask, scale=0.3)
    assert_close(got, weighted(scores(Q, K, 0.3) + mask, V))


def test_a_constant_that_is_returned_is_a_copy(tmp_path):
    text = function(before="\n%c = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>")
    kernel = attnc.compile(*read_text(tmp_path, text.replace("return %out", "return %out, %c")))
    kernel(Q, K, V)[1][:] = 0
    assert kernel(Q, K, V)[1].tolist() == [1, 2]


def test_a_repeated_call_reads_its_own_arrays(tmp_path):
    kernel = attnc.compile(
        *read_text(tmp_path, function().replace("ins(%q, %k, %v", "ins(%q, %v, %k"))
    )
    strided = np.repeat(V, 2, -1)[..., ::2]
    for q, k, v in [(Q, K, K), (Q, K, V), (-Q, V, K), (Q, K, strided), (Q, K, strided[::-1])] * 2:
        assert_close(kernel(q, k, v), weighted(scores(q, v, 0.5), k))


def test_torch_in_gives_torch_out(tmp_path):
    torch = pytest.importorskip("torch")
    out = run_text(tmp_path, function(), *map(torch.from_numpy, (Q, K, V)))
    assert isinstance(out, torch.Tensor)
    assert_close(out.numpy(), weighted(scores(Q, K, 0.5), V))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((Q, K), "takes 3 arguments"),
        ((Q[:, :4], K, V), "takes 2x5x4xf32"),
        ((Q, K, V.astype(float)), "type float64"),
        ((Q, K, "v"), "is a str"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, arguments, cause):
    with pytest.raises(attnc.InputError, match=cause):
        run_text(tmp_path, function(), *arguments)


def test_dynamic_sizes_that_disagree_are_refused():
    q, k, v, mask = normal((3, 40, 24), (3, 9, 24), (3, 12, 8), (40, 9), dtype=np.float16)
    with pytest.raises(attnc.InputError, match="9 against 8"):
        compiled("dynamic")(q, k, v, mask)
