"""Run the benchmarks and print their tables: python -m benchmarks [--chart FILE] [PART ...]"""

import argparse
import logging
import platform
import sqlite3
import sys
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from benchmarks import contention, overhead, overspend, scale

SPEED = {
    part.__name__: part
    for part in (
        *(overhead.added_time, overhead.streams, overhead.large_inputs, scale.history),
        *(contention.sqlite, contention.postgresql, scale.locked_ledger, scale.start_up, scale.long_life),
    )
}


def draw(rows, path):
    """Each result as a share of its limit, so that left of the line is a target met."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.share_of_limit][::-1]
    figure = Figure(figsize=(9, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2f66d0" if row.met else "#d08a2f" for row in rows]
    bars = axes.barh([row.work for row in rows], [row.share_of_limit for row in rows], color=colours)
    axes.bar_label(bars, [f"{row.ratio:.2f}" for row in rows], padding=-30, color="white")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Time as a share of what the target allows (labels: the measured ratio)", loc="right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def print_table(columns, rows):
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=None if sys.stdout.isatty() else 400, markup=False).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(SPEED)}, overspend (default: all)"
    )
    parser.add_argument("--chart", type=Path, help="also draw the results into this file")
    arguments = parser.parse_args()
    parts = arguments.parts or [*SPEED, "overspend"]
    if unknown := set(parts) - {*SPEED, "overspend"}:
        parser.error(f"there is no part {unknown.pop()}")
    if "postgresql" in parts and sys.version_info < (3, 13):
        parser.error("snipz, the peer on PostgreSQL, needs Python 3.13")

    logging.disable(logging.WARNING)
    rows, spending = [], None
    # Beside the code, because /tmp may be memory, where waiting for the disk is free.
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=".") as name:
        folder = Path(name).resolve()
        with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
            bar = progress.add_task("", total=len(parts))
            for done, part in enumerate(parts):
                progress.update(bar, completed=done, description=part, refresh=True)
                if part == "overspend":
                    spending = overspend.table(folder)
                else:
                    rows += SPEED[part](folder)
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {platform.platform()}")
    if rows:
        lines = [(r.work, f"{r.ratio:.2f}", r.target, "met" if r.met else "missed", r.detail) for r in rows]
        print_table(("Work", "Ratio", "Target", "", "Measured"), lines)
    if spending:
        print_table(*spending)
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
