"""The manual names only commands, options, pages and images that exist."""

import re

import pytest

from tests.support.commands import parse_command_line
from tests.support.shell import ROOT, read_code_blocks

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def get_anchors(path):
    titles = re.findall(r"^#+ (.+)$", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_page_commands_parse_and_links_resolve(page):
    script = "".join(text for language, text in read_code_blocks(page) if language in ("sh", "console")).replace(
        "\\\n", " "
    )
    for line in re.findall(r"^\s*(?:\$ )?(skymend [a-z].*?)(?: [|&>;#].*| 2>.*)?$", script, re.MULTILINE):
        parse_command_line(line)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), f"{page} links to {target}"
        assert not anchor or anchor in get_anchors(path), f"{page} links to {target}#{anchor}"
