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
    "memref.copy": (0, 1),
    "torch.aten.copy_": (1, 0),
}
_NEW_PLACES = ("torch.copy.to_tensor", "memref.alloc", "memref.alloca")
_HARMLESS = (
    *("memref.dim", "memref.dealloc", "torch.aten.size.int", "torch.bind_symbolic_shape"),
    *RETURNS,
)
_IN_PLACE = re.compile(r"torch\.aten\.(\w*[^_]_|__i(and|or|xor|[lr]shift)__)(\.\w+)?")
_ONLY_READS = re.compile(  # but the result may be a view
    r"torch\.(aten|prims)\.\w+(\.(?!\w*out$)\w+)?"
    r"|torch\.(prim\.List\w+|tensor_static_info_cast|derefine)"
)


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
        self._views: set[Definition] = set()  # each may share its elements with a place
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
        if op.name in _NEW_PLACES:
            self._places.add(Definition(op, 0))
        elif op.name in _WRITES:
            self._write(op)
        elif _IN_PLACE.fullmatch(op.name):
            self.obstacle = op
        elif self._places and op.name not in _HARMLESS:
            taken = [x for x in _taken(op) if x in self._places or x in self._views]
            if op.name in _READS and taken:
                self.same[Definition(op, 0)] = self.held.get(taken[0], taken[0])
            elif op is source and not any(place in self.held for place in taken):
                self._run_attention(op)
            elif taken and op is not source and op.result_count and _ONLY_READS.fullmatch(op.name):
                self._unsure = op
                self._views |= {Definition(op, n) for n in range(op.result_count)}
            elif taken:
                self.obstacle = self.obstacle or op

    def _write(self, op: Op) -> None:
        values = [origin(op, token) for token in op.operands]
        value, place = (values[n] if n < len(values) else None for n in _WRITES[op.name])
        if not (value and place and (place in self._places or op.name == "hal.tensor.alias")):
            if op.name.startswith("torch.") or any(x in self._views for x in values):
                self.obstacle = op
            return
        earlier = self.held.get(place)
        if earlier in self._views and _is_used(earlier):  # it would change too
            self.obstacle = op
        if op.name == "torch.aten.copy_":  # it casts and broadcasts, and returns the place itself
            self.obstacle = op if value in self.held else self.obstacle
            self._views.add(value := Definition(op, 0))
        self.held[place] = self.held.get(value, value)

    def _run_attention(self, op: Op) -> None:
        if op.result_count or not op.name.startswith("iree_linalg_ext"):
            return
        for position, use in enumerate(ins_and_outs(op, 3 if "online" in op.name else 1)[1]):
            if (place := origin(op, use.value)) in self._places:
                self.held[place] = Definition(op, position)


def _is_used(value: Definition) -> bool:
    return isinstance(value.owner, Op) and value in value.owner.region.users


def _taken(op: Op) -> Iterator[Definition | None]:
    for each in (op, *(inner for region in op.regions for inner in region.walk())):
        yield from (origin(each, x) for x in everything(each.header) if x.text[0] == "%")
