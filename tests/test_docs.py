"""The manual stays true: its links lead somewhere, it names every flag, and its examples work."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from docs.write_cause_table import PAGE, with_current_table

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [README, *sorted(DOCS.glob("*.md"))]

# One interpreter runs `simherd check` for every command, because starting one for each is slow.
CHECK_EACH_COMMAND = """
import json, runpy, sys

for arguments in json.load(sys.stdin):
    sys.argv = ["simherd", "check", *arguments]
    try:
        runpy.run_module("simherd", run_name="__main__")
    except SystemExit as end:
        if end.code:
            sys.exit(f"Refused: {arguments}")
"""


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors_of(page):
    """The anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link into this repository."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def assert_accepted_without_warnings(commands):
    checked = subprocess.run(
        [sys.executable, "-c", CHECK_EACH_COMMAND],
        input=json.dumps(commands),
        capture_output=True,
        text=True,
    )
    assert (checked.returncode, checked.stderr) == (0, "")


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    """A folder with the example configs and the walkthrough's `config.yaml`."""
    shutil.copytree(ROOT / "config", tmp_path / "config")
    (tmp_path / "config.yaml").write_text(examples("walkthrough.md", "yaml")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
    return tmp_path


def test_the_table_of_causes_is_current():
    page = PAGE.read_text("utf-8")
    assert "| `omp-15` |" in page
    assert page == with_current_table(page), "run: python docs/write_cause_table.py"


@pytest.mark.parametrize(
    "command",
    ["learn", "sweep", "check", "doctor", "status", "replay", "eval", "export", "report", "run"],
)
def test_every_flag_is_documented(command):
    pages = ["settings.md"] if command == "learn" else ["settings.md", "commands.md"]
    text = "".join((DOCS / page).read_text("utf-8") for page in pages)
    help_text = subprocess.check_output([sys.executable, "-m", "simherd", command, "-h"], text=True)
    usage = help_text.partition("\n\n")[0]
    flags = set(re.findall(r"--[\w-]+", usage))
    assert flags
    assert flags - set(re.findall(r"--[\w-]+", text)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        (file.name, anchor)
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {file for file, _ in links_of(README)} >= set(PAGES) - {README}


def test_every_learn_command_in_the_docs_and_configs_is_accepted(in_a_clone):
    files = [*PAGES, *(ROOT / "config").glob("*/*.yaml")]
    text = "\n".join(file.read_text("utf-8") for file in files)
    commands = re.findall(r"simherd learn (config[^`#\n]*)", text)
    assert len(commands) > 20
    assert_accepted_without_warnings([shlex.split(command) for command in commands])


def test_every_yaml_example_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # Some name the plug-ins in examples/.
    texts = [text for page in DOCS.glob("*.md") for text in examples(page.name, "yaml")]
    assert len(texts) > 3
    files = [tmp_path / f"example-{number}.yaml" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    assert_accepted_without_warnings([[str(file)] for file in files])


def run_python_example(page, number):
    names = {}
    exec(examples(page, "python")[number], names)
    return names


def test_the_example_for_gymnasium_runs():
    assert run_python_example("adapters.md", 0)["observations"].shape == (16, 4)


@pytest.mark.slow
def test_the_example_for_stable_baselines3_runs(in_a_clone):
    assert run_python_example("adapters.md", 1)["envs"].num_envs == 24


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
def test_the_examples_for_exporting_run(number, in_a_clone):
    run_python_example("exporting.md", number)
    assert (in_a_clone / "3DBall.onnx").exists()


@pytest.mark.slow
def test_the_example_for_pettingzoo_runs(in_a_clone):
    assert run_python_example("adapters.md", 2)["rewards"]


@pytest.mark.slow
def test_the_examples_for_training_and_acting_run(in_a_clone):
    assert run_python_example("python.md", 0)["result"].ended == "target_reward"
    assert run_python_example("python.md", 1)["policy"].action_spec.is_discrete()


@pytest.mark.slow
def test_the_example_for_the_manager_runs(in_a_clone):
    assert run_python_example("python.md", 2)["herd"].specs


@pytest.mark.slow
def test_the_walkthrough_works_without_unity(in_a_clone):
    subprocess.run(["sh", "-ec", examples("walkthrough.md", "sh")[-1]], check=True)
    assert (in_a_clone / "results" / "trial" / "Catcher-best.onnx").exists()


@pytest.mark.slow
def test_the_commands_for_judging_a_run_work(in_a_clone):
    subprocess.run(["sh", "-ec", "".join(examples("evaluating.md", "sh"))], check=True)
    assert (in_a_clone / "Corridor.onnx").exists()
    assert (in_a_clone / "results" / "first" / "report.html").exists()
