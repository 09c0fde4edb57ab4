"""The manual's pages, and the code blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    runs: bool

    @property
    def lines(self):
        return self.text.replace("\\\n", " ").splitlines()


def blocks(*pages):
    return [
        Block(language, text, language in ("sh", "python") and not excused)
        for page in pages
        for excused, language, text in _BLOCK.findall(page.read_text())
    ]
