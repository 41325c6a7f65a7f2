"""Calling the command line in this process."""

from typing import NamedTuple

import numpy as np
import pytest

from attnc.tools.cli import main
from support.mlir import function, normal

Q, K, V = normal((2, 5, 4), (2, 7, 4), (2, 7, 4))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain.mlir").write_text(function())
    np.save("q.npy", Q)
    K.tofile("k.bin")

    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(each) for each in arguments])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return call
