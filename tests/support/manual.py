"""The examples in the manual's pages."""

import re

from tests.support.commands import ROOT

README = ROOT / "README.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for marked, text in BLOCK.findall(page.read_text(encoding="utf-8")) if marked == language]
