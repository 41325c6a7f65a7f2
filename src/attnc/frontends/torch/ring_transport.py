"""The ranks of a process group as a ring, in which each sends to the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from attnc.errors import InputError


class Ring:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise InputError(
                "torch.distributed is not initialised; call init_process_group on every rank, "
                "or use attnc.attention in a single process."
            )
        self._group = dist.group.WORLD if group is None else group
        self.rank: int = dist.get_rank(self._group)
        self.size: int = dist.get_world_size(self._group)
        if self.rank < 0:
            raise InputError("This process is not in `group`; call only from its members.")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        values = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def circulate(
        self, own: Sequence[Tensor], lengths: Sequence[int]
    ) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Each rank's tensors with that rank, our own first.

        While the caller works on one rank's, the next are on their way.
        """
        held: Sequence[Tensor] = [x.contiguous() for x in own]
        for step in range(self.size - 1):
            origin = (self.rank - step) % self.size
            transfer = self.pass_on(held, lengths[origin - 1], tag=0)
            yield origin, held
            held = transfer.wait()
        yield (self.rank + 1) % self.size, held

    def pass_on(self, tensors: Sequence[Tensor], arriving: int, tag: int) -> Transfer:
        """Start to send dense `tensors`, and to receive their like with `arriving` positions."""
        if self.size == 1:
            return Transfer([], tensors, tensors)
        received = [x.new_empty(*x.shape[:-2], arriving, x.shape[-1]) for x in tensors]
        operations = [
            dist.P2POp(
                move,
                x,
                dist.get_global_rank(self._group, (self.rank + direction) % self.size),
                self._group,
                tag * len(tensors) + position,
            )
            for move, direction, batch in ((dist.isend, 1, tensors), (dist.irecv, -1, received))
            for position, x in enumerate(batch)
            if x.numel()
        ]
        return Transfer(dist.batch_isend_irecv(operations) if operations else [], tensors, received)


class Transfer:
    def __init__(self, works: list[Any], sent: Sequence[Tensor], received: Sequence[Tensor]):
        self._works, self._sent, self._received = works, sent, received

    def wait(self) -> Sequence[Tensor]:
        while self._works:
            self._works.pop().wait()
        self._sent = ()
        return self._received
