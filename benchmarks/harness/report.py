"""A run of the speed suite as Markdown."""

import statistics

from benchmarks.harness.tables import table

_SHORT = {"MultiHeadAttention": "MHA", "GroupQueryAttention": "GQA", "Attention": "ATT"}
_SHORT |= {isa: isa for isa in ("amx", "neon", "vec", "vec16")}


def over_fastest(row):
    """The speed-up over whichever peer was fastest, or None."""
    return min((peer["ratio"] for peer in row["peers"].values() if peer["in_turns"]), default=None)


def over_torch(row):
    return row["peers"].get("torch", {}).get("ratio")


def mean(rows, ratio):
    """The geometric mean over the rows that have this ratio."""
    ratios = list(filter(None, map(ratio, rows)))
    return statistics.geometric_mean(ratios) if ratios else None


def grouped(rows, field):
    return {key: [x for x in rows if x[field] == key] for key in (row[field] for row in rows)}


def _times(ratio):
    return "" if ratio is None else f"{ratio:.2f}x"


def _peer_cell(row, name):
    if (peer := row["peers"].get(name)) is None:
        return "fails" if name in row["problems"] else ""
    rate = f"{'' if peer['in_turns'] else '~'}{row['work'] / peer['seconds'] / 1e9:.1f}"
    return f"{_SHORT[peer['op']]} {rate}" if peer["op"] in _SHORT else rate


def _set(name, rows):
    unit, limit = ("GB/s", "read rate") if name == "decode" else ("GFLOP/s", "f32 peak")
    peers = list(dict.fromkeys(x for row in rows for x in (*row["peers"], *row["problems"])))
    ratios = {"Over torch": over_torch} if peers else {}
    ratios |= {"Over fastest": over_fastest} if len(peers) > 1 else {}
    by_type = grouped(rows, "type")
    lines = [
        [
            row["workload"],
            row["type"],
            f"{row['seconds'] * 1e3:.3g}",
            f"{row['work'] / row['seconds'] / 1e9:.1f}",
            f"{row['ceiling_ratio'] * row['work'] / row['ceiling_work']:.0%}",
            *(_peer_cell(row, peer) for peer in peers),
            *(_times(ratio(row)) for ratio in ratios.values()),
        ]
        for each in by_type.values()
        for row in each
    ]
    for kind, each in [*by_type.items(), ("all", rows)][: len(by_type) + (len(by_type) > 1)]:
        means = [_times(mean(each, ratio)) for ratio in ratios.values()]
        lines += [["Geometric mean", kind, *[""] * (3 + len(peers)), *means]] if peers else []
    header = ["Workload", "Type", "ms", unit, f"Of {limit}", *peers, *ratios]
    ceiling = statistics.median(row["ceiling_work"] / row["ceiling_seconds"] for row in rows)
    text = f"{table(header, lines, 2)}\n\nThe {limit} is {ceiling / 1e9:.1f} {unit}."
    if name != "decode" and by_type.keys() != {"f32"}:
        text += " It does not bound f16 or bf16 on a matrix unit."
    problems = [
        f"- {row['workload']} in {row['type']}, {peer}: {problem}"
        for row in rows
        for peer, texts in row["problems"].items()
        for problem in texts
    ]
    return "\n\n".join([text, "Left out:", "\n".join(problems)]) if problems else text


def sections(run):
    """Text by the name of its place on the processor's page."""
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    machine = [
        f"{run['machine']}, {run['threads']} threads, {run['system']}, {run['rounds']} rounds.",
        f"{versions}.",
        *(f"{name} was not measured: {why}." for name, why in run["missing"].items()),
    ]
    texts = {"machine": "\n".join(machine)}
    texts |= {name: _set(name, rows) for name, rows in grouped(run["rows"], "set").items()}
    if lines := [[x["workload"], _times(x["scaling"])] for x in run["rows"] if "scaling" in x]:
        texts["threads"] = table(["Workload", f"{run['threads']} threads over 1"], lines, 1)
    return texts
