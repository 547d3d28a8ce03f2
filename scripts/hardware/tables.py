"""Makes the docs' tables from the results of run.py that are kept in docs/hardware/."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parents[2] / "docs"
NONE = "No card has run the hardware script yet."


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    r"""
    >>> print(table(["Check", "Result"], [["a|b", "two\n  lines"]]))
    | Check | Result |
    | --- | --- |
    | a\|b | two lines |
    """
    lines = (
        [" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in [header, ["---"] * len(header), *rows]
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def card(run: Any) -> str:
    return str(run["doctor"]["device"]).partition(" with ")[0]


def rows(run: Any) -> list[list[str]]:
    return [row for found in run["checks"].values() for row in found]


def overview(runs: list[Any]) -> str:
    def line(run: Any) -> list[str]:
        verdicts = [row[1] for row in rows(run)]
        return [card(run), run["date"], *(str(verdicts.count(verdict)) for verdict in ("ok", "FAIL", "skipped"))]

    return table(["Card", "Date", "Passed", "Failed", "Skipped"], map(line, runs))


def details(runs: list[Any]) -> str:
    return "\n\n".join(f"### {card(run)}, {run['date']}\n\n{table(['Check', '', 'Result'], rows(run))}" for run in runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a table is out of date")
    args, runs, stale = parser.parse_args(), [], False
    for file in sorted(DOCS.glob("hardware/*.json")):
        runs.append(json.loads(file.read_text()))
        if runs[-1]["toy"] or "simulated" in (runs[-1]["doctor"].get("device") or "simulated"):
            sys.exit(f"{file} is not from a full run on a card")
    for page, make in [(DOCS / "gpu.md", overview), (DOCS / "hardware.md", details)]:
        before, _, after = re.split(
            r"(?<=<!-- tables\.py -->\n)(.*)(?=<!-- end -->)", page.read_text(), flags=re.DOTALL
        )
        text = f"{before}{make(runs) if runs else NONE}\n\n{after}"
        if text != page.read_text():
            stale = True
            print(f"{page} is out of date" if args.check else f"Wrote {page}")
            if not args.check:
                page.write_text(text)
    return int(stale and args.check)


if __name__ == "__main__":
    sys.exit(main())
