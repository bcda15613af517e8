"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
from pathlib import Path

import pytest

import jax_custom_ar as car
from jax_custom_ar._base import _config
from jax_custom_ar._call._epilogue import Options
from jax_custom_ar._planner._exchanges import STRATEGIES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += sorted((ROOT / "docs").rglob("*.md"))
REFERENCE = (ROOT / "docs/reference/api.md").read_text()
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def examples(page):
    """The page's Python blocks, padded so that a traceback gives the page's own line."""
    text = page.read_text()
    blocks = (block for block in FENCE.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([page for page in PAGES if examples(page)])
def test_the_examples_run_in_order(page):
    names = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, str(page), "exec"), names)


@each(PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert not [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme]


@each(PAGES)
def test_a_tables_rows_have_as_many_cells_as_its_header(page):
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        cells = {row: len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}
        assert not [row for row in cells if cells[row] != cells[table.partition("\n")[0]]]


@each([*PAGES, *sorted((ROOT / "tests/models").glob("*.pml"))])
def test_paths_exist(page):
    """Those from the repository's root, and those that start with a folder of the package."""
    own = "|".join(folder.name for folder in (ROOT / "jax_custom_ar").iterdir() if folder.is_dir())
    paths = re.findall(rf"(?<![\w/.])(?:ffi|tests|benchmarks|examples|{own})/[\w/.]*", prose(page))
    roots = ROOT, ROOT / "jax_custom_ar", ROOT / "tests"
    assert not [path for path in paths if not any((r / path.rstrip(".")).exists() for r in roots)]


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", "".join(map(prose, PAGES)))
    assert named and not [name for name in named if f"def {name}(" not in sources]


def test_the_reference_names_everything_public():
    assert not [name for name in car.__all__ if not re.search(rf"[`\n]{name}[`(]", REFERENCE)]


@pytest.mark.parametrize("name", [n for n in car.__all__ if inspect.isfunction(getattr(car, n))])
def test_the_reference_gives_each_function_its_parameters(name):
    shown = re.search(rf"[`\n]{name}\(([^)]*)\)", REFERENCE)
    assert shown, f"docs/reference/api.md has no signature of {name}"
    listed = [part.partition("=")[0].strip(" \n*") for part in shown[1].split(",")]
    wanted = list(inspect.signature(getattr(car, name)).parameters)
    if listed[-1] == "options" and "options" not in wanted:  # those of `rms_norm`
        wanted = [p for p in wanted if p not in Options.__annotations__] + ["options"]
    assert list(filter(None, listed)) == wanted


def test_the_reference_names_every_variable_and_strategy():
    read = re.findall(r'(?:_read\(|_switch\(|_PREFIX \+ )"(\w+)"', inspect.getsource(_config))
    assert set(re.findall(r"`JAX_CUSTOM_AR_(\w+)`", REFERENCE)) == set(read)
    assert not [name for name in STRATEGIES if f"`{name}`" not in REFERENCE]
