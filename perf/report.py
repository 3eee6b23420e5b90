#!/usr/bin/env python3
"""Turns the JSON of a benchmark into a table or a chart, or compares two runs."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

COLOURS = ["#d1495b", "#edae49", "#9a9a9a", "#8d6a9f", "#30638e"]
OWN_COLOURS = ["#0b6e4f", "#4cb944"]
CHART_WIDTH = 360
# A bar of more floors than this is cut, and keeps its number.
LONGEST_BAR = 5


@dataclass
class Run:
    """One file's results. A case has one entry for each implementation: its fastest setting."""

    facts: dict[str, Any]
    cases: dict[str, dict[str, dict[str, Any]]]

    @staticmethod
    def read(path: Path) -> Run:
        try:
            data = json.loads(path.read_text(encoding="utf-8"))
            cases: dict[str, dict[str, dict[str, Any]]] = {}
            for entry in data["benchmarks"]:
                if "ratio" in entry and entry.get("run_type") != "aggregate":
                    name = entry["name"].split("/iterations:")[0]
                    case, who = cases.setdefault(name, {}), entry.get("implementation", "kloss")
                    if "setting" not in entry or entry["ratio"] <= case.get(who, entry)["ratio"]:
                        case[who] = entry
            run = Run(data["context"], cases)
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"{path} cannot be read as a benchmark's JSON: {error!r}")
        if not cases:
            sys.exit(f"{path} holds no case with a ratio")
        return run

    @property
    def implementations(self) -> list[str]:
        names = dict.fromkeys(name for case in self.cases.values() for name in case)
        return sorted(names, key=lambda name: not name.startswith("kloss"))

    def with_fastest_peer(self) -> Run:
        """Each case with kloss and the fastest whole call of a peer."""
        cases = {}
        for name, case in self.cases.items():
            cases[name] = {who: entry for who, entry in case.items() if who.startswith("kloss")}
            peers = [
                e for who, e in case.items() if who not in cases[name] and not e.get("partial")
            ]
            if peers:
                best = min(peers, key=lambda entry: entry["ratio"])
                setting = f"{best['implementation']}, {best['setting']}"
                cases[name]["fastest peer"] = best | {"setting": setting}
        return Run(self.facts, cases)

    def headline(self) -> Run:
        """The headline cases under their titles, each with kloss and the fastest peer."""
        cases = {
            entry.get("title", name): case
            for name, case in self.cases.items()
            for entry in case.values()
            if entry.get("headline")
        }
        return Run(self.facts, cases).with_fastest_peer() if cases else self

    def caption(self) -> str:
        keys = ["backend", "processor", "kokkos", "compiler", "versions"]
        facts = [str(self.facts[key]) for key in keys if key in self.facts]
        if int(self.facts.get("ranks", 1)) > 1:
            facts.append(f"{self.facts['ranks']} ranks")
        return "; ".join([*facts, f"commit {self.facts.get('commit', 'unknown')}"]) + "."


def markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, rule, *rows])


def target_of(entry: dict[str, Any]) -> str:
    target = entry.get("target", 0)
    if not target:
        return ""
    return f"{target:.2f}" + (", missed" if round(entry["ratio"], 2) > target else "")


def own_table(run: Run) -> str:
    sharded = int(run.facts.get("ranks", 1)) > 1
    times = ["time_ms", "floor_ms"] + (["compute_ms", "collective_ms"] if sharded else [])
    rows = []
    for name, case in run.cases.items():
        entry = case["kloss"]
        figures = [f"{entry[key]:.3f}" for key in times]
        figures += [f"{entry['ratio']:.2f}", target_of(entry), f"{entry['extra_MiB']:.1f}"]
        rows.append([f"`{name}`", *figures])
    header = ["case", *(key.replace("_", " ") for key in times), "ratio", "target", "extra MiB"]
    return markdown(header, rows)


def by_implementation(run: Run, cell: Callable[[dict[str, Any] | None, float], str]) -> str:
    """`cell` gets an entry, and its case's best ratio."""
    rows = []
    for name, case in run.cases.items():
        best = min(entry["ratio"] for entry in case.values())
        rows.append([name, *(cell(case.get(each), best) for each in run.implementations)])
    return markdown(["case", *run.implementations], rows)


def peer_table(run: Run) -> str:
    def cell(entry: dict[str, Any] | None, best: float) -> str:
        if entry is None:
            return ""
        ratio = f"{entry['ratio']:.2f}"
        memory = entry.get("extra_MiB", 0) / 1024
        parts = [
            f"**{ratio}**" if ratio == f"{best:.2f}" else ratio,
            f"({memory:.1f} GiB)" if memory >= 0.05 else "",
            entry.get("setting", ""),
        ]
        return " ".join(filter(None, parts))

    return by_implementation(run, cell)


def training_table(run: Run) -> str:
    def cell(entry: dict[str, Any] | None, best: float) -> str:
        if entry is None:
            return "out of memory"
        speed = f"{entry['tokens_per_second']:,.0f}"
        speed = f"**{speed}**" if entry["ratio"] == best else speed
        return f"{speed} ({entry['peak_MiB'] / 1024:.1f} GiB) {entry.get('setting', '')}".strip()

    return by_implementation(run, cell)


def table(run: Run) -> str:
    entries = [entry for case in run.cases.values() for entry in case.values()]
    if "tokens_per_second" in entries[0]:
        body = training_table(run)
    else:
        body = own_table(run) if run.implementations == ["kloss"] else peer_table(run)
    return f"{body}\n\n{run.caption()}"


def summary(run: Run) -> str:
    return table(run.headline())


def fastest(run: Run) -> str:
    return table(run.with_fastest_peer())


def detail(run: Run) -> str:
    """The first case, with a row for each implementation."""
    name, case = next(iter(run.cases.items()))
    if not all("gradient_errors" in entry for entry in case.values()):
        sys.exit("this file has no error for each gradient, which peers.py records")
    rows = []
    for who, entry in sorted(case.items(), key=lambda item: item[1]["ratio"]):
        memory = f"{max(0, entry['extra_MiB']):.0f}" if "extra_MiB" in entry else ""
        errors = [f"{error:.1e}" for error in (entry["loss_error"], *entry["gradient_errors"])]
        label = ", ".join(filter(None, [who, entry["setting"]]))
        rows.append([label, f"{entry['time_ms']:.2f}", f"{entry['ratio']:.2f}", memory, *errors])
    errors = ["loss's error", "input gradient's error", "weight gradient's error"]
    header = [name, "ms", "over the floor", "extra MiB", *errors][: len(rows[0])]
    return f"{markdown(header, rows)}\n\n{run.caption()}"


def chart(run: Run) -> str:
    run = run.headline()
    longest = max(entry["ratio"] for case in run.cases.values() for entry in case.values())
    bar, unit = 13, CHART_WIDTH // min(math.ceil(longest), LONGEST_BAR)
    left = 20 + 6 * max(map(len, run.cases))
    title = "Time divided by the floor (the dashed line). Shorter is faster."
    parts = [f'<text x="10" y="20" font-weight="bold">{title}</text>']
    labels, y = [], 36
    for name, case in run.cases.items():
        parts.append(f'<text x="{left - 8}" y="{y + 10}" text-anchor="end">{escape(name)}</text>')
        for implementation in filter(case.__contains__, run.implementations):
            entry = case[implementation]
            colours = OWN_COLOURS if implementation.startswith("kloss") else COLOURS
            colour = colours[run.implementations.index(implementation) % len(colours)]
            width = unit * min(entry["ratio"], LONGEST_BAR)
            who = entry["setting"] if implementation == "fastest peer" else implementation
            label = f"{entry['ratio']:.2f} {escape(who)}"
            end, row = f"{left + width + 4:.0f}", f'y="{y}" height="11"'
            parts.append(f'<rect x="{left}" {row} width="{width:.0f}" fill="{colour}"/>')
            labels.append(f'<rect x="{end}" {row} width="{6 * len(label)}" fill="white"/>')
            labels.append(f'<text x="{end}" y="{y + 10}">{label}</text>')
            y += bar
        y += 8
    parts.append(f'<path d="M{left + unit} 30V{y}" stroke="black" stroke-dasharray="3"/>')
    # The labels come last, on white, so that the line does not run through them.
    parts += ["<g>", *labels, "</g>"]
    size = f'width="{left + CHART_WIDTH + 170}" height="{y + 6}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>"])


def compare(old: Run, new: Run) -> str:
    """Ratios are compared too, since they cancel much of a difference between the machines."""
    rows = []
    for name in {**old.cases, **new.cases}:
        before, after = (run.cases.get(name, {}).get("kloss") for run in (old, new))
        cells = [
            "" if entry is None else f"{entry[key]:.3f}"
            for key in ("time_ms", "ratio")
            for entry in (before, after)
        ]
        change = f"{after['ratio'] / before['ratio'] - 1:+.1%}" if before and after else ""
        rows.append([f"`{name}`", *cells, change])
    header = ["case", "old ms", "new ms", "old ratio", "new ratio", "change of ratio"]
    return f"{markdown(header, rows)}\n\nOld: {old.caption()}\nNew: {new.caption()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for function, files, purpose in [
        (table, 1, "print a Markdown table"),
        (fastest, 1, "print a table of kloss and the fastest peer alone"),
        (summary, 1, "print kloss and the fastest peer for the headline cases"),
        (chart, 1, "print the summary as an SVG chart"),
        (detail, 1, "print each library's time, memory and errors in the first case"),
        (compare, 2, "print an old and a new run side by side"),
    ]:
        command = commands.add_parser(function.__name__, help=purpose)
        command.add_argument("files", type=Path, nargs=files, metavar="JSON")
        command.set_defaults(function=function)
    arguments = parser.parse_args()
    print(arguments.function(*map(Run.read, arguments.files)))


if __name__ == "__main__":
    main()
