"""Rewrite the tables and the chart in `docs/` from a folder of results: `tables.py FOLDER`."""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from peers import PEERS

DOCS = Path(__file__).parent.parent / "docs"


def _best_peer(row):
    timed = {k: v for k, v in row["timings"].items() if isinstance(v, dict)}
    return min(timed.keys() & {"original", *PEERS}, key=lambda label: timed[label]["median"])


def _speedup(row, label="fusions"):
    return row["timings"][_best_peer(row)]["median"] / row["timings"][label]["median"]


def _latency(rows):
    for row in rows:
        times, best = row["timings"], _best_peer(row)
        cells = {
            "Model": row["race"] + f", {row['size']}" * (row["size"] != "usual"),
            "Original": f"{times['original']['median']:.1f}",
            "Best peer": f"{times[best]['median']:.1f} {best}",
            "fusions": f"{times['fusions']['median']:.1f}",
            "Speedup": f"**{_speedup(row):.2f}x**",
        }
        if "nvidia" in times:
            cells["With `--adapter nvidia`"] = f"{_speedup(row, 'nvidia'):.2f}x"
        if "device-only" in times:
            cells["With `--device-only`"] = f"{_speedup(row, 'device-only'):.2f}x"
        if "nvidia" in times and row["size"] == "usual":
            firsts = times[best]["first"], times["fusions"]["first"]
            cells["First result: peer, ours"] = "{:,.0f}, {:,.0f}".format(*firsts)
        yield cells


def _passes(rows):
    for row in rows:
        whole = row["timings"]["fusions"]["median"]
        costs = {k: v["median"] / whole - 1 for k, v in row["timings"].items() if k != "fusions"}
        ranked = sorted(costs, key=costs.get, reverse=True)
        yield {"Model": row["race"], "Left out": ", ".join(f"{k} {costs[k]:+z.0%}" for k in ranked)}


def _tool(rows):
    for row in rows:
        tools = {name: each for name, each in row["tools"].items() if each}
        seconds = {name: each["seconds"] for name, each in tools.items()}
        ours = seconds.pop("fusions")
        yield {
            "Model": f"{row['model']}, {row['megabytes']:.0f} MB",
            **{k: f"{v['seconds']:.1f} s, {v['megabytes']:,.0f} MB" for k, v in tools.items()},
            "Against onnxsim": f"**{seconds['onnxsim'] / ours:.1f}x**",
            "Against the fastest": f"{min(seconds.values()) / ours:.1f}x",
        }


def _counts(rows):
    for row in rows:
        before, after = row["original"], row["fusions"]
        names = {key: key.capitalize().replace("Cpu_", "CPU ") for key in before}
        changes = {name: f"{before[key]:,} → {after[key]}" for key, name in names.items()}
        error = f"{row['error']:.0e}" if row["same"] else "**wrong**"
        yield {"Model": row["model"], **changes, "Error": error}


def _scaling(rows):
    for row in rows:
        cost = {"Seconds": f"{row['seconds']:.0f}", "Peak MB": f"{row['megabytes']:.0f}"}
        yield {"Nodes": f"{row['nodes']:,}", **cost}


def _markdown(rows):
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _chart(rows):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusions"})
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    ranked = sorted(rows, key=_speedup)
    bars = axes.barh([row["race"] for row in ranked], list(map(_speedup, ranked)))
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    mean = geometric_mean(map(_speedup, rows))
    axes.set_xlabel(f"Speedup over the best peer on WebGPU (geometric mean {mean:.2f}x)")
    figure.savefig(DOCS / "speedup.svg", metadata={"Date": None, "Creator": None})


def main(folder):
    results = {
        path.stem: [json.loads(line) for line in path.read_text().splitlines()]
        for path in folder.glob("*.jsonl")
    }
    suite = results.pop("suite", [])
    usual = [row for row in suite if row["size"] == "usual"]
    results |= {"suite": usual, "sizes": [row for row in suite if row not in usual]}
    forms = {"passes": _passes, "tool": _tool, "counts": _counts, "scaling": _scaling}
    tables = {name: forms.get(name, _latency)(rows) for name, rows in results.items() if rows}
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for name, rows in tables.items():
        text = re.sub(rf"(?<=<!-- {name} -->\n\n)(\|.*\n)*", _markdown(list(rows)), text)
    page.write_text(text)
    if usual:
        _chart(usual)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
