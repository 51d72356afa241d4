import os
import re

import pytest

from support.manual import PAGES, ROOT, anchors, links

SOURCES = ("libs", "services", "sidecar", "protos", "helm", "docker", "examples", "benchmarks")


def exists(folder, target):
    file, _, anchor = target.partition("#")
    path = os.path.relpath(ROOT / folder / file, ROOT)
    return (ROOT / path).exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    folder, _, name = page.rpartition("/")
    targets = [name + link if link.startswith("#") else link for link in links(page) if "://" not in link]
    assert [target for target in targets if not exists(folder, target)] == []


def test_the_source_names_only_pages_that_exist():
    files = [ROOT / "Makefile", *(file for folder in SOURCES for file in (ROOT / folder).rglob("*"))]
    named = {
        (file.relative_to(ROOT).as_posix(), target)
        for file in files
        if file.is_file() and file.suffix not in (".pyc", ".so")
        for target in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    }
    assert named
    assert [(file, target) for file, target in named if not exists("", target)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {link.partition("#")[0] for link in links("README.md")} == {"README.md"}
