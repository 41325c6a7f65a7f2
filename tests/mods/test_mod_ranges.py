"""Functions of real numbers over their whole range, and their slopes."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as functional
from support.arrays import qkv
from support.differentiate import check_gradients
from support.marks import first
from support.mod_functions import named, traced_values
from support.running import emulated

import attnc
from attnc.backends.targets.gpu import GPUS
from attnc.calls.devices import Emulated

GROUPS = {
    "periodic": named(torch, "sin cos tan", 1) | named(torch, "remainder fmod floor_divide", 2),
    "models": named(torch, "erf atan", 1)
    | named(functional, "silu gelu logsigmoid leaky_relu", 1)
    | {"gelu by tanh": lambda x, y: functional.gelu(x, approximate="tanh")},
    "inverses": named(torch, "erfc asin acos asinh acosh atanh", 1) | named(torch, "atan2", 2),
    "growing": named(torch, "exp expm1 log log1p log10 sinh cosh sigmoid tanh", 1)
    | named(torch, "hypot logaddexp logaddexp2 xlogy", 2),
    "activations": named(functional, "elu celu selu mish softsign softplus relu6 hardtanh", 1)
    | named(functional, "hardsigmoid hardswish hardshrink softshrink", 1),
    "settings": {
        "leaky_relu": lambda x, y: torch.nn.LeakyReLU(0.2)(x),
        "elu": lambda x, y: functional.elu(x, alpha=0.5),
        "softplus": lambda x, y: functional.softplus(x, 0.5, threshold=3),
        "hardtanh": lambda x, y: torch.nn.Hardtanh(-2, 3)(x),
        "threshold": lambda x, y: functional.threshold(x, 0.5, -4),
        "method": lambda x, y: x.erf().arctan(),
        "special": lambda x, y: (
            torch.special.erf(x) + torch.special.expm1(-x.abs()) * -1 * x.sign()
        ),
        "logit": lambda x, y: torch.logit(x / 8, 2**-10),
        "lerp": lambda x, y: torch.lerp(x.abs(), y.abs(), 0.25),
        "nan_to_num": lambda x, y: x.nan_to_num(2.0, posinf=3),
        "frac": lambda x, y: x.frac(),
    },
}
# Far to the left these are tiny, and torch's 1 + erf or 1 + tanh has cancelled.
_CANCELLING = ("gelu", "gelu by tanh", "logit", "logaddexp", "logaddexp2")
RUNS = {
    "cpu": attnc.attention,
    "reference": attnc.reference,
    **{name: emulated(name) for name in ("sm_80", "gfx942")},
}


def whole_range(rng, dtype):
    """Every exponent, the region where functions bend, and the nearest misses of pi / 2."""
    limits = np.finfo(dtype)
    sizes = np.ldexp(
        rng.uniform(1, 2, 300), rng.integers(limits.minexp + 30, limits.maxexp - 1, 300)
    )
    edges = [0, 1, 0.5, 3, math.pi, 88.5, 709.5, 16367173 * 2.0**72, limits.max, math.inf, math.nan]
    values = np.concatenate([sizes, rng.uniform(0, 6, 150), rng.uniform(0, 100, 50), edges, edges])
    return torch.from_numpy((values * rng.choice([-1, 1], len(values))).astype(dtype))


@pytest.mark.parametrize(
    ("run", "dtype"),
    first(
        2, [("cpu", "f4"), ("reference", "f8"), ("cpu", "f8"), ("sm_80", "f4"), ("gfx942", "f4")]
    ),
)
@pytest.mark.parametrize("group", GROUPS)
def test_values(rng, group, run, dtype):
    x, y = whole_range(rng, dtype), whole_range(rng, dtype)[torch.from_numpy(rng.permutation(522))]
    found = traced_values(list(GROUPS[group].values()), x, y, RUNS[run], x.dtype)
    limits = np.finfo(dtype)
    for (name, function), ours in zip(GROUPS[group].items(), found, strict=True):
        exact = function(x.double(), y.double()).numpy()
        if name in ("remainder", "fmod"):  # torch's vector loop fails once the quotient overflows
            with np.errstate(invalid="ignore"):
                exact = getattr(np, name)(x.numpy(), y.numpy()).astype(float)
        with np.errstate(over="ignore"):
            ours, exact = (np.where(z.astype(dtype) == np.inf, np.nan, z) for z in (ours, exact))
            exact = np.where(exact.astype(dtype) == -np.inf, -np.inf, exact)
        # A GPU's exp rounds x * log2(e), and gelu rounds x / sqrt(2) before a steep tail.
        rtol = limits.eps * (8 if run == "cpu" or dtype == "f8" else 128)
        atol = limits.eps * 4 if name in _CANCELLING else limits.tiny * 1000
        np.testing.assert_allclose(ours, exact, rtol, atol, err_msg=name)


def test_numpys_names(rng):
    functions = named(np, "arctan arcsin arccos arcsinh arccosh arctanh tan cbrt deg2rad", 1)
    functions |= named(np, "arctan2 heaviside logaddexp2", 2) | named(np, "sinc nan_to_num", 1)
    functions |= {"round": lambda x, y: np.round(x, 2) + np.around(y * 99, -1)}
    x, y = rng.uniform(-3, 3, (2, 99))
    found = traced_values(list(functions.values()), x, y, attnc.reference)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, [f(x, y) for f in functions.values()], 1e-13)


def test_numpy_keeps_the_range_of_f64_beside_f32_scores(rng):
    functions = [lambda x, y: np.log(x), lambda x, y: np.sin(x), lambda x, y: x / y]
    x = 10 ** rng.uniform(-300, 300, 64)
    y = x * rng.uniform(1, 2, 64)
    found = traced_values(functions, x, y, dtype=torch.float32)
    np.testing.assert_allclose(found, [f(x, y) for f in functions], 2e-7, 1e-37)


def slopes(functions, x, y):
    """With one key and q k = x, the slope of the lse is that of the function."""

    def score_mod(score, b, h, p, key):
        results = [f(score, y[p]) for f in functions.values()]
        return torch.stack(results)[h]

    q = x.expand(len(functions), -1)[..., None].clone().requires_grad_()
    k = torch.ones(len(functions), 1, 1, dtype=x.dtype)
    attnc.attention(q, k, k, score_mod=score_mod, return_lse=True)[1].sum().backward()
    for (name, function), ours in zip(functions.items(), q.grad[..., 0], strict=True):
        if name != "floor_divide":  # torch gives it no derivative
            result = function(leaf := x.double().clone().requires_grad_(), y.double())
            (exact,) = torch.autograd.grad(result.sum(), leaf)
            real = result.to(x.dtype).isfinite() & exact.to(x.dtype).isfinite()
            yield name, ours[real], exact[real]


@pytest.mark.parametrize("group", first(1, sorted(GROUPS, key=lambda x: x != "models")))
def test_slopes(rng, group):
    x = torch.tensor(np.concatenate([rng.uniform(-7, 7, 60), [0, 3, -3, 0.5]]))
    for name, ours, exact in slopes(GROUPS[group], x, torch.tensor(rng.uniform(0.3, 2, 64))):
        np.testing.assert_allclose(ours, exact, 1e-7, 1e-12, err_msg=name)


@pytest.mark.parametrize("group", first(1, ["models", "activations", "growing", "inverses"]))
def test_slopes_of_large_and_small_scores(rng, group):
    sizes = np.concatenate([10 ** rng.uniform(-20, 12, 90), rng.uniform(5, 110, 38)])
    x = torch.tensor(sizes * rng.choice([-1, 1], 128), dtype=torch.float32)
    for name, ours, exact in slopes(GROUPS[group], x, torch.rand(128) + 0.5):
        np.testing.assert_allclose(ours, exact, 2e-5, 1e-6, err_msg=name)


def _random_score_mod(rng):
    """Each step takes the score so far, and a bias of any type."""
    xyz = torch.from_numpy(rng.standard_normal((70, 3)))
    embedding = torch.nn.Embedding.from_pretrained(xyz.float())
    ids, edges = torch.from_numpy(rng.integers(0, 256, 70, "u1")), torch.tensor([-9, 0, 4])
    biases = [
        lambda h, p, key: (xyz[p] - xyz[key]).norm(dim=-1),
        lambda h, p, key: (embedding(p) * embedding(key)).sum(-1),
        lambda h, p, key: torch.bucketize(p - key, edges),
        lambda h, p, key: (ids[p] - ids[key]) / 128,
        lambda h, p, key: torch.cos((p + 250_000) * 0.7 - key),
        lambda h, p, key: xyz[key, h].half(),
        lambda h, p, key: (xyz[p] > xyz[key]).any(-1),
    ]
    steps = [
        lambda x, y: functional.gelu(x + y),
        lambda x, y: functional.silu(x) * y,
        lambda x, y: functional.logsigmoid(x * y),
        lambda x, y: functional.leaky_relu(x, 0.2).add_(y),
        lambda x, y: torch.atan(x * 3) + torch.erf(x * y),
        lambda x, y: torch.stack([x, x * y + 1], -1).norm(dim=-1),
        lambda x, y: torch.where(y > 0.5, x.sin(), (x * x + 1) ** -0.5),
        lambda x, y: x.clone().mul_(y).clamp_(-1, 2) + x.detach() / 4,
    ]
    drawn = list(zip(rng.choice(steps, 3), rng.choice(biases, 3), strict=True))

    def score_mod(score, b, h, p, key):
        for step, bias in drawn:
            score = step(score, bias(h, p, key))
        return score

    return score_mod


@pytest.mark.parametrize(
    ("target", "seed"),
    first(1, [*((None, seed) for seed in range(12)), ("sm_80", 12), ("gfx942", 13)]),
)
def test_gradients_under_random_mods(target, seed):
    rng = np.random.default_rng(seed)
    check_gradients(
        *qkv(rng, 40, 70, batch=(1,)),
        score_mod=_random_score_mod(rng),
        target=target and Emulated(GPUS[target]),
    )
