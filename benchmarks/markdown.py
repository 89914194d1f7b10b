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
        new, count = place.subn(lambda m: f"{m[1]}\n{text}\n{m[2]}", page.read_text("utf-8"))
        if count:
            page.write_text(new, "utf-8")
