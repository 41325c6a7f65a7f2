"""`attnc.flash_attn.install()`, and the modules that only it makes reachable."""

import importlib.metadata
import importlib.util
import pickle
import subprocess
import sys
import types

import pytest
import torch

from attnc import flash_attn as flash


def _ours():
    return [x for x in sys.modules if x.partition(".")[0] == "flash_attn"]


@pytest.fixture(autouse=True)
def _undone(monkeypatch):
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("FlashAttention is installed")
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    yield
    for name in _ours():
        del sys.modules[name]


def test_the_package_has_its_modules_and_metadata(tmp_path):
    assert flash.install() and flash.install()
    assert importlib.util.find_spec("flash_attn").submodule_search_locations is not None
    import flash_attn

    assert flash.install()
    for name in set(flash.__all__) - {"install"}:
        function = getattr(flash, name)
        assert (
            getattr(flash_attn, name) is getattr(flash_attn.flash_attn_interface, name) is function
        )
        assert pickle.loads(pickle.dumps(function)) is function
    for name in ("flash_attn", "flash-attn", "Flash.Attn"):
        assert importlib.metadata.version(name) == flash_attn.__version__ == "2.8.3"
    assert len(list(importlib.metadata.distributions(name="flash_attn"))) == 1
    assert not list(importlib.metadata.distributions(path=[str(tmp_path)]))
    assert importlib.metadata.entry_points(group="pytest11")
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn_3")
    assert importlib.util.find_spec("flash_attn.cute") is None  # inductor asks this
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("flash_attn.layers.rotary")


def test_a_real_package_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("__version__ = 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    finders = [*sys.meta_path]
    assert not flash.install() and not _ours()
    assert importlib.import_module("flash_attn").__version__ == "real"
    assert not flash.install() and sys.meta_path == finders


@pytest.mark.parametrize("module", [None, types.ModuleType("flash_attn")])
def test_so_is_a_blocked_or_mocked_one(module):
    sys.modules["flash_attn"] = module
    assert not flash.install() and sys.modules["flash_attn"] is module


def test_unpadding_and_padding():
    flash.install()
    from flash_attn import bert_padding

    x = torch.randn(3, 4, 2, 5, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]])
    tokens, indices, starts, longest, used = bert_padding.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()]) and indices.tolist() == [1, 2, 8, 9, 11]
    assert (starts.tolist(), longest, used.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    assert starts.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)
    *_, starts, longest, used = bert_padding.unpad_input(x, mask.bool(), mask == 0)
    assert (starts.tolist(), longest, used.tolist()) == ([0, 4, 8, 12], 4, [2, 0, 3])
    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    _, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert indices.tolist() == [0, 1, 2, 8, 9, 10, 11]
    assert (starts.tolist(), longest) == ([0, 1, 3, 7], 4)


def _inputs(queries, keys):
    shapes = (2, queries, 4, 16), (2, keys, 2, 16), (2, keys, 2, 16)
    return [torch.randn(x, requires_grad=True) for x in shapes]


@pytest.mark.thorough
def test_the_passes_outside_autograd():
    flash.install()
    from flash_attn import flash_attn_interface as private

    inputs, rules = _inputs(19, 11), (0.25, 0.3, True, -1, -1, 0.0, None, False)
    torch.manual_seed(1)
    expected = flash.flash_attn_func(*inputs, *rules[:3])
    torch.manual_seed(1)
    out, lse, _, state = private._wrapped_flash_attn_forward(*inputs, *rules)
    d_out, found = torch.randn_like(out), [torch.empty_like(x) for x in inputs]
    private._wrapped_flash_attn_backward(d_out, *inputs, out, lse, *found, *rules, state)
    torch.testing.assert_close(
        [out, *found], [expected, *torch.autograd.grad(expected, inputs, d_out)]
    )


@pytest.mark.thorough
def test_the_backward_pass_takes_keys_in_parts():
    flash.install()
    from flash_attn import flash_attn_interface as private

    (q, k, v), rules = _inputs(19, 20), (0.0, 0.3, False, -1, -1, 0.0, None, False)
    out, lse, _ = flash.flash_attn_func(q, k, v, *rules[:3], return_attn_probs=True)
    d_out, d_q, d_kv = torch.randn_like(out), torch.empty(2, *q.shape), torch.empty(2, *k.shape)
    for at, part in enumerate((slice(0, 9), slice(9, 20))):
        private._wrapped_flash_attn_backward(
            d_out, q, k[:, part], v[:, part], out, lse, d_q[at], *d_kv[:, :, part], *rules
        )
    torch.testing.assert_close((d_q.sum(0), *d_kv), torch.autograd.grad(out, (q, k, v), d_out))


LIBRARIES = """
import torch, attnc
assert attnc.flash_attn.install()

from transformers import LlamaConfig, LlamaModel, utils
assert utils.is_flash_attn_greater_or_equal("2.8.0")
assert utils.is_flash_attn_2_available() == torch.cuda.is_available()
assert not utils.is_flash_attn_3_available()
sizes = dict(hidden_size=16, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
LlamaModel(LlamaConfig(vocab_size=8, **sizes))(torch.ones(1, 3, dtype=torch.long))

from diffusers.models.attention_dispatch import dispatch_attention_fn as attend
q, k, v = torch.randn(3, 2, 19, 4, 16)
found, expected = (attend(q, k, v, is_causal=True, backend=x) for x in ("flash", "native"))
torch.testing.assert_close(found, expected)
"""


@pytest.mark.thorough
def test_libraries_that_look_for_it():
    done = subprocess.run([sys.executable, "-c", LIBRARIES], capture_output=True, text=True)
    assert done.returncode == 0 and "flash" not in done.stderr.lower(), done.stderr
