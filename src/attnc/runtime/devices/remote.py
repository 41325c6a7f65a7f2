"""A GPU that works on copies of host arrays, for a caller who waits for the results."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Protocol

from attnc.runtime.arrays.view import View, compacted
from attnc.runtime.binder import effect
from attnc.runtime.devices.device import Device, Job, Run, Tensors


class Staged(Protocol):
    """Jobs whose tensors have been copied to where they will run."""

    def run(self) -> None:
        """Launch the jobs in order, and wait for them. This may be done again and again."""

    def fetch(self) -> None:
        """Copy the results back into the views that were given."""
        return

    def close(self) -> None:
        """Free the copies."""
        return


class Remote(Device):
    @abstractmethod
    def stage(self, jobs: Sequence[Job], tensors: Tensors) -> Staged: ...

    def can_take(self, view: View) -> bool:
        """Any other host array is made dense first."""
        return view.is_aligned and view.is_gapless and min(view.strides_bytes, default=0) >= 0

    @effect
    def launch(self, jobs: Sequence[Job], tensors: Tensors) -> None:
        with self._staged(jobs, tensors) as run:
            run()

    def repeatable(
        self, jobs: Sequence[Job], tensors: Tensors, call: Run
    ) -> AbstractContextManager[Run]:
        return self._staged(jobs, tensors)

    @contextmanager
    def _staged(self, jobs: Sequence[Job], tensors: Tensors) -> Iterator[Run]:
        """Results are in place once this is left."""
        copies = {
            name: compacted(view)
            for name, view in tensors.items()
            if not (view.place or view.empty or self.can_take(view))
        }
        with closing(self.stage(jobs, {**tensors, **copies})) as staged:
            yield staged.run
            staged.fetch()
        for name in copies.keys() & jobs[0].plan.written:
            tensors[name].raw(writable=True)[...] = copies[name].raw()
