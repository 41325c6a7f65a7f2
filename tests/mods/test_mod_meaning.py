"""A mod means what the same function gives on whole index grids, in its own library."""

import warnings

import numpy as np
import pytest
import torch
from support.accuracy import check, plain
from support.arrays import as_numpy, as_torch, qkv
from support.marks import first, thorough
from support.random_mods import Expressions, Masks, function_misses
from support.running import emulated, interpreted

import attnc
from attnc.calls.mods import clamped
from attnc.calls.mods.tracing import trace_mods
from attnc.op.parameters import Options

RUNS = {
    "cpu": attnc.attention,
    "reference": attnc.reference,
    **{name: emulated(name) for name in ("sm_80", "gfx942")},
    "lane": interpreted("lane"),
}
LIBRARIES = {"torch": torch, "numpy": np}
everywhere = pytest.mark.parametrize("run", first(2, RUNS))


def grids(library, offset, queries=12, keys=24):
    p, key = np.broadcast_arrays(np.arange(queries)[:, None] + offset, np.arange(keys))
    return map(as_torch if library is torch else np.array, (p, key))


def weights(run, library, offset, queries=12, keys=24, **mods):
    """With equal scores, and the identity as V."""
    arrays = np.zeros((queries, 8), "f4"), np.zeros((keys, 8), "f4"), np.eye(keys, dtype="f4")
    arrays = map(as_torch, arrays) if library is torch else arrays
    return as_numpy(RUNS[run](*arrays, q_offset=offset, **mods))


def assert_adds(run, library, bias, offset=0, arrays_of=None):
    def score_mod(score, b, h, p, key):
        return score + bias(p, key)

    found = weights(run, arrays_of or library, offset, score_mod=score_mod)
    expected = np.exp(as_numpy(bias(*grids(library, offset))).astype(float))
    np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), rtol=3e-6)


def assert_keeps(run, library, rule, offset=0, arrays_of=None):
    found = weights(run, arrays_of or library, offset, mask_mod=lambda b, h, p, key: rule(p, key))
    np.testing.assert_array_equal(found > 0, as_numpy(rule(*grids(library, offset))))


@everywhere
@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_sines_of_large_positions(run, library):
    assert_adds(run, library, lambda p, key: library.cos(p - key), 250_000)
    assert_adds(run, library, lambda p, key: library.sin(p * p + key), 16_380)


@everywhere
def test_the_remainder_of_a_large_float(run):
    x = torch.tensor([1.25893e8] * 24)
    assert x[0] % 3 == 1
    assert_adds(run, torch, lambda p, key: (x[key] % 3) * (key % 2) + (x[key] * p) % -0.7)


@pytest.mark.parametrize("run", ["cpu", "reference"])
def test_rounding_keeps_the_sign_of_a_zero(run):
    assert_keeps(run, torch, lambda p, key: 1 / torch.round((p - key) / 4) > 0)


@pytest.mark.thorough
def test_on_a_gpu():
    def bias(p, key):
        return torch.cos(p * p + key) + (p * 503.0) % 3 + torch.erf(key / 9) + (p.char() * 3) / 99

    assert_adds("sm_80", torch, bias, 250_000)


@everywhere
def test_a_scalar_tensor_keeps_its_type(run):
    def rule(p, key):
        return key <= (p * torch.tensor(0.7)).long()

    assert rule(torch.tensor([10]), 7)
    assert_keeps(run, torch, rule)


@pytest.mark.parametrize("run", ["cpu", "reference"])
@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_terms_that_cancel_have_the_precision_of_their_library(run, library):
    assert_adds(run, library, lambda p, key: (p + key) * 0.3 - p * 0.3, 3_000_000)
    assert_adds(run, library, lambda p, key: library.cos((p - key) * 0.01), 3_000_000)


@pytest.mark.parametrize("run", first(1, ["reference", "cpu"]))
@pytest.mark.parametrize("exponent", [3, -0.5, -1, -2])
def test_the_powers_that_torch_rounds_in_steps(run, exponent):
    bases = torch.linspace(0.3, 3, 24)
    assert_adds(run, torch, lambda p, key: torch.cos(p * bases[key] ** exponent), 250_000)


def test_numpy_adds_to_the_score_in_f64():
    found = weights(
        "cpu", np, 10**6, score_mod=lambda s, b, h, p, key: s + (p + key) * 0.3 - p * 0.3
    )
    expected = np.exp(np.arange(24) * 0.3)
    np.testing.assert_allclose(found[5], expected / expected.sum(), rtol=3e-6)


@pytest.mark.parametrize("arrays_of", LIBRARIES.values(), ids=LIBRARIES)
def test_the_mod_shows_its_library_however_late(arrays_of):
    at = 2**24  # past it, an f32 holds only even numbers
    rules = {
        torch: lambda p, key: (p * 1.0 - at).long() == key,
        np: lambda p, key: (p * 1.0 - at).astype(int) == key,
    }
    assert (as_numpy(rules[torch](*grids(torch, at))) != rules[np](*grids(np, at))).any()
    for library, rule in rules.items():
        assert_keeps("reference", library, rule, at, arrays_of)
    # Neither plain operators nor NumPy's scalars show one.
    assert_keeps("reference", arrays_of, lambda p, key: np.float64(1) * p - at == key, at)


def test_the_default_type_of_torch_counts():
    torch.set_default_dtype(torch.float64)
    try:
        assert_keeps("reference", torch, lambda p, key: p * 1.0 - 2**24 == key, 2**24)
    finally:
        torch.set_default_dtype(torch.float32)


@everywhere
def test_integers_wrap_in_their_own_type(run):
    ids = torch.arange(24, dtype=torch.uint8) * 37

    def hashed(p, key):
        mixed = (p.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) ^ key.astype(np.uint64)
        return (mixed * np.uint64(0xBF58476D1CE4E5B9) >> 33) % 3 > 0

    assert_keeps(run, torch, lambda p, key: (ids[p] - ids[key] < 99) ^ (p.int() * 2**28 < key))
    assert_keeps(run, np, hashed)


@pytest.mark.parametrize("start", [0, 2**31 - 200])
def test_tiles_are_skipped_rightly_where_a_difference_may_wrap(rng, start):
    places = (torch.arange(400) + start).int()
    q, k, v = map(as_torch, qkv(rng, 400, 400, batch=(), heads=1))
    check(q, k, v, mask_mod=lambda b, h, p, key: (places[p] - places[key]).abs() < 9, oracle=plain)


def test_operators_in_place_change_every_name_and_keep_the_type():
    small = torch.arange(24, dtype=torch.int8)

    def in_torch(p, key):
        gap = p - key
        alias, same, copy = gap, gap.long(), gap.clone()
        alias += 3
        same.mul_(2)
        narrow = small[key]
        narrow *= p + 20
        bias = gap / 8
        torch.nn.functional.relu(bias, inplace=True)
        bias[key > p + 4] = -1.5
        torch.add(bias, copy / 16, out=bias)
        return bias + narrow / 64

    def in_numpy(p, key):
        gap = p - key
        alias, copy = gap, gap.astype(np.int64)
        alias //= 2
        np.minimum(gap, 2, out=gap)
        return (gap + copy) / 4

    assert_adds("cpu", torch, in_torch)
    assert_adds("cpu", np, in_numpy)


@pytest.mark.parametrize("run", ["cpu", "reference"])
def test_logarithms_of_whole_powers_round_as_in_the_library(run):
    def bucket(p, key):
        return ((p + key + 1).float().log() / np.log(2) * 4).long() / 8

    assert_adds(run, torch, bucket, 110)
    assert_keeps(run, np, lambda p, key: np.floor(np.log10(p + key)) == 3, 980)
    assert_keeps(run, torch, lambda p, key: torch.log10(p + key).floor() == 3, 980)


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
@pytest.mark.parametrize(
    ("run", "seeds"),
    [
        ("reference", range(40)),
        ("cpu", range(2)),
        thorough("sm_80", range(2, 3)),
        thorough("reference", range(40, 400)),
        thorough("cpu", range(3, 20)),
        thorough("gfx942", range(20, 24)),
    ],
    ids=str,
)
def test_random_mods_give_exactly_what_their_library_gives(library, run, seeds):
    for seed in seeds:
        drawn = Expressions(np.random.default_rng(seed), library)
        expressions = [drawn.expression(depth) for depth in (1, 1, 1, 2, 2, 2, 3, 3)]
        sums = "f8" if seed % 4 == 3 and run in ("cpu", "reference") else "f4"
        assert not drawn.misses(expressions, RUNS[run], sums), seed


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
@pytest.mark.parametrize(
    ("run", "seeds"),
    [("cpu", range(1)), thorough("cpu", range(1, 40)), thorough("sm_80", range(40, 43))],
    ids=str,
)
def test_random_masks_skip_only_the_tiles_that_they_hide(library, run, seeds):
    length = 160
    tiles = {"schedule": attnc.Schedule(query_tile=32, key_tile=32)} if run == "cpu" else {}
    for seed in seeds:
        drawn = Masks(np.random.default_rng(seed), library, length)
        text, mask_mod, kept = drawn.mask()
        found = weights(run, library, drawn.first, length, length, mask_mod=mask_mod, **tiles)
        np.testing.assert_array_equal(found.ravel() > 0, kept, f"{seed}: {text}")


_OF_ONE = "abs sign square exp log1p sqrt sin tanh arctan arcsinh sinc deg2rad isinf nan_to_num"
_ACTIVATIONS = "relu relu6 leaky_relu hardtanh softsign silu gelu logsigmoid softplus sigmoid"
_OF_TWO = "ldexp isclose hypot arctan2 logaddexp heaviside fmax"


@pytest.mark.parametrize(
    ("module", "names", "count"),
    [
        *((x, _OF_ONE, 1) for x in (torch, np)),
        (torch.nn.functional, _ACTIVATIONS, 1),
        *(thorough(x, _OF_TWO, 2) for x in (torch, np)),
    ],
    ids=["torch", "numpy", "activations", "torch of two", "numpy of two"],
)
def test_functions_of_every_type_give_their_librarys_type(module, names, count):
    library = np if module is np else torch
    assert not function_misses(library, [getattr(module, x) for x in names.split()], count)


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_common_mods_name_no_type_and_so_compute_in_that_of_the_sums(library):
    wrap = as_torch if library is torch else np.array
    slopes, ids = (attnc.table(wrap(np.ones(8, x))) for x in ("f4", "i8"))
    mods = [
        lambda s, b, h, p, key: 30 * library.tanh(s / 30),
        lambda s, b, h, p, key: s + slopes[h] * (key - p),
        lambda s, b, h, p, key: s - slopes[h] * library.log(1 + abs(p - key)),
        lambda s, b, h, p, key: library.where((ids[p] == ids[key]) & (p - key < 256), s, -np.inf),
    ]
    for mod in mods:
        formula = trace_mods(Options(score_mod=mod), wrap(np.ones((1, 8), "f4"))).formulas.score_mod
        assert not [term for term in formula if term.type]


class TestClampedLookUps:
    BIAS = torch.arange(40.0).reshape(2, 20) / 8

    @pytest.fixture(autouse=True)
    def _nothing_told_yet(self, monkeypatch):
        monkeypatch.setattr(clamped, "_told", set())

    def warnings_of(self, rng, index, keys=30, **options):
        q, k, v = map(as_torch, qkv(rng, 10, keys))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            out = attnc.attention(
                q,
                k,
                v,
                score_mod=lambda s, b, h, p, key: s + self.BIAS[h, index(p, key)],
                **options,
            )
        return out, (q, k, v), caught

    def test_the_result_stays_and_one_warning_names_the_caller(self, rng):
        assert not self.warnings_of(rng, lambda p, key: key, keys=20)[2]
        out, arrays, (warning,) = self.warnings_of(rng, lambda p, key: key)
        assert "index 29 along dimension 1 of an array of shape (2, 20)" in str(warning.message)
        assert warning.filename == __file__
        mask = self.BIAS[:, None, torch.arange(30).clamp(max=19)]
        np.testing.assert_allclose(out, attnc.reference(*arrays, mask=mask), atol=2e-6)
        assert not self.warnings_of(rng, lambda p, key: key, keys=31)[2]

    @pytest.mark.parametrize(
        ("index", "options", "count"),
        [
            (lambda p, key: p - key, {}, 1),
            (lambda p, key: p - key, {"q_offset": 9}, 0),
            (lambda p, key: p, {"q_offset": "end"}, 1),
            (lambda p, key: key, {"kv_lengths": [20, 7]}, 0),
            (lambda p, key: key, {"kv_lengths": [3, 21]}, 1),
            (lambda p, key: key.clamp(max=19) + (key - key), {}, 0),
            (lambda p, key: key.int() + 1, {}, 1),
            (lambda p, key: (key.byte() * 128 + 1).long() // 16, {}, 0),
            (lambda p, key: (p - key).abs() // 2 + 6, {}, 1),
        ],
    )
    def test_only_positions_of_the_call_count(self, rng, index, options, count):
        assert len(self.warnings_of(rng, index, **options)[2]) == count
