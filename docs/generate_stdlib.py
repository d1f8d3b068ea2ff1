"""Writes stdlib.md from the comments in stdlib/. Run it from the repository's root: python -m docs.generate_stdlib"""

import re
from collections.abc import Iterator
from pathlib import Path

import tc
from tc import resources

PAGE = Path(__file__).with_name("stdlib.md")
MARK = "<!-- What follows is written by docs/generate_stdlib.py from the comments in stdlib/. -->\n"


def reference() -> Iterator[str]:
    """Paragraphs: a table of the topics, then each def's signature and comment."""
    topics = {}
    for path in sorted(resources.folder("stdlib").glob("*.tc")):
        text = path.read_text(encoding="utf-8")
        title = text.partition("\n")[0].removeprefix("# ")
        topics[title] = re.findall(r"^def ((\w+)[^{]*) \{", text, re.MULTILINE)

    rows = [f"| {title} | {', '.join(f'[`{n}`](#{n})' for _, n in defs)} |" for title, defs in topics.items()]
    yield from ("## Index", "\n".join(["| Topic | Defs |", "|---|---|", *rows]))
    for title, defs in topics.items():
        yield f"## {title}"
        for signature, name in defs:
            yield from (f"### {name}", f"```text\n{signature}\n```", tc.stdlib[name].__doc__)


def page() -> str:
    """The introduction, which is written by hand, and the reference."""
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "".join(f"\n{paragraph}\n" for paragraph in reference())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
