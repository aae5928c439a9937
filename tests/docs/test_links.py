import re

import pytest
from manual import CODE_BLOCK_PATTERN, PAGES, RUNNABLE_LANGUAGES, read_code_blocks


def read_prose(path):
    return CODE_BLOCK_PATTERN.sub("", path.read_text(encoding="utf-8"))


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.parametrize("page_name", PAGES)
def test_code_blocks_declare_a_known_language(page_name):
    """A snippet with another label, such as `py` or `bash`, would never be run."""
    languages = {language for language, _ in read_code_blocks(page_name)}
    assert languages <= RUNNABLE_LANGUAGES | {"diff", "json", "text"}
