"""Defines a row of the report, and finds in a log the line that says what went wrong."""

import re
from pathlib import Path
from typing import NamedTuple

from ..tables import markdown

HEADER = ["stage", "subject", "contestant", "ms", "speed against plain", "abreast against it", "GPU peak, MB", "result"]
_ERROR = re.compile(
    r"^(?:\[rank\d+\]: )?((?:[\w.]*(?:Error|Exception)|[\w.]*NotSplitWarning|Fatal Python error):.*)", re.M
)
_LONGEST_CAUSE = 200


class Row(NamedTuple):
    stage: str
    subject: str
    result: str
    has_failed: bool = False
    contestant: str = ""
    milliseconds: str = ""
    against_plain: str = ""
    abreast_against_it: str = ""
    megabytes: str = ""

    def cells(self) -> list[str]:
        figures = [self.milliseconds, self.against_plain, self.abreast_against_it, self.megabytes]
        result = "**FAILED**: " * self.has_failed + " ".join(self.result.split()).replace("|", "\\|")
        return [self.stage, self.subject, self.contestant, *figures, result]


def table_of(rows: list[Row]) -> str:
    return markdown(HEADER, [row.cells() for row in rows])


def shortened(cause: str) -> str:
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[:_LONGEST_CAUSE]}..."


def cause_in(log: Path) -> str:
    """Return the log's first exception, since later ones tend to follow from it, or else its last line."""
    text = log.read_text(errors="replace")
    lines = _ERROR.findall(text) or text.strip().splitlines()[-1:] or ["it ended without a message, as when killed"]
    return f"{shortened(lines[0])} ({log.name})"
