"""`layout`: any order of axes, and several axes or none in each role."""

import numpy as np
import pytest
from support.accuracy import assert_accurate, check, plain
from support.arrays import normal, qkv
from support.marks import first
from support.random_calls import pick, random_schedule
from support.running import interpreted

import attnc

# The letters of the batch, query, key, head_dim and value_dim axes.
ROLES = [
    ("bh", "q", "k", "d", "v"),
    ("xyz", "mn", "k", "d", "v"),
    ("x", "m", "kl", "de", "vw"),
    ("", "qm", "lk", "de", "vw"),
    ("x", "", "k", "d", "v"),
    ("x", "m", "", "d", "v"),
    ("x", "m", "k", "", "v"),
    ("x", "m", "k", "d", ""),
    ("", "", "k", "", ""),
    ("", "", "", "", ""),
]


def random_layout(rng, roles, longest):
    """The call, and a function that checks its result as [batch, query, value_dim]."""
    batch, query, key, head_dim, value_dim = roles
    sizes = {x: int(rng.integers(1, 4)) for x in batch}
    for role, most in zip(roles[1:], (longest, longest, 20, 20), strict=True):
        sizes |= {x: int(rng.integers(2, most ** (1 / len(role)) + 2)) for x in role}
    parts = [(query, head_dim), (key, head_dim), (key, value_dim), (query, key), (query, value_dim)]
    spelled = ["".join(rng.permutation(list(batch + a + b))) for a, b in parts]
    q, k, v, mask = (np.asarray(normal(rng, [sizes[x] for x in each])) for each in spelled[:4])
    mask = np.asarray(pick(rng, [mask, mask > -0.5]))

    def matrices(array, letters, *groups):
        array = np.einsum(f"{letters}->{batch}{''.join(groups)}", array)
        return array.reshape([int(np.prod([sizes[x] for x in g])) for g in (batch, *groups)])

    def verify(out, lse):
        arrays = zip((q, k, v, mask, out), spelled, parts, strict=True)
        *inputs, flat_mask, flat_out = (matrices(x, letters, *g) for x, letters, g in arrays)
        flat_lse = matrices(lse, "".join(x for x in spelled[4] if x not in value_dim), query)
        assert_accurate((flat_out, flat_lse), *inputs, mask=flat_mask, oracle=plain)

    layout = f"{','.join(spelled[:4])}->{spelled[4]}"
    return (q, k, v), {"layout": layout, "mask": mask, "return_lse": True}, verify


@pytest.mark.parametrize("seed", first(len(ROLES), range(2 * len(ROLES))))
def test_random_layouts(seed):
    rng = np.random.default_rng(seed)
    arrays, options, verify = random_layout(rng, ROLES[seed % len(ROLES)], pick(rng, (14, 90)))
    options["schedule"] = random_schedule(rng) if seed >= len(ROLES) else None
    verify(*attnc.attention(*arrays, **options))
    verify(*interpreted("tile")(*arrays, **options))
    out, lse = attnc.reference(*arrays, **options)
    verify(out.astype(np.float32), lse.astype(np.float32))


@pytest.mark.parametrize("roles", ROLES[1:4], ids="-".join)
def test_layouts_in_lane_ir(rng, roles):
    arrays, options, verify = random_layout(rng, roles, 9)
    verify(*interpreted("lane")(*arrays, **options))


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("layout", ["bqhd,bkhd,bkhv->bqhv", "qbhd,hbdk,vkhb->vhqb"])
def test_options_follow_the_letters(rng, layout, queries):
    q, k, v = qkv(rng, queries, 50, batch=(3,), group=2, dv=9)
    options = {
        "causal": True,
        "q_offset": [3, 20, 49],
        "kv_lengths": [50, 31, 44],
        "sinks": normal(rng, (4,)),
        "mask": normal(rng, (3, 4, queries, 50)),
        "score_mod": lambda score, b, h, p, key: score + (b - h) * (p - key) / 64,
    }
    *inputs, result = layout.replace("->", ",").split(",")
    usual = zip((q, k, v), ("bhqd", "bhkd", "bhkv"), inputs, strict=True)
    moved = [np.einsum(f"{old}->{new}", x).copy() for x, old, new in usual]
    out = attnc.attention(*moved, layout=layout, **options)
    assert_accurate(np.einsum(f"{result}->bhqv", out), q, k, v, oracle=plain, **options)


@pytest.mark.parametrize(
    ("layout", "lacking"),
    [("bhqd,hkd,hkv->bhqv", "kv"), ("hqd,bhkd,bhkv->bhqv", "q"), ("bhqd,bhkd,hkv->bhqv", "v")],
)
def test_an_operand_without_the_batch_axis(rng, layout, lacking):
    q, k, v = (
        x[0] if name in lacking else x for name, x in zip("qkv", qkv(rng, 20, 33), strict=True)
    )
    options = {"kv_lengths": [33, 12]}
    out = attnc.attention(q, k, v, layout=layout, **options)
    assert_accurate(out, q, k, v, oracle=plain, **options)


def test_k_and_v_without_the_head_axis(rng):
    q, k, v = qkv(rng, 20, 20, heads=1, group=3)
    options = {"causal": True, "sinks": normal(rng, (3,))}
    out = attnc.attention(q, k[:, 0], v[:, 0], layout="bhqd,bkd,bkv->bhqv", **options)
    assert_accurate(out, q, k, v, oracle=plain, **options)


@pytest.mark.parametrize(
    "leading",
    [
        ((), (), ()),
        ((4,), (), ()),
        ((), (2,), (2,)),
        ((3, 4), (2,), (2,)),
        ((3, 4), (1, 4), (3, 1)),
        ((3, 4), (3, 2), (1, 1)),
        ((1, 1), (3, 2), (3, 2)),
        ((2, 1, 2), (3, 2), (1, 1, 2)),
    ],
    ids=str,
)
def test_leading_axes_broadcast(rng, leading):
    q, k, v = (normal(rng, (*x, n, 16)) for x, n in zip(leading, (19, 30, 30), strict=True))
    check(q, k, v, oracle=plain)


@pytest.mark.parametrize("layout", ["bhmd,bhkd,bhkn->bhmn", "xhid,xhjd,xhjv->xhiv"])
def test_a_mask_without_letters_is_batch_heads_queries_keys_whatever_the_letters(layout):
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 4, 4, 4, 4))
    mask = random.standard_normal((4, 4, 4, 4))
    result = attnc.attention(q, k, v, mask=mask, layout=layout)
    np.testing.assert_allclose(result, attnc.reference(q, k, v, mask=mask), atol=1e-13)
