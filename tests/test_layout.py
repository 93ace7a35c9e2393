"""The source stays easy to find one's way in, and the docs point at what is there."""

import ast
import re
from collections import Counter, defaultdict

from tests.support.runs import ROOT

PACKAGES = ("nltsp", "measure", "tuner", "scripts")
SOURCES = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("datasets/*/README.md")]


def test_no_folder_has_more_than_ten_modules():
    counts = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert {str(folder): count for folder, count in counts.items() if count > 10} == {}


def test_no_class_name_has_two_meanings():
    homes = defaultdict(list)
    for path in SOURCES:
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_paths_and_links_in_the_docs_exist():
    missing = []
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        paths = re.findall(rf"`((?:{'|'.join(PACKAGES)}|tests)/[\w/.]+)`", text)
        links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
        named = [ROOT / path for path in paths] + [page.parent / link for link in links]
        missing += [(page.name, str(path)) for path in named if not path.exists()]
    assert missing == []
