"""A server's calls under `torch.vmap` and `torch.compile`."""

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import attnc

pytestmark = pytest.mark.thorough


def formula(q, k, visible):
    """With K as V too. A row that sees no key gives zeros."""
    return ((q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible, -1e30).softmax(-1) * visible) @ k


def assert_alike(ours, plain, *arguments):
    def with_gradients(function):
        return vmap(function), vmap(grad(lambda *x: function(*x).square().sum(), (0, 1)))

    for found, wanted in zip(with_gradients(ours), with_gradients(plain), strict=True):
        assert_close(found(*arguments), wanted(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", ["list", "tensor", "mapped"])
def test_mapped_samples_may_end_in_padding(form):
    q, k = torch.randn(2, 3, 12, 2, 16)
    each = torch.tensor([[0, 4, 9], [0, 2, 12], [0, 0, 5]] if form == "mapped" else [[0, 4, 9]] * 3)
    shared = [0, 4, 9] if form == "list" else each[0]

    def ours(q, k, starts):
        starts = starts if form == "mapped" else shared
        return attnc.varlen_attention(q, k, k, starts, starts)

    def plain(q, k, starts):
        b = (torch.arange(12)[:, None] >= starts[1:]).sum(1)
        return formula(q.swapaxes(0, 1), k.swapaxes(0, 1), (b[:, None] == b) & (b < 2)).swapaxes(
            0, 1
        )

    assert_alike(ours, plain, q, k, each)


def test_mapped_lists_may_have_spare_axes():
    (q, k), lists = torch.randn(2, 3, 2, 8, 16), torch.randint(-1, 2, (3, 1, 1, 2, 8, 1))

    def ours(q, k, lists):
        return attnc.attention(q, k, k, key_blocks=lists, block_size=(1, 4))

    def paged(q, k, lists):
        given = q[None], k[None], k[None], [[0]], [8]
        return attnc.paged_attention(*given, key_blocks=lists, block_size=(1, 4))[0]

    def plain(q, k, lists):
        return formula(q, k, torch.arange(8) // 4 == lists[0, 0])

    assert_alike(ours, plain, q, k, lists)
    assert_close(vmap(paged)(q, k, lists), vmap(plain)(q, k, lists))


def test_no_samples():
    q = torch.zeros(0, 2, 5, 16)
    assert vmap(attnc.weights)(q, q).shape == (0, 2, 5, 5)


def test_each_sample_appends_to_its_own_cache():
    (k, v), new = torch.zeros(2, 3, 1, 2, 4, 8), torch.randn(3, 1, 2, 1, 8)

    def step(k, v, new, length):
        attnc.append(k, v, new, -new, length)
        return length + 1

    vmap(step)(k, v, new, torch.arange(3))
    assert_close((k, -v), (new * torch.eye(3, 4).view(3, 1, 1, 4, 1),) * 2)
    with pytest.raises(attnc.InputError, match="all samples would write to one v_cache"):
        vmap(step, (0, None, 0, 0))(k, v[0], new, torch.arange(3))


@pytest.mark.parametrize("block", [None, 8])
def test_quantising_and_back_in_a_graph_of_any_sizes(block):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def rounded(x, block):
        return attnc.quantize(x, 4, block).dequantize()

    for x in torch.rand(3, 16), torch.rand(5, 32):
        assert_close(rounded(x, block), x, atol=0.034, rtol=0)
