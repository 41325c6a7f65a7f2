"""Time attnc beside PyTorch and the machine's ceiling, and print a table for each set.

python benchmarks/speed.py [dense decode variants] [--only bert,vit] [--types f32] [--no-peer]
"""

import argparse
import statistics

import ceilings
import torch
from workloads import SETS, TYPES, check

import attnc
from attnc.runtime.cores import usable_cores
from attnc.runtime.timing import alternate, speedup
from attnc.targets.cpu import host

_PAUSE_SECONDS = 0.05  # the ceiling has threads of its own, so let torch's stop spinning


def run_set(name, arguments):
    by_bytes = name == "decode"
    ceiling, amount = (ceilings.read_rate if by_bytes else ceilings.fma_peak)(arguments.threads)
    unit = "GB/s" if by_bytes else "GFLOP/s"
    print(f"\n| {name} | Type | Time, ms | {unit} | Of ceiling | Peer, {unit} | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    ceiling_rates, means = [], []
    for kind in ["f32"] if name == "variants" else arguments.types.split(","):
        ratios = []
        for workload, build in SETS[name].items():
            if arguments.only and workload not in arguments.only.split(","):
                continue
            case = build(TYPES[kind])
            check(case)
            calls = {"ceiling": ceiling, "ours": case.ours}
            if case.peer and not arguments.no_peer:
                calls["peer"] = case.peer
            times = alternate(calls, arguments.rounds, _PAUSE_SECONDS)
            work = case.kv_bytes if by_bytes else case.flops
            middle = {call: statistics.median(samples) for call, samples in times.items()}
            share = speedup(times["ours"], times["ceiling"]) * work / amount
            ceiling_rates.append(amount / middle["ceiling"] / 1e9)
            cells = [
                f"{middle['ours'] * 1e3:.3g}",
                f"{work / middle['ours'] / 1e9:.1f}",
                f"{share:.0%}",
            ]
            if "peer" in times:
                ratios.append(speedup(times["ours"], times["peer"]))
                cells += [f"{work / middle['peer'] / 1e9:.1f}", f"{ratios[-1]:.2f}x"]
            print("|", " | ".join([workload, kind, *cells, "", ""][:7]), "|", flush=True)
        if ratios:
            means.append(f"{statistics.geometric_mean(ratios):.2f}x in {kind}")
    if ceiling_rates:
        print(f"\nCeiling: {statistics.median(ceiling_rates):.1f} {unit}.", end=" ")
    print(f"Geometric mean of the speed-ups: {', '.join(means)}." if means else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), metavar="SET")
    parser.add_argument("--only", help="workloads, with commas between")
    parser.add_argument("--types", default=",".join(TYPES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.sets) - set(SETS) | set(arguments.types.split(",")) - set(TYPES):
        parser.error(f"unknown: {', '.join(unknown)}; sets are {list(SETS)}, types {list(TYPES)}")
    torch.set_num_threads(arguments.threads)
    attnc.set_num_threads(arguments.threads)
    print(f"{host().model}, {arguments.threads} threads, torch {torch.__version__}")
    for name in arguments.sets:
        run_set(name, arguments)


if __name__ == "__main__":
    main()
