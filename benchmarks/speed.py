"""Time attnc beside its peers and the machine's ceiling, and print a table for each set.

python benchmarks/speed.py                                       everything
python benchmarks/speed.py dense --only bert,vit --types f32     a part
python benchmarks/speed.py --publish     everything, and update docs/performance.md and the plot
"""

import argparse
import json
import platform
import sys
from pathlib import Path

import ceilings
import measure
import peers
import tables
import torch
from workloads import SETS, TYPES

import attnc
from attnc.backends.targets.cpu import host
from attnc.runtime.cores import usable_cores

_MOST_IREE_FLOPS = 5e8  # it needs half a minute for one call of a long workload


def run_set(name, found, arguments):
    by_bytes = name == "decode"
    ceiling, amount = (ceilings.read_rate if by_bytes else ceilings.fma_peak)(arguments.threads)
    for workload, build in SETS[name].items():
        if arguments.only and workload not in arguments.only:
            continue
        for kind in ["f32"] if name == "variants" else arguments.types:
            case, rivals = build(TYPES[kind]), dict(found)
            if not arguments.all_iree and (kind != "f32" or case.flops > _MOST_IREE_FLOPS):
                rivals.pop("IREE", None)
            rivals = None if arguments.no_peer else rivals
            row = measure.compare(case, rivals, ceiling, arguments.threads, arguments.rounds)
            row |= {"set": name, "workload": workload, "type": kind, "ceiling_work": amount}
            row["work"] = case.kv_bytes if by_bytes else case.flops
            if kind == "f32" and name != "variants" and arguments.threads > 1:
                row["scaling"] = measure.scaling(case, arguments.threads, arguments.rounds)
            print(f"{workload} in {kind}: {row['seconds'] * 1e3:.3g} ms", file=sys.stderr)
            yield row


def _parse():
    def some_of(choices):
        def parse(text):
            if unknown := set(text.split(",")) - set(choices):
                raise argparse.ArgumentTypeError(f"no {min(unknown)}; there are {list(choices)}")
            return text.split(",")

        return parse

    workloads = [workload for each in SETS.values() for workload in each]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="*", type=some_of(SETS), help=", ".join(SETS))
    parser.add_argument("--only", type=some_of(workloads), help="workloads, with commas between")
    parser.add_argument("--types", type=some_of(TYPES), default=list(TYPES))
    parser.add_argument("--peers", type=some_of(peers.MODULES), default=list(peers.MODULES))
    parser.add_argument("--no-peer", action="store_true", help="time attnc alone")
    parser.add_argument("--all-iree", action="store_true", help="not only short workloads in f32")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if arguments.publish and (arguments.sets or arguments.only or arguments.no_peer):
        parser.error("--publish needs a whole run, with peers")
    arguments.sets = [name for names in arguments.sets for name in names] or list(SETS)
    return arguments


def main():
    arguments = _parse()
    if arguments.publish:
        import headline  # now, so that a missing matplotlib does not waste the run
    found, missing = peers.load([] if arguments.no_peer else arguments.peers)
    torch.set_num_threads(arguments.threads)
    attnc.set_num_threads(arguments.threads)
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    run = {
        "format": 1,
        "machine": f"{host().model} with {8 * host().vector_bytes}-bit vectors",
        "system": platform.system(),
        "threads": arguments.threads,
        "rounds": arguments.rounds,
        "versions": versions | {name: peer.VERSION for name, peer in found.items()},
        "missing": missing,
        "rows": [row for name in arguments.sets for row in run_set(name, found, arguments)],
    }
    if arguments.json:
        arguments.json.write_text(json.dumps(run, indent=1))
    sections = tables.sections(run)
    print("\n\n".join(sections.values()))
    if arguments.publish:
        tables.publish(sections)
        headline.draw(run, tables.DOCS / "headline.svg")


if __name__ == "__main__":
    main()
