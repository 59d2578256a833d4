"""Text and tables as Markdown for TensorBoard's text page, which shows them as they were typed."""

import html
import re
from collections.abc import Iterable

import numpy as np

# Everything that Markdown or HTML could give a meaning. A dot or dash between digits has none.
_MARKUP = re.compile(r"[\\`*_{}\[\]()<>#+!|&~=:]|(?<!\d)-(?!\d)|(?<=\d)\.(?!\d)")
_ALIGNED = re.compile(r"  |\t|^ ", re.MULTILINE)


def text_block(text: str) -> str:
    """Text that is aligned with spaces gets a fixed-width font."""
    return f"<pre>{html.escape(text)}</pre>" if _ALIGNED.search(text) else _inline(text)


def table_block(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(map(_inline, header))
    lines = [names, ["---"] * len(names), *(map(_inline, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell_text(value: object) -> str:
    """A float that float32 can hold gets the fewest digits that identify it there."""
    if isinstance(value, list):
        return f"[{', '.join(map(cell_text, value))}]"
    if isinstance(value, float) and not value.is_integer() and float(single := np.float32(value)) == value:
        return str(single)
    return "" if value is None else str(value)


def _inline(text: str) -> str:
    escaped = "<br>".join(_MARKUP.sub(lambda match: f"&#{ord(match[0])};", line) for line in text.splitlines())
    return f"<pre>{escaped}</pre>" if _ALIGNED.search(text) else escaped
