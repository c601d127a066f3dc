import re
from pathlib import Path

from docs.write_cause_table import PAGE, with_current_table
from simherd.settings.flags import FLAG_FOR_PATH

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_causes_is_current():
    page = PAGE.read_text("utf-8")
    assert "| `omp-15` |" in page
    assert page == with_current_table(page), "run: python docs/write_cause_table.py"


def test_every_flag_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert [flag.option for flag in FLAG_FOR_PATH.values() if f"`{flag.option}" not in page] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {
        page: {
            (page.parent / target).resolve()
            for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8"))
        }
        for page in PAGES
    }
    assert [target for targets in links.values() for target in targets if not target.exists()] == []
    assert links[PAGES[0]] >= set(PAGES[1:])


def test_the_example_for_the_adapters_runs():
    example = re.search(
        r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL
    )
    names = {}
    exec(example[1], names)
    assert names["observations"].shape == (16, 4)
