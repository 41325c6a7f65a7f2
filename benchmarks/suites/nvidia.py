"""Time attnc on an NVIDIA card, beside PyTorch's back ends and the card's ceilings.

python -m benchmarks nvidia dense --only unet,vae --types f16 --targets sm_90a --peers flash,cudnn

Workers first compile and check everything, side by side. Then one at a time has the card, and
times a row's contenders in turns: by CUDA events, but in `calls` by the host's clock.
"""

import contextlib
import os
import queue
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from attnc.backends.targets.gpu import GPUS
from attnc.runtime.cores import usable_cores
from attnc.runtime.devices.cards import cards
from attnc.tools.timing import speedup
from benchmarks.harness import call_workloads, card_measure, card_workloads, tables
from benchmarks.harness.card_measure import Row
from benchmarks.harness.flags import add_count, add_names
from benchmarks.harness.workers import Failure, Here, Worker

PEERS = {
    "dense": ("flash", "cudnn", "flex"),
    "decode": ("flash", "cudnn", "flex"),
    "variants": ("flex", "torch"),
    "training": ("flash", "cudnn"),
    "calls": ("torch",),
}
SETS = card_workloads.SETS | {"calls": [x for x in call_workloads.CALLS if x != "sdpa"]}
_UNITS = {"decode": ("GB/s", 1e9), "calls": ("us", None)}
_WORKER_BYTES = 4 << 30  # of the card's memory


@dataclass
class _Entry:
    row: Row
    peers: list
    worker: object = None  # the one that holds its compiled FlexAttention
    absent: dict = field(default_factory=dict)  # for a contender, what its cell says instead
    failures: dict = field(default_factory=dict)
    ratios: dict = field(default_factory=dict)  # by target and peer
    ceiling: float | None = None

    def ask(self, names, function, *arguments):
        """A failure counts against all of `names`."""
        try:
            return self.worker.ask(function, *arguments)
        except Failure as failure:
            self.absent |= dict.fromkeys(names, "FAILED")
            self.failures |= dict.fromkeys(names, str(failure))
            return None

    def present(self, names):
        return [x for x in names if x not in self.absent]

    def prepare(self, targets, idle):
        self.worker = idle.get()
        for target in targets:
            self.ask([target], card_measure.try_ours, self.row, target)
        for peer in self.peers:
            if (word := self.ask([peer], card_measure.try_peer, self.row, peer)) is not None:
                self.absent[peer] = word
        self.ask([], card_measure.release)
        idle.put(self.worker)

    def cells(self, targets, rounds):
        ours, peers = self.present(targets), self.present(self.peers)
        found = ours and self.ask(ours, card_measure.timed, self.row, ours, peers, rounds)
        self.ask([], card_measure.release)
        times, work, self.ceiling = found or ({}, None, None)
        seconds = {name: statistics.median(samples) for name, samples in times.items()}
        per_unit = _unit(self.row.set)[1]
        self.ratios = {
            (a, b): speedup(times[a], times[b]) for a in ours for b in peers if a in times
        }

        def figure(name):
            if name not in times:
                return self.absent.get(name, "")
            return (
                f"{work / seconds[name] / per_unit:.0f}" if work else f"{seconds[name] * 1e6:.1f}"
            )

        def each(text):
            return " / ".join(text(x) if x in times else "-" for x in targets)

        cells = [self.row.workload, self.row.type, *map(figure, [*targets, *self.peers])]
        if per_unit:
            cells.append(each(lambda x: f"{seconds[x] * 1e3:.3g}"))
            cells.append(each(lambda x: f"{work / seconds[x] / self.ceiling:.0%}"))
        for peer in self.peers:
            ratios = each(lambda x, peer=peer: f"{self.ratios.get((x, peer), 0):.2f}x")
            cells.append(ratios if peer in times else "")
        return cells


def _unit(name):
    return _UNITS.get(name, ("TFLOP/s", 1e12))


def _show(name, entries, targets, rounds):
    (unit, per_unit), peers = _unit(name), entries[0].peers
    headings = [f"{name}, {unit}", "Type", *targets, *peers]
    headings += ["Time, ms", "Of ceiling"] * bool(per_unit) + [f"Against {x}" for x in peers]
    print()
    tables.show(headings, (entry.cells(targets, rounds) for entry in entries), 2)
    if rates := [x.ceiling for x in entries if x.ceiling]:
        print(f"Ceiling: {statistics.median(rates) / per_unit:.0f} {unit}.")
    for pair in [(target, peer) for target in targets for peer in peers]:
        if found := [x.ratios[pair] for x in entries if pair in x.ratios]:
            mean = f"geometric mean {statistics.geometric_mean(found):.2f}x"
            print(f"{' against '.join(pair)}: {mean}, least {min(found):.2f}x.")


def _show_failures(entries):
    places = {}
    for entry in entries:
        for name, text in entry.failures.items():
            places.setdefault((name, text), []).append(" ".join(entry.row))
    for (name, text), rows in places.items():
        print(f"{name} failed in {', '.join(rows)}: {text}")


def _prepare(entries, targets, workers):
    started, idle = time.monotonic(), queue.Queue()
    for worker in workers:
        idle.put(worker)
    if len(workers) == 1:  # on this thread, where a profiler looks
        for entry in entries:
            entry.prepare(targets, idle)
    else:
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(lambda entry: entry.prepare(targets, idle), entries))
    print(f"Compiled and checked in {time.monotonic() - started:.0f} s.", flush=True)


def _own_targets():
    name = cards("nvidia")[0].target.name
    exact = f"{cards('nvidia')[0].chip.architecture}a"
    return [name, exact] if exact in GPUS else [name]


def add_flags(parser):
    add_names(parser, "sets", SETS)
    add_names(parser, "--only", {name: 0 for each in SETS.values() for name in each})
    add_names(parser, "--types", ["f16", "bf16"])
    add_names(parser, "--targets", [x.name for x in GPUS.values() if x.vendor == "nvidia"])
    parser.set_defaults(targets=None)  # the card's own: on an H100, sm_90 and sm_90a
    add_names(parser, "--peers", ["flash", "cudnn", "flex", "torch", "none"])
    add_count(parser, "--rounds", 7)
    add_count(parser, "--workers", usable_cores())
    add_count(parser, "--patience", 120)  # seconds, for one compile or one row's timing
    parser.add_argument("--here", action="store_true", help="use no workers, as for a profiler")
    parser.add_argument("--find-card", action="store_true", help="only name the card")


def run(flags):
    if not (torch.version.cuda and torch.cuda.is_available()):
        lack = "finds no NVIDIA card or driver" if torch.version.cuda else "was built without CUDA"
        sys.exit(f"Nothing can be run on a GPU here: torch {torch.__version__} {lack}.")
    card, targets = cards("nvidia")[0], flags.targets or _own_targets()
    print(f"{card}, torch {torch.__version__}, targets {' / '.join(targets)}", flush=True)
    if flags.find_card:
        return
    entries = [
        _Entry(Row(name, workload, kind), [x for x in PEERS[name] if x in flags.peers])
        for name in flags.sets
        for kind in flags.types[: 1 if name == "calls" else None]
        for workload in SETS[name]
        if workload in flags.only
    ]
    if not entries:
        flags.error("those sets have none of those workloads")
    for name in ("TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")  # each worker has one core
    count = max(min(flags.workers, len(entries), card.free_bytes() // _WORKER_BYTES), 1)
    workers = [Here()] if flags.here else [Worker(flags.patience) for _ in range(count)]
    with contextlib.ExitStack() as stack:
        stack.callback(_show_failures, entries)
        for worker in workers:
            stack.callback(worker.stop)
        _prepare(entries, targets, workers)
        for name in dict.fromkeys(entry.row.set for entry in entries):
            _show(name, [x for x in entries if x.row.set == name], targets, flags.rounds)
    if failed := sum(not entry.failures.keys().isdisjoint(targets) for entry in entries):
        sys.exit(f"attnc failed in {failed} of {len(entries)} rows.")
