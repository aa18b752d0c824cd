"""Rewrite the tables and the chart in `docs/` from a folder of results: `tables.py FOLDER`."""

import json
import re
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import matplotlib.pyplot as plt
from conversions import TOOLS
from peers import PEERS
from suite import SUITE

from fusions.providers.names import CPU, WEBGPU

DOCS = Path(__file__).parent.parent / "docs"
FURTHER = {"nvidia": "With `--adapter nvidia`", "device-only": "With `--device-only`"}
TOKEN = {"Speed": ("fusions", "builder"), "Speed, unpadded": ("unpadded", "builder")}
PROMPT = {
    "Speed": ("last", "builder"),
    "Against pruned": ("last", "pruned"),
    "Both, against pruned": ("both", "pruned"),
}


def _best_peer(row):
    timed = {k: v for k, v in row["timings"].items() if isinstance(v, dict)}
    return min(timed.keys() & {"original", *PEERS}, key=lambda label: timed[label]["median"])


def _speedup(row, label="fusions"):
    return row["timings"][_best_peer(row)]["median"] / row["timings"][label]["median"]


def _mean(rows, label="fusions"):
    return geometric_mean(_speedup(row, label) for row in rows)


def _runs(rows):
    """A file may hold several runs, one after the other."""
    count = len({(row["race"], row["size"]) for row in rows})
    return [rows[start : start + count] for start in range(0, len(rows), count)]


def _title(row):
    return row["race"] + f", {row['size']}" * (row["size"] != "usual")


def _latency(rows, wrong):
    """Of several runs, the one in which we do worst."""
    rows, more = min(_runs(rows), key=_mean), rows[0]["timings"].keys() & FURTHER
    for row in rows:
        best = _best_peer(row)
        times = {
            label: f"{row['timings'][label]['median']:.1f}" + "†" * ((row["race"], label) in wrong)
            for label in ("original", best, "fusions")
        }
        yield {
            "Model": _title(row),
            "Original": times["original"],
            "Best peer": f"{times[best]} {best}",
            "fusions": times["fusions"],
            "Speedup": f"**{_speedup(row):.2f}x**",
            **{FURTHER[label]: f"{_speedup(row, label):.2f}x" for label in more},
        }
    if [row["race"] for row in rows] == list(SUITE):
        blank = dict.fromkeys(("Original", "Best peer", "fusions"), "")
        means = {FURTHER[label]: f"{_mean(rows, label):.2f}x" for label in more}
        yield {"Model": "Geometric mean", **blank, "Speedup": f"**{_mean(rows):.2f}x**", **means}


def _against(rows, ratios):
    """Each entry's median time over the runs, and the lowest that some ratios of them came to."""
    for samples in zip(*_runs(rows)):
        runs = [{k: v["median"] for k, v in row["timings"].items()} for row in samples]
        times = {label: f"{median(run[label] for run in runs):.1f}" for label in runs[0]}
        lowest = {k: min(run[b] / run[a] for run in runs) for k, (a, b) in ratios.items()}
        yield {"": _title(samples[0]), **times, **{k: f"**{v:.2f}x**" for k, v in lowest.items()}}


def _first(rows):
    samples = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for label, timing in row["timings"].items():
            samples[row["race"]][label].append(timing["first"])
    for name, by_label in samples.items():
        yield {"Model": name, **{k: f"{median(v):,.0f}" for k, v in by_label.items()}}


def _dtypes(rows):
    for tool in TOOLS:
        timings = {row["race"]: row["timings"].get(tool) for row in rows}
        times = {name: f"{each['median']:.1f}" if each else "" for name, each in timings.items()}
        yield {"Tool and type": tool.replace("-", ", "), **times}


def _conversions(rows):
    for row in (row for row in rows if row["tool"] in TOOLS):
        errors = {
            title: "{:.2g}, {:.0%}".format(*row[provider]) if provider in row else ""
            for title, provider in (("Error on the CPU", CPU), ("On WebGPU", WEBGPU))
        }
        yield {
            "Model": row["model"],
            "Tool and type": row["tool"].replace("-", ", "),
            "MB": f"{row['size']:.1f}",
            **errors,
            "The tool": _cost(row),
        }


def _cost(spent):
    return f"{spent['seconds']:.1f} s, {spent['megabytes']:,.0f} MB"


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
            **{name: _cost(spent) for name, spent in tools.items()},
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
    axes.set_xlabel(f"Speedup over the best peer (geometric mean {_mean(rows):.2f}x)")
    figure.savefig(DOCS / "speedup.svg", metadata={"Date": None, "Creator": None})


def main(folder):
    results = {
        path.stem: [json.loads(line) for line in path.read_text().splitlines()]
        for path in folder.glob("*.jsonl")
    }
    wrong = {
        (row["race"], label)
        for row in results.pop("values", [])
        for label, faults in row["faults"].items()
        if all(faults.values())
    }
    forms = {
        "builder": partial(_against, ratios=TOKEN),
        "prompt": partial(_against, ratios=PROMPT),
        **{f.__name__[1:]: f for f in (_first, _dtypes, _conversions, _passes)},
        **{f.__name__[1:]: f for f in (_tool, _counts, _scaling)},
    }
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for name, rows in results.items():
        form = forms.get(name.removesuffix("-python"), partial(_latency, wrong=wrong))
        text = re.sub(rf"(?<=<!-- {name} -->\n\n)(\|.*\n)*", _markdown(list(form(rows))), text)
    page.write_text(text)
    if "suite" in results:
        _chart(min(_runs(results["suite"]), key=_mean))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
