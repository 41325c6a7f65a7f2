"""The examples in the docs run, and each attention in them matches the reference."""

import re

import numpy as np
import pytest
from support.marks import thorough
from support.paths import ROOT

import attnc


@pytest.mark.parametrize("page", ["README.md", thorough("docs/recipes.md")])
def test_examples_match_the_reference(page, monkeypatch):
    attention, checked = attnc.attention, []

    def checking(q, k, v, **options):
        result, expected = attention(q, k, v, **options), attnc.reference(q, k, v, **options)
        pairs = (
            zip(result, expected, strict=True)
            if options.get("return_lse")
            else [(result, expected)]
        )
        for got, wanted in pairs:
            np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5)
        checked.append(options)
        return result

    monkeypatch.setattr(attnc, "attention", checking)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert checked
