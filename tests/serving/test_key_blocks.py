import numpy as np
import pytest
import torch
from support.accuracy import assert_accurate
from support.arrays import as_torch, assert_same_bits, guarded_bytes, normal, pack, paginate, qkv
from support.caches import as_mask, cache, check_listed, masked, some_blocks, stands_for
from support.differentiate import assert_near, both_passes, exact
from support.marks import first, thorough
from support.running import emulated, interpreted
from support.vulkan import on_vulkan, use

import attnc

# Queries, heads of the lists, and the block size. There are 2 KV heads and 4 query heads.
FORMS = {
    "decoding": (1, 2, (1, 16)),
    "tiles": (70, 2, (32, 8)),
    "each query and head": (9, 4, (1, 5)),
    "each head": (70, 4, (20, 64)),
    "single keys": (70, 1, (3, 1)),
    "one block of rows": (40, 1, (1000, 128)),
    "tall": (300, 2, (256, 32)),
}
RULES = {
    "none": {},
    "band": {"window": (70, 0), "q_offset": "end", "kv_lengths": [203, 150]},
    "mods": {
        "mask_mod": lambda b, h, p, key: (p + key + h) % 5 != b,
        "score_mod": lambda score, b, h, p, key: score + (key - p) / 100,
        "return_lse": True,
    },
}
KEYS = 203


def inputs(rng, form, dtype="f32"):
    queries, heads, size = FORMS[form]
    blocks = -(-KEYS // size[1])
    lists = some_blocks(rng, (2, heads, -(-queries // size[0]), blocks // 2 + 1), blocks)
    return qkv(rng, queries, KEYS, group=2, dtype=dtype), {"key_blocks": lists, "block_size": size}


@pytest.mark.parametrize("rules", first(1, ["band", "none", "mods"]))
@pytest.mark.parametrize("form", first(4, FORMS))
def test_forward(rng, form, rules):
    operands, lists = inputs(rng, form)
    check_listed(*operands, **lists, **RULES[rules])


@pytest.mark.parametrize("form", first(1, ["tiles", "decoding"]))
def test_with_a_mask_and_in_bf16(rng, form):
    operands, lists = inputs(rng, form, "bf16")
    mask = rng.random((FORMS[form][0], KEYS)) < 0.7
    check_listed(*operands, **lists, mask=mask, sinks=normal(rng, 4))


def test_the_reference_follows_the_lists(rng):
    for form in FORMS:
        operands, lists = inputs(rng, form)
        expected = attnc.reference(*operands, **masked(lists, 4, FORMS[form][0], KEYS))
        np.testing.assert_allclose(attnc.reference(*operands, **lists), expected, atol=1e-14)


def test_order_repeats_and_type_change_no_bit(rng):
    operands, options = inputs(rng, "tiles")
    lists, expected = options.pop("key_blocks"), None
    tidy = np.where((lists < 0) | (lists > 99), 255, lists)
    for each in (lists, lists[..., ::-1], np.tile(lists, 3), tidy.astype("u1"), as_torch(tidy)):
        found = attnc.attention(*operands, key_blocks=each, **options)
        assert_same_bits(found, expected := found if expected is None else expected)


def test_lists_that_broadcast_or_are_empty(rng):
    (q, k, v), options = inputs(rng, "tiles")
    for lists in (options["key_blocks"][0], options["key_blocks"][:1, :1]):
        check_listed(q, k, v, key_blocks=lists, block_size=(32, 8))
    nothing = np.zeros((1, 3, 0), int)
    out, lse = attnc.attention(q, k, v, key_blocks=nothing, block_size=(32, 8), return_lse=True)
    assert not out.any()
    assert (lse == -np.inf).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_other_blocks_are_never_touched(rng, queries):
    """They lie in memory that faults."""
    page = guarded_bytes(4096, "start").view("f4").reshape(64, 16)
    page[...] = normal(rng, page.shape)
    before = np.lib.stride_tricks.as_strided(page[::-1], (128, 16), (-64, 4))[::-1]
    k = np.lib.stride_tricks.as_strided(before, (192, 16), (64, 4))
    q, lists = normal(rng, (queries, 16)), [[[5, 4, 7, 6]]]
    out = attnc.attention(q, k, k, key_blocks=lists, block_size=(64, 16))
    assert_accurate(out, q, page, page)


@pytest.mark.parametrize("level", first(1, ["lane", "tile"]))
def test_no_access_strays(rng, level):
    q, k, v = qkv(rng, 20, 37, batch=(1,), heads=1)
    lists = some_blocks(rng, (1, 1, 2, 4), 8)
    check_listed(
        q, k, v, interpreted(level), key_blocks=lists, block_size=(17, 5), causal=True, q_offset=9
    )


def test_long_lists_are_split(rng):
    q, k, v = qkv(rng, 1, 9000, group=2)
    check_listed(q, k, v, key_blocks=some_blocks(rng, (2, 2, 1, 900), 563), block_size=(1, 16))


def _packed(rng, heads):
    (q, k, v), queries, keys = qkv(rng, 24, 60, batch=(3,), group=2), [24, 1, 7], [60, 33, 7]
    lists = some_blocks(rng, (3, heads, 24, 4), 8)
    (tokens, q_starts), (listed, _) = pack(q, queries), pack(lists, queries)
    mask = as_mask(lists, (1, 8), 4, 24, 60)
    options = {"q_starts": q_starts, "key_blocks": listed, "block_size": (1, 8), "causal": True}
    each = [
        (q[b, :, :n], k[b, :, :length], v[b, :, :length], mask[b, :, :n, :length])
        for b, (n, length) in enumerate(zip(queries, keys, strict=True))
    ]
    return tokens, k, v, keys, options, each


@pytest.mark.parametrize("run", [None, thorough(emulated("sm_80"))])
@pytest.mark.parametrize("heads", first(1, [2, 4]))
def test_pages_and_packed_queries(rng, heads, run):
    q, k, v, keys, options, each = _packed(rng, heads)
    k, v, table = paginate(rng, k, v, keys, 5)
    out = (run or attnc.paged_attention)(q, k, v, page_table=table, kv_lengths=keys, **options)
    for found, (*operands, mask) in zip(np.split(out, [24, 25]), each, strict=True):
        assert_accurate(found.swapaxes(0, 1), *operands, mask=mask, causal=True, q_offset="end")


@pytest.mark.thorough
def test_a_layout_and_a_quantised_cache(rng):
    (q, _, _), lists = inputs(rng, "each head")
    k, v = (cache(rng, (2, KEYS, 2, 16), "int4", (1, 1, 1, 8)) for _ in "kv")
    out = attnc.attention(q, k, v, layout="bhqd,bkhd,bkhv->bhqv", **lists)
    k, v = (stands_for(x).swapaxes(1, 2).astype("f4") for x in (k, v))
    assert_accurate(out, q, k, v, **masked(lists, 4, 70, KEYS))


def check_backward(rng, form, dtype="f32", target=None, **rules):
    operands, lists = inputs(rng, form, dtype)
    rules.pop("return_lse", None)
    found, d_out, d_lse = both_passes(*operands, target=target, **lists, **rules)
    expected = exact(*operands, d_out, d_lse, **masked(lists | rules, 4, FORMS[form][0], KEYS))
    if "mask" in found:
        expected["mask"] = expected["mask"].sum((0, 1))
    assert_near(found, expected, d_out.dtype)


@pytest.mark.parametrize(
    ("form", "rules"), first(1, [(form, rules) for rules in ("band", "mods") for form in FORMS][1:])
)
def test_backward(rng, form, rules):
    check_backward(rng, form, **RULES[rules])


@pytest.mark.thorough
def test_the_gradient_of_a_mask(rng):
    check_backward(rng, "each head", mask=normal(rng, (70, KEYS)), sinks=normal(rng, 4))


@pytest.mark.parametrize("target", first(1, [None, "sm_80"]))
@pytest.mark.parametrize("heads", first(1, [4, 2]))
def test_backward_of_packed_sequences(rng, heads, target):
    q, k, v, keys, options, each = _packed(rng, heads)
    (k, kv_starts), (v, _) = pack(k, keys), pack(v, keys)
    target = target and attnc.calls.devices.Emulated(attnc.backends.targets.find_target(target))
    found, *seeds = both_passes(q, k, v, kv_starts=kv_starts, target=target, **options)
    parts = [
        exact(*x[:3], *(y.swapaxes(0, 1) for y in own), mask=x[3], causal=True, q_offset="end")
        for x, *own in zip(each, *(np.split(x, [24, 25]) for x in seeds), strict=True)
    ]
    expected = {x: np.concatenate([part[x] for part in parts], 1).swapaxes(0, 1) for x in "qkv"}
    assert_near(found, expected, q.dtype)


def test_autograd_keeps_the_lists_as_they_were(rng):
    operands, options = inputs(rng, "tiles")
    options |= RULES["band"]
    leaves, lists = (
        [as_torch(x).requires_grad_() for x in operands],
        as_torch(options["key_blocks"]),
    )
    out = attnc.attention(*leaves, **options | {"key_blocks": lists})
    lists.zero_()
    found = dict(zip("qkv", torch.autograd.grad(out.sum(), leaves), strict=True))
    assert_near(found, exact(*operands, np.ones(out.shape), **masked(options, 4, 70, KEYS)), "f4")


@pytest.mark.parametrize("target", first(1, ["sm_80", "sm_90a", "gfx942", "gfx1100", "vulkan"]))
@pytest.mark.parametrize(
    ("form", "rules"),
    first(1, [("tiles", "band"), ("decoding", "none"), ("tall", "mods"), ("each head", "mods")]),
)
def test_on_gpus(rng, target, form, rules):
    operands, lists = inputs(rng, form, "f16")
    check_listed(*operands, emulated(target), **lists, **RULES[rules])


@pytest.mark.parametrize("target", first(0, ["sm_80", "gfx942"]))
def test_backward_on_gpus(rng, target):
    gpu = attnc.calls.devices.Emulated(attnc.backends.targets.find_target(target))
    check_backward(rng, "tiles", "bf16", gpu, **RULES["band"])


@pytest.mark.thorough
def test_on_vulkan_in_pieces(rng, monkeypatch):
    use(monkeypatch, binding_bytes=16384)
    operands, lists = inputs(rng, "tiles")
    check_listed(*operands, on_vulkan, **lists)


def test_a_saved_kernel_takes_new_lists(rng, tmp_path):
    operands, options = inputs(rng, "decoding")
    attnc.compile(attnc.describe(*operands, **options)).save(tmp_path / "kernel")
    kernel = attnc.load(tmp_path / "kernel")
    assert_same_bits(kernel(*operands), attnc.attention(*operands, **options))
    check_listed(*operands, kernel, key_blocks=some_blocks(rng, (1, 1, 3), 13), block_size=(1, 16))
    with pytest.raises(attnc.InputError, match="disagree on key_blocks or block_size"):
        kernel(*operands, block_size=(1, 8))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"block_size": None}, "key_blocks needs block_size"),
        ({"key_blocks": None}, "block_size is given without key_blocks"),
        ({"block_size": 8}, "give a pair"),
        ({"block_size": (0, 8)}, "whole numbers from 1"),
        ({"block_size": (32, 8.0)}, "whole numbers from 1"),
        ({"key_blocks": np.zeros((2, 2, 3, 4))}, "give integers"),
        ({"key_blocks": np.zeros((2, 3, 3, 4), int)}, r"needs \[2, heads, 3, n\]"),
        ({"key_blocks": np.zeros((2, 2, 2, 4), int)}, r"needs \[2, heads, 3, n\]"),
        ({"key_blocks": np.zeros((3, 2, 3, 4), int)}, r"needs \[2, heads, 3, n\]"),
        ({"key_blocks": np.zeros(4, int)}, r"needs \[2, heads, 3, n\]"),
    ],
)
def test_bad_lists(rng, change, words):
    operands, options = inputs(rng, "tiles")
    with pytest.raises(attnc.InputError, match=words):
        attnc.attention(*operands, **options | change)


def test_packed_tokens_have_a_list_each(rng):
    q, k, v, keys, options, _ = _packed(rng, 2)
    (k, kv_starts), (v, _) = pack(k, keys), pack(v, keys)
    with pytest.raises(attnc.InputError, match=r"give \(1, 8\)"):
        attnc.varlen_attention(q, k, v, kv_starts=kv_starts, **options | {"block_size": (2, 8)})
