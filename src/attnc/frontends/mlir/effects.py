"""Find what a function leaves in the arguments that it overwrites."""

from __future__ import annotations

import re
from collections.abc import Iterator

from attnc.frontends.mlir.calling import in_turn, origin
from attnc.frontends.mlir.lexer import after, everything, first
from attnc.frontends.mlir.structure import RETURNS, Definition, Op, Region
from attnc.frontends.mlir.syntax import MUTABLE, find, ins_and_outs

_READS = ("torch.copy.to_vtensor", "bufferization.to_tensor", "iree_codegen.load_from_buffer")
_WRITES = {  # the positions of the value and of its place
    "torch.overwrite.tensor.contents": (0, 1),
    "bufferization.materialize_in_destination": (0, 1),
    "iree_codegen.store_to_buffer": (0, 1),
    "hal.tensor.alias": (0, 1),
    "torch.aten.copy_": (1, 0),
}
_HARMLESS = ("memref.dim", "torch.aten.size.int", "torch.bind_symbolic_shape", *RETURNS)
_IN_PLACE = re.compile(r"torch\.aten\.\w*[^_]_(\.\w+)?")


class Effects:
    """Of running `body`, in which `source` is the attention op."""

    def __init__(self, body: Region, source: Op) -> None:
        self.held: dict[Definition, Definition] = {}  # the last value written to each place
        self.same: dict[Definition, Definition] = {}  # the value that each read finds
        self.obstacle: Op | None = None  # an op that may write where attnc cannot tell
        self._places = {
            Definition(body, position)
            for position, tokens in enumerate(body.arguments)
            if first(body.module.expanded(after(tokens, ":"))) in MUTABLE
        }
        self._unsure: Op | None = None  # it takes a place, and may keep a view of it
        for op in in_turn(body):
            self._run(op, source)
        if self.held:
            self.obstacle = self.obstacle or self._unsure
        last = body.ops[-1]
        returned = {str(n): token for n, token in enumerate(last.operands)}
        for position, tokens in enumerate(body.arguments):  # IREE's way to give storage to a result
            token = returned.get(first(find(tokens, "iree.abi.output")))
            if token and (value := origin(last, token)):
                self.held[Definition(body, position)] = value

    def _run(self, op: Op, source: Op) -> None:
        if op.name == "torch.copy.to_tensor":
            self._places.add(Definition(op, 0))
        elif op.name in _WRITES:
            values = [origin(op, token) for token in op.operands]
            value, place = (values[n] if n < len(values) else None for n in _WRITES[op.name])
            if value and place and (place in self._places or op.name == "hal.tensor.alias"):
                self.held[place] = self.held.get(value, value)
            elif op.name.startswith("torch."):
                self.obstacle = op
        elif self._places and op.name not in _HARMLESS:
            taken = [x for x in _taken(op) if x in self._places]
            if op.name in _READS and taken:
                self.same[Definition(op, 0)] = self.held.get(taken[0], taken[0])
            elif op is source and not any(place in self.held for place in taken):
                self._run_attention(op)
            elif taken and (op is source or _IN_PLACE.fullmatch(op.name) or not op.result_count):
                self.obstacle = op
            elif taken:
                self._unsure = op
        if op.name != "torch.aten.copy_" and _IN_PLACE.fullmatch(op.name):
            self.obstacle = op

    def _run_attention(self, op: Op) -> None:
        if op.result_count or not op.name.startswith("iree_linalg_ext"):
            return
        for position, use in enumerate(ins_and_outs(op, 3 if "online" in op.name else 1)[1]):
            if (place := origin(op, use.value)) in self._places:
                self.held[place] = Definition(op, position)


def _taken(op: Op) -> Iterator[Definition | None]:
    for each in (op, *(inner for region in op.regions for inner in region.walk())):
        yield from (origin(each, x) for x in everything(each.header) if x.text[0] == "%")
