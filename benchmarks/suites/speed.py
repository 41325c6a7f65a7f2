"""Time attnc beside its peers and the machine's ceiling, and print a table for each set.

python -m benchmarks speed                                       everything
python -m benchmarks speed dense --only bert,vit --types f32     a part
python -m benchmarks speed --publish     everything, and update this processor's page and the plot
"""

import json
import platform
import sys
from pathlib import Path

import torch

from attnc.backends.targets.cpu import host
from benchmarks import peers
from benchmarks.harness import ceilings, measure, processors, report, tables
from benchmarks.harness.flags import add_count, add_names, add_publish
from benchmarks.harness.machine import add_threads, use_threads
from benchmarks.harness.workloads import SETS, TYPES

_WORKLOADS = [workload for each in SETS.values() for workload in each]
_MOST_IREE_FLOPS = 5e8  # it needs half a minute for one call of a long workload


def run_set(name, found, flags):
    by_bytes = name == "decode"
    ceiling, amount = (ceilings.read_rate if by_bytes else ceilings.fma_peak)(flags.threads)
    for workload, build in SETS[name].items():
        if workload not in flags.only:
            continue
        for kind in ["f32"] if name == "variants" else flags.types:
            case, rivals = build(TYPES[kind]), dict(found)
            if not flags.all_iree and (kind != "f32" or case.flops > _MOST_IREE_FLOPS):
                rivals.pop("IREE", None)
            rivals = None if flags.no_peer else rivals
            row = measure.compare(case, rivals, ceiling, flags.threads, flags.rounds)
            row |= {"set": name, "workload": workload, "type": kind, "ceiling_work": amount}
            row["work"] = case.kv_bytes if by_bytes else case.flops
            if kind == "f32" and name != "variants" and flags.threads > 1:
                row["scaling"] = measure.scaling(case, flags.threads, flags.rounds)
            print(f"{workload} in {kind}: {row['seconds'] * 1e3:.3g} ms", file=sys.stderr)
            yield row


def add_flags(parser):
    add_names(parser, "sets", SETS)
    add_names(parser, "--only", _WORKLOADS)
    add_names(parser, "--types", TYPES)
    add_names(parser, "--peers", peers.MODULES)
    parser.add_argument("--no-peer", action="store_true", help="time attnc alone")
    parser.add_argument("--all-iree", action="store_true", help="not only short workloads in f32")
    add_count(parser, "--rounds", 7)
    add_threads(parser)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    add_publish(parser)


def run(flags):
    if flags.publish:
        if flags.sets != list(SETS) or flags.only != _WORKLOADS or flags.no_peer:
            flags.error("--publish needs a whole run, with peers")
        # Now, so that a missing matplotlib does not waste the run.
        from benchmarks.harness import plot
    found, missing = peers.load([] if flags.no_peer else flags.peers)
    use_threads(flags.threads)
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    results = {
        "format": 2,
        "model": host().model,
        "machine": f"{host().model} with {8 * host().vector_bytes}-bit vectors",
        "system": platform.system(),
        "threads": flags.threads,
        "rounds": flags.rounds,
        "versions": versions | {name: peer.VERSION for name, peer in found.items()},
        "missing": missing,
        "rows": [row for name in flags.sets for row in run_set(name, found, flags)],
    }
    if flags.json:
        flags.json.write_text(json.dumps(results, indent=1))
    sections = report.sections(results)
    print("\n\n".join(sections.values()))
    if flags.publish:
        processors.publish(results["model"], sections)
        plot.draw(results, tables.DOCS / "headline.svg")
