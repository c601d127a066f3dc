import argparse
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from docs.write_cause_table import PAGE, with_current_table
from simherd.cli import learn
from simherd.settings import load_settings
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


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def test_the_example_for_the_adapters_runs():
    names = {}
    exec(examples("python.md", "python")[0], names)
    assert names["observations"].shape == (16, 4)


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "config", tmp_path / "config")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
    return tmp_path


@pytest.mark.slow
def test_the_example_for_training_runs(in_a_clone, capsys):
    exec(examples("api.md", "python")[0], {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("target_reward ")


@pytest.mark.slow
def test_the_example_for_the_manager_runs(in_a_clone):
    names = {}
    exec(examples("manager.md", "python")[0], names)
    assert names["herd"].specs


@pytest.mark.slow
def test_the_commands_for_judging_a_run_work(in_a_clone):
    subprocess.run(["sh", "-ec", examples("results.md", "sh")[0]], check=True)
    assert (in_a_clone / "Corridor.onnx").exists()
    assert (in_a_clone / "results" / "first" / "report.html").exists()


def test_every_learn_command_in_the_docs_and_configs_parses():
    parser = argparse.ArgumentParser()
    learn.add_arguments(parser)
    files = [*PAGES, *(ROOT / "config").glob("*/*.yaml")]
    text = "\n".join(file.read_text("utf-8") for file in files)
    commands = re.findall(r"simherd learn (config[^`#\n]*)", text)
    assert len(commands) > 20
    for command in commands:
        config = parser.parse_args(shlex.split(command)).config
        assert config.name == "config.yaml" or load_settings(ROOT / config).warnings == []
