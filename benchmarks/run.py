"""Run the benchmarks. Each measurement prints one JSON object per line."""

import argparse
import json
from pathlib import Path

import conversions
import counts
import latency
import races
import tool
import values
from suite import MODELS, SUITE

MEASUREMENTS = {
    "tool": tool.beside_peers,
    "conversions": conversions.compare,
    "counts": counts.count,
    "predictions": counts.predictions,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in MEASUREMENTS:
        models = commands.add_parser(name)
        usual = conversions.NAMES if name == "conversions" else SUITE
        models.add_argument("models", nargs="*", default=list(usual), help=", ".join(MODELS))
    commands.add_parser("scaling")
    pack = commands.add_parser("pack", help="prepare a folder of graphs to time")
    pack.add_argument("group", choices=races.GROUPS)
    pack.add_argument("folder", type=Path)
    check = commands.add_parser("values", help="check the entries of a group, with real weights")
    check.add_argument("group", choices=("suite", "others", "architectures", "cpu"))
    time = commands.add_parser("time", help="time a packed folder")
    time.add_argument("folder", type=Path)
    time.add_argument("--web", metavar="VERSION", help="in Chromium, on this onnxruntime-web")
    asked = parser.parse_args()
    match asked.command:
        case "pack":
            return latency.pack(races.GROUPS[asked.group](), asked.folder)
        case "time":
            rows = latency.time(asked.folder, asked.web)
        case "values":
            rows = values.check(races.GROUPS[asked.group]())
        case "scaling":
            rows = tool.scaling()
        case name:
            rows = MEASUREMENTS[name](asked.models)
    for row in rows:
        print(json.dumps(row), flush=True)
    return None


if __name__ == "__main__":
    main()
