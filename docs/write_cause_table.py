"""Rewrites the table in failures.md from the catalogue: python docs/write_cause_table.py"""

import re
from pathlib import Path

from simherd.diagnosis.catalogue import CATALOGUE

PAGE = Path(__file__).with_name("failures.md")
_TABLE = re.compile(r"(?<=<!-- causes -->\n).*(?=<!-- /causes -->)", re.DOTALL)


def with_current_table(page: str) -> str:
    rows = ["| Code | Cause | Outcome | Fix |", "|---|---|---|---|"]
    rows += [
        f"| `{known.code}` | {known.meaning} | {known.restart.value} | {known.fix} |"
        for known in CATALOGUE
    ]
    return _TABLE.sub(lambda match: "\n".join(rows) + "\n", page)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text("utf-8")), "utf-8")
