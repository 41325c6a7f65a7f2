"""Rows of tables, against the same function run on one position at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as functional
from support.accuracy import check
from support.arrays import as_numpy, as_torch, qkv
from support.marks import first, thorough
from support.running import emulated
from torch import nn

import attnc

RUNS = {"cpu": attnc.attention, "gpu": emulated("sm_80")}
QUERIES, KEYS = 6, 40
_random = torch.Generator().manual_seed(0)
A, B = torch.randn(2, QUERIES, 20, generator=_random), torch.randn(KEYS, 20, generator=_random) / 4
XYZ, MATRIX = torch.randn(KEYS, 3, generator=_random), torch.randn(3, 3, generator=_random)
HALF, CELLS = XYZ.bfloat16(), torch.randint(-100, 100, (KEYS, 4), generator=_random).char()
BLOCKS = torch.randint(0, 3, (2, 2, QUERIES, 2), generator=_random)
EDGES, MANY_EDGES = torch.tensor([-9, 0, 0, 4]), torch.arange(-30, 7, 1.5)
with torch.random.fork_rng():
    torch.manual_seed(0)
    EMBEDDING, SINGLE = nn.Embedding(KEYS, 2), nn.Embedding(KEYS, 1)
    NETWORK = nn.Sequential(
        nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(), nn.Linear(4, 2, bias=False)
    ).eval()
    NORM, BILINEAR = nn.RMSNorm(3), nn.Bilinear(3, 3, 2)


def _moved(h, p, key):
    gap = XYZ[p].clone()
    gap -= XYZ[key]
    gap[0] *= 2
    x, y, z = gap
    return x * y + z


IN_TORCH = {
    "dot": lambda h, p, key: torch.dot(A[h, p], B[key]),
    "norm": lambda h, p, key: (XYZ[p] - XYZ[key]).norm(),
    "embedding": lambda h, p, key: EMBEDDING((p - key).abs())[h] + SINGLE(key).squeeze(-1),
    "bucketize": lambda h, p, key: torch.bucketize(p - key, MANY_EDGES, right=True) / 4,
    "network": lambda h, p, key: NETWORK(XYZ[p] - XYZ[key])[..., h],
    "few edges": lambda h, p, key: torch.bucketize(p - key, EDGES),
    "searchsorted": lambda h, p, key: torch.searchsorted(EDGES, p - key, side="right"),
    "matmul": lambda h, p, key: XYZ[p] @ MATRIX @ XYZ[key] + (MATRIX.T @ XYZ[key]).mean(),
    "einsum": lambda h, p, key: torch.einsum("...i,ij,...j->...", XYZ[p], MATRIX, XYZ[key]),
    "sums": lambda h, p, key: (A[h, p] * B[key]).sum(-1) + XYZ[key].prod() + B[key].var(),
    "norms": lambda h, p, key: (
        (torch.linalg.norm(XYZ[key], 1) + torch.linalg.vector_norm(XYZ[key], torch.inf, dim=-1))
        - torch.norm(XYZ[key], p=3)
        + torch.dist(XYZ[p], XYZ[key])
    ),
    "extremes": lambda h, p, key: (
        B[key].max() + B[key].min(-1).values + XYZ[key].amax(0) + B[key].argmax() / 8
    ),
    "truths": lambda h, p, key: (
        (XYZ[key] > 0).all() * 1.0 + (XYZ[key] > XYZ[p]).sum() + torch.isin(key, EDGES)
    ),
    "similar": lambda h, p, key: (
        functional.cosine_similarity(XYZ[p], XYZ[key], dim=-1)
        + functional.pairwise_distance(XYZ[p], XYZ[key])
    ),
    "softmax": lambda h, p, key: (
        XYZ[key].softmax(-1)[h] + XYZ[p].log_softmax(0)[h] * key / 40 + torch.logsumexp(B[key], -1)
    ),
    "whole array": lambda h, p, key: ((p - key)[..., None] * MATRIX[0]).cos().sum(-1),
    "slices": lambda h, p, key: XYZ[key, 1:].sum() + B[key][2::3][p - 3] + XYZ[:, 0][key],
    "outer": lambda h, p, key: (XYZ[p, :, None] * XYZ[key, None]).sum(0, keepdim=True).max(),
    "stack": lambda h, p, key: torch.cat([torch.stack([p, key]) / 9, XYZ[key]]).norm(),
    "row as index": lambda h, p, key: XYZ[BLOCKS[0, h, p] + key // 2].sum(),
    "bf16": lambda h, p, key: (HALF[p] * HALF[key]).sum() + HALF[key].mean(),
    "int8": lambda h, p, key: (CELLS[p] @ CELLS[key]) / 64 + (CELLS[p] - CELLS[key]).sum() / 99,
    "in place": _moved,
    "gather": lambda h, p, key: (
        EMBEDDING(key).gather(-1, h.unsqueeze(-1)).squeeze(-1)
        + torch.gather(MANY_EDGES, 0, p) * key / 999
        + torch.take_along_dim(XYZ[key].clone(), BLOCKS[0, h, p], -1).prod()
        + XYZ.index_select(0, key.reshape(1))[0, 1]
        + torch.embedding(XYZ, key)[[0, 2]].sum()
    ),
    "cuts": lambda h, p, key: (
        torch.dot(B[key].chunk(3)[2], B[p].split([5, 6, 9])[1])
        + B[key].split(8, -1)[2].narrow(0, -3, 2).select(-1, 1)
    ),
    "orders": lambda h, p, key: (
        B[key].unflatten(-1, (2, 2, 5)).permute(2, 0, 1).mT.transpose(0, 1).flatten(-2)[1, 3]
        + XYZ[key].roll(1, -1).repeat(2).flip(0) @ XYZ[p].repeat_interleave(2)
        + XYZ[key][None].expand(2, -1).movedim(0, 1)[2, 1] * len(XYZ[p])
    ),
    "running": lambda h, p, key: (
        XYZ[key].cumsum(-1)[h] + CELLS[key].cumprod(0)[1] / 9999 + XYZ[key].diff()[h]
    ),
    "spreads": lambda h, p, key: XYZ[key].var(False) + torch.std(XYZ[key], 0, False, True)[0],
    "layers": lambda h, p, key: (
        (BILINEAR(XYZ[p], NORM(XYZ[key])) * functional.one_hot(h, 2)).sum()
        + functional.glu(B[key])[h]
        + torch.linalg.cross(XYZ[p], XYZ[key])[h]
    ),
    "grid": lambda h, p, key: torch.stack(torch.unravel_index(key, (5, 8))).float().norm(),
}
IN_NUMPY = {
    "dot": lambda t, p, key: np.dot(t[p], t[key]) + t[p] @ t[key] + np.sum(t[key], axis=-1),
    "norm": lambda t, p, key: np.linalg.norm(t[p] - t[key]) + t[key].max(-1) + np.std(t[key]),
    "any": lambda t, p, key: np.any(t[p] > t[key]) + np.count_nonzero(t[key] > 0) + t[key].mean(),
    "digitize": lambda t, p, key: np.digitize(key, [3, 9, 9, 30]) - np.digitize(p, [4, 2], True),
    "search": lambda t, p, key: np.searchsorted(MANY_EDGES.numpy(), p - key) / 4,
    "typed": lambda t, p, key: (
        np.sum((t[key] * 40).astype(int), -1, np.int8) / 99 + np.add(p, key, dtype="f2") / 7
    ),
    "orders": lambda t, p, key: (
        np.outer(t[p], t[key]).transpose(0, 1)[0, 1]
        + np.hstack([t[key], t[p]]).repeat(2)[3] * t[key].size
        + np.split(np.cumsum(np.cross(t[p], t[key])), [1])[1][0]
    ),
    "take": lambda t, p, key: t.take(key * 9, mode="wrap") + np.take(t, key - 9, 0, mode="clip")[0],
    "curves": lambda t, p, key: (
        np.interp(key, [2, 9, 9, 30], [0, 1, -1, 2], right=3)
        + np.interp(p - key, MANY_EDGES.numpy(), np.cos(MANY_EDGES.numpy()))
        + np.polyval([0.001, -0.1, 1], key)
    ),
    "ufuncs": lambda t, p, key: (
        np.maximum.reduce(t[key])
        + np.bitwise_count((p - key) * 0x123456789AB) / 8
        + np.choose(key % 2, [p, 2])
        + np.log(t[key], where=t[key] > 0, out=np.zeros_like(t[key]))[0]
    ),
    "isin": lambda t, p, key: np.isin(key, [1, 5]) * np.select([p < 2, p < 4], [1, 2], 3),
}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def at_each_position(function, wrap):
    at = np.ndindex(2, QUERIES, KEYS)
    return np.reshape([float(function(*map(wrap, x))) for x in at], (2, QUERIES, KEYS))


def assert_adds(run, arrays, function, expected):
    found = run(*arrays, score_mod=lambda s, b, h, p, key: s + function(h, p, key))
    exact = attnc.reference(*arrays, mask=expected)
    np.testing.assert_allclose(as_numpy(found), exact, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", IN_TORCH)
def test_the_reference_in_torch(rng, name):
    arrays, function = [*map(as_torch, qkv(rng, QUERIES, KEYS))], IN_TORCH[name]
    assert_adds(attnc.reference, arrays, function, at_each_position(function, torch.tensor))


@pytest.mark.parametrize(
    ("run", "name"),
    first(4, [("cpu", name) for name in IN_TORCH]) + [thorough("gpu", name) for name in IN_TORCH],
)
def test_kernels(rng, name, run):
    arrays, function = [*map(as_torch, qkv(rng, QUERIES, KEYS))], IN_TORCH[name]
    assert_adds(RUNS[run], arrays, function, at_each_position(function, torch.tensor))


@pytest.mark.parametrize("name", IN_NUMPY)
def test_the_reference_in_numpy(rng, name):
    function, array = IN_NUMPY[name], XYZ.numpy()
    expected = at_each_position(lambda h, p, key: function(array, p, key), np.int64)
    arrays, table = qkv(rng, QUERIES, KEYS), attnc.table(array)
    assert_adds(attnc.reference, arrays, lambda h, p, key: function(table, p, key), expected)


def _through_a_part(table, p, key):
    row = table[key]
    x, pair = row[..., 0], row[..., :2]
    pair *= 3
    row += table[p]
    return x + row.sum(-1)


def _swapping_views(table, p, key):
    row = table[key] * 2
    row[..., 0], row[..., 1] = row[..., 1], row[..., 0]
    return row[..., 0] - row[..., 1] / 2


def _through_an_axis(table, p, key):
    gap = p - key
    column = gap[..., None]
    column += key[..., None] * 2
    return gap / 9


def _where_it_holds(table, p, key):
    bias, is_far = table[key, 0], key > p + 9
    bias[key > 20] += 1
    bias[is_far] = bias[is_far] * table[key[is_far], 1]
    return bias


@pytest.mark.parametrize("wrap", [as_torch, np.array], ids=["torch", "numpy"])
@pytest.mark.parametrize(
    "function", [_through_a_part, _swapping_views, _through_an_axis, _where_it_holds]
)
def test_a_change_in_place_reaches_every_view(rng, wrap, function):
    array, arrays = wrap(XYZ.numpy()), [*map(wrap, qkv(rng, QUERIES, KEYS))]
    expected, table = function(array, *map(wrap, np.indices((QUERIES, KEYS)))), attnc.table(array)
    assert_adds(attnc.reference, arrays, lambda h, p, key: function(table, p, key), expected)


@pytest.mark.parametrize("run", first(1, RUNS))
def test_a_mask_from_lists_of_blocks(rng, run):
    q, k, v = map(as_torch, qkv(rng, QUERIES, KEYS))
    out = check(
        q, k, v, run=RUNS[run], mask_mod=lambda b, h, p, key: (BLOCKS[b, h, p] == key // 16).any()
    )
    mask = (BLOCKS[..., None] == torch.arange(KEYS) // 16).any(-2)
    np.testing.assert_allclose(as_numpy(out), attnc.reference(q, k, v, mask=mask), atol=2e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["embedding", "network", "bucketize", "dot", "gather", "in place"])
def test_in_a_compiled_graph(rng, name):
    arrays, function = [*map(as_torch, qkv(rng, QUERIES, KEYS))], IN_TORCH[name]
    torch.compiler.reset()
    run = torch.compile(attnc.attention, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_adds(run, arrays, function, at_each_position(function, torch.tensor))
