"""Tables as Markdown, and the places in the docs that hold them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def publish(name: str, text: str) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- end -->`, on whichever page."""
    place = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in DOCS.glob("*.md"):
        old = page.read_text("utf-8")
        page.write_text(place.sub(lambda match: f"{match[1]}\n{text}\n{match[2]}", old), "utf-8")
