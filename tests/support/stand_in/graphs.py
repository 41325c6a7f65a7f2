"""CUDA graphs on the stand-in cards: launches and torch's operations are kept, and run again."""

import functools
from contextlib import contextmanager

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.stand_in.tensors import OnCards

_RELAXED = 2
_UNRECORDED = ("Load", "Malloc", "MemAlloc", "MemGetInfo")  # only a relaxed thread may make these


class Graph:
    def __init__(self):
        self.nodes = []

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for node in self.nodes:
                node()


@contextmanager
def capturing(mode):
    """A real capture runs nothing. This one does, so it then spoils all that it allocated."""
    graph, driver, before = Graph(), mode.driver, set(mode.driver.regions)
    run, handle, dispatch = driver._run, driver.handle, OnCards.__torch_function__

    def launch(function, parameter, *shape):
        graph.nodes.append(functools.partial(run, function, functools.cache(parameter), *shape))
        graph.nodes[-1]()

    def checked(name, arguments):
        is_unrecorded = any(word in name for word in _UNRECORDED)
        if "Sync" in name or (is_unrecorded and driver.capture_mode != _RELAXED):
            return 900
        return handle(name, arguments)

    def operation(self, function, *call):
        result = dispatch(self, function, *call)

        def again():
            pairs = zip(*map(tree_leaves, (result, dispatch(self, function, *call))), strict=True)
            for old, new in pairs:
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)

        touched = call[1][0] if function.__name__ == "__setitem__" else result
        is_work = function not in (torch.empty, torch.empty_strided)
        if is_work and any(self._card(x) == 0 for x in tree_leaves(touched)):
            graph.nodes.append(again)
        return result

    mode.waits.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_run", launch)
        patch.setattr(driver, "handle", checked)
        patch.setattr(OnCards, "__torch_function__", operation)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield graph
    assert not mode.waits and driver.capture_mode != _RELAXED
    for address in driver.regions.keys() - before:
        driver.regions[address][2].fill_(0xFF)
