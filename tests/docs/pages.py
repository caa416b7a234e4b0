"""The READMEs and the manual's pages, taken apart."""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "docs/source"
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return str(self.path.relative_to(MANUAL if self.path.suffix == ".mdx" else ROOT).with_suffix(""))

    @classmethod
    def named(cls, name):
        return cls(MANUAL / f"{name}.mdx")

    @property
    def text(self):
        return self.path.read_text()

    @property
    def prose(self):
        return _FENCED.sub("", self.text)

    @property
    def spans(self):
        return spans(self.prose)

    @property
    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", self.prose)

    @property
    def anchors(self):
        headings = re.findall(r"^#+ (.+)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def blocks(self, language):
        return [dedent(code) for kind, code in _FENCED.findall(self.text) if kind == language]

    def section(self, heading):
        return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", self.prose, re.MULTILINE | re.DOTALL)[1]

    def listed(self, heading):
        """Returns the names in the first column of a section's table."""
        return set(spans(" ".join(re.findall(r"^\|([^|]+)", self.section(heading), re.MULTILINE))))


def spans(text):
    """Returns the inline code."""
    return re.findall(r"`([^`]+)`", text)


README = Page(ROOT / "README.md")
MANUAL_PAGES = [Page(path) for path in sorted(MANUAL.rglob("*.mdx"))]
PAGES = [README, Page(ROOT / "text-generation-inference/README.md"), *MANUAL_PAGES]
