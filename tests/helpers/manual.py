"""The pages of the manual, and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE_BLOCK_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
RUNNABLE_LANGUAGES = {"python", "sh"}


def read_code_blocks(page_name):
    """Return the language and the code of each fenced block."""
    return CODE_BLOCK_PATTERN.findall(PAGES[page_name].read_text(encoding="utf-8"))


def read_snippets(page_name):
    return [block for block in read_code_blocks(page_name) if block[0] in RUNNABLE_LANGUAGES]
