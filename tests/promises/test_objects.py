"""What a call, a description and a kernel keep of the objects that they were given."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support.arrays import assert_same_bits, qkv
from support.running import run_python

import attnc


def assert_right(found, *arrays, **options):
    np.testing.assert_allclose(found, attnc.reference(*arrays, **options), atol=2e-5)


@pytest.mark.parametrize("kind", [np.uint64, np.uint8, np.int32, torch.tensor])
@pytest.mark.parametrize("name", ["kv_lengths", "q_offset"])
def test_any_integer_scalar_is_that_integer(rng, kind, name):
    arrays, options = qkv(rng, 3, 9), {"causal": True, "q_offset": 2}
    assert_right(
        attnc.attention(*arrays, **options | {name: kind(5)}), *arrays, **options | {name: 5}
    )


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list])
def test_a_kernel_reads_a_described_option_at_each_call(rng, kind):
    arrays, lengths = qkv(rng, 3, 9), kind([4])
    kernel = attnc.compile(attnc.describe(*arrays, kv_lengths=lengths))
    for length in (4, 7):
        lengths[0] = length
        assert_right(kernel(*arrays), *arrays, kv_lengths=length)
    lengths[0] = 10
    with pytest.raises(attnc.InputError, match="from 0 to 9"):
        kernel(*arrays)


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list])
def test_a_table_reads_an_array_at_each_call_and_copies_a_list(rng, kind):
    arrays, slopes = qkv(rng, 3, 9), kind([0.5, 0.25])
    table = attnc.table(slopes)
    options = {"score_mod": lambda s, b, h, p, key: s + table[0 * h] * key + table[0 * b + 1]}
    kernel = attnc.compile(attnc.describe(*arrays, **options))
    for slope in (0.5, -1.0):
        slopes[0] = slope
        slope = 0.5 if kind is list else slope
        for found in (kernel(*arrays), attnc.attention(*arrays, **options)):
            assert_right(found, *arrays, score_mod=lambda s, b, h, p, key, x=slope: s + x * key)


def unpickled(kernel):
    return pickle.loads(pickle.dumps(kernel))


@pytest.mark.parametrize("twin_of", [unpickled, copy.deepcopy, copy.copy])
@pytest.mark.parametrize("how", [{}, {"target": "gfx942", "emulate": True}])
def test_a_copied_kernel_works(rng, tmp_path, twin_of, how):
    arrays, state = qkv(rng, 3, 9), {"slope": 0.5}
    bias = attnc.table(rng.standard_normal(9, "f4"))
    options = {"score_mod": lambda s, b, h, p, key: s + state["slope"] * bias[key]}
    kernel = attnc.compile(attnc.describe(*arrays, kv_lengths=[8], **options), **how)
    state["slope"] = 2.0
    twin = twin_of(kernel)
    assert_same_bits(twin(*arrays), kernel(*arrays))
    assert_right(twin_of(twin)(*arrays, kv_lengths=[5]), *arrays, kv_lengths=5, **options)
    assert twin.report == kernel.report
    twin.save(tmp_path)
    assert attnc.load(tmp_path).report["schedule"] == kernel.report["schedule"]


def test_a_pickle_opens_in_another_process_and_names_nothing_private(rng, tmp_path):
    arrays = qkv(rng, 3, 9)
    kernel = attnc.compile(attnc.describe(*arrays, mask_mod=lambda b, h, p, key: key % 2 == 0))
    assert b"attnc." not in pickle.dumps(kernel).partition(b"_restore_kernel")[0]
    (tmp_path / "call").write_bytes(pickle.dumps((kernel, arrays)))
    found = run_python(
        f"""
        import pickle
        kernel, arrays = pickle.load(open({str(tmp_path / "call")!r}, "rb"))
        print(kernel(*arrays).tobytes().hex())
        """
    )
    assert found.strip() == kernel(*arrays).tobytes().hex()


def test_a_copied_model_has_its_own_mod(rng):
    arrays = qkv(rng, 3, 9)

    class Model:
        def __init__(self):
            self.slope = 0.5
            self.kernel = attnc.compile(attnc.describe(*arrays, score_mod=self.mod))

        def mod(self, score, b, h, p, key):
            return score + self.slope * key

    model = Model()
    twin = copy.deepcopy(model)
    twin.slope = -1.0
    for each in (model, twin):
        assert_right(each.kernel(*arrays), *arrays, score_mod=each.mod)


def test_the_reference_takes_tensors_that_need_gradients(rng):
    arrays, slope = qkv(rng, 3, 9), torch.tensor([0.5], requires_grad=True)
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    found = attnc.reference(*leaves, score_mod=lambda s, b, h, p, key: s + slope[0 * h] * key)
    assert_right(found, *arrays, score_mod=lambda s, b, h, p, key: s + 0.5 * key)
    assert torch.is_grad_enabled()
