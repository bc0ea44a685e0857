"""Reports print as tables, in a terminal and in a notebook."""

import html
from abc import ABC, abstractmethod
from collections.abc import Sequence


class Report(ABC):
    """A report is a headline with a table under it."""

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _table(self) -> Sequence[Sequence[str]]:
        """Return the rows with the header first, or nothing."""

    def _notes(self) -> Sequence[str]:
        """Return the sentences that go under the table."""
        return ()

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n\n".join(filter(None, [self._headline(), "\n".join(lines), "\n".join(self._notes())]))

    def _repr_html_(self) -> str:
        def cells(row: Sequence[str], tag: str) -> str:
            return "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row)

        rows = "".join(f"<tr>{cells(row, 'td' if index else 'th')}</tr>" for index, row in enumerate(self._table()))
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<p>{html.escape(self._headline())}</p><table>{rows}</table>{notes}"
