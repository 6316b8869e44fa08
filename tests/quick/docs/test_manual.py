"""The manual's links lead somewhere, and its reference is whole."""

import re
import tomllib

import typer
from support.manual import PAGES, ROOT, blocks

import potluck
from potluck import cli
from potluck.config import settings


def test_toml_blocks():
    for block in blocks("toml"):
        assert settings.checked(tomllib.loads(block.code))


def test_links_lead_somewhere_and_every_page_is_in_the_readme():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", text), re.MULTILINE)
        return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for page, text in PAGES.items():
        assert page.name == "README.md" or f"docs/{page.name}" in PAGES[ROOT / "README.md"]
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(PAGES[target]), (page, file, anchor)


def test_the_reference_has_every_public_name_and_flag():
    from potluck import accelerate

    api, manual = set(re.findall(r"\w+", PAGES[ROOT / "docs/api.md"])), "".join(PAGES.values())
    modules = [potluck, accelerate, accelerate.data_loader, accelerate.logging, accelerate.tracking]
    names = {name for module in modules for name in module.__all__} | {n for n in vars(potluck.Run) if n[0] != "_"}
    assert names - api == set()
    options = [option for command in typer.main.get_command(cli.app).commands.values() for option in command.params]
    spellings = [[*each.opts, *each.secondary_opts, f"`{each.name}`"] for each in options if each.opts[0][0] == "-"]
    assert [each[0] for each in spellings if not any(spelling in manual for spelling in each)] == []
