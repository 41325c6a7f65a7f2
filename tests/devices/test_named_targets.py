"""How a call on a card's tensors gets a target other than the card's own."""

import re

import pytest
import torch
from support.arrays import qkv
from support.cards import opened
from support.marks import first
from support.stand_in import driver

import attnc
from attnc.torch import flex_attention, scaled_dot_product_attention


@pytest.fixture(params=["sm_90"])
def card(request):
    """Its kernels are loaded and launched, but not run."""
    with opened(request) as found:
        found.mode.driver._run = lambda *_: None
        yield found


def loaded_targets(card):
    return {re.search(rb"\.target (\w+)", code)[1].decode() for code in card.mode.driver.sources}


def both_passes(card, q, k, v, **named):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    card.gradients(attnc.attention(*leaves, **named), leaves, q)


def packed(card, q, k, v, **named):
    attnc.varlen_attention(*(x[0].transpose(0, 1) for x in (q, k, v)), [0, 20], [0, 32], **named)


WITH_KEYWORD = {
    "attention": lambda card, *x, **named: attnc.attention(*x, **named),
    "paged": lambda card, *x, **named: attnc.paged_attention(*x, [[0]], [30], **named),
    "packed": packed,
    "both passes": both_passes,
}
WITHOUT = {
    "sdpa": lambda card, *x: scaled_dot_product_attention(*x),
    "flex": lambda card, *x: flex_attention(*x),
    "merge": lambda card, q, k, v: attnc.merge([q, q], torch.stack([q, q])[..., 0].float()),
}


@pytest.fixture
def tensors(rng, card):
    return card.send(*qkv(rng, 20, 32, batch=(1,), heads=1, d=64, dtype="f16"))


def test_an_h100_keeps_its_plain_target_unless_asked(card, tensors):
    attnc.attention(*tensors)
    assert loaded_targets(card) == {"sm_90"}


@pytest.mark.parametrize("call", first(1, WITH_KEYWORD))
def test_the_keyword_reaches_every_kernel_and_outranks_the_variable(
    card, tensors, monkeypatch, call
):
    monkeypatch.setenv("ATTNC_GPU_TARGET", "sm_80")
    WITH_KEYWORD[call](card, *tensors, target="sm_90a")
    assert loaded_targets(card) == {"sm_90a"}


@pytest.mark.parametrize("call", first(3, WITHOUT | WITH_KEYWORD))
def test_the_variable_reaches_every_call(card, tensors, monkeypatch, call):
    monkeypatch.setenv("ATTNC_GPU_TARGET", "sm_90a")
    (WITH_KEYWORD | WITHOUT)[call](card, *tensors)
    assert loaded_targets(card) == {"sm_90a"}


@pytest.mark.parametrize("card", ["sm_100"], indirect=True)
@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("sm_90a", attnc.DeviceError, r"does not run on .*\(sm_100\); set it to sm_90,"),
        ("gfx942", attnc.DeviceError, "does not run on"),
        ("h100", attnc.InputError, "ATTNC_GPU_TARGET is 'h100'; choose one of .*sm_90a"),
        ("vulkan", attnc.InputError, "choose one of"),
    ],
)
def test_a_variable_that_does_not_suit_the_card(tensors, monkeypatch, name, kind, message):
    monkeypatch.setenv("ATTNC_GPU_TARGET", name)
    with pytest.raises(kind, match=message):
        attnc.attention(*tensors)


@pytest.mark.parametrize("card", ["sm_120"], indirect=True)
def test_a_named_target_keeps_within_the_cards_shared_memory(card, tensors, monkeypatch):
    monkeypatch.setitem(driver._SHARED_BYTES, "sm_120", 4096)
    attnc.attention(*tensors, target="sm_90")
    assert 0 < card.mode.driver.launches[0].shared_bytes <= 4096
