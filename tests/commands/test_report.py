import dataclasses
import html.parser
import json
import shutil

import pytest

from simherd.reporting.history import read_history
from simherd.reporting.page import render_page
from tests.commands.hostile import HOSTILE
from tests.training.runs import Project


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.mark.filterwarnings("error:Glyph")
def test_one_page_has_the_failures_the_time_and_what_differs(simherd, troubled, tmp_path):
    other = tmp_path / "_<b>$x$ 実験"
    shutil.copytree(troubled.run, other)
    (other / "3DBall").rename(other / "<script>$\\frac$")
    (other / "run_logs" / "timers.json").write_text("{")
    with (other / "run_logs" / "events.jsonl").open("a") as events:
        events.write('{"kind": "ENV_EX')
    settings = other / "configuration.yaml"
    settings.write_text(settings.read_text().replace("beta: 0.005", "beta: 0.25"))

    code, _, errors = simherd("report", troubled.run, other, "--out", tmp_path / "page.html")
    assert (code, "timers.json is left out" in errors) == (0, True)
    page = Page(tmp_path / "page.html")
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 5
    (code,) = (event["cause"]["code"] for event in troubled.exits())
    assert page.texts.count(code) == 2, "once in the legend of each behavior's chart"
    assert {"<script>$\\frac$", other.name, "Agent steps/s", "acting"} <= set(page.texts)
    assert any(HOSTILE in text for text in page.texts)
    assert page.texts[-3:] == ["behaviors.3DBall.hyperparameters.beta", "0.005", "0.25"]


def test_a_resume_replaces_what_it_went_back_on_and_its_pause_is_no_slowness(troubled, tmp_path):
    shutil.copytree(troubled.results, tmp_path / "results")
    project = Project(tmp_path)
    project.configure(max_steps=3000)
    project.train("--resume-step", 2900)
    points = read_history(project.run, "run").curves["3DBall"]
    assert [point.step for point in points] == list(range(250, 3001, 250))
    assert [point.step for point in points if point.steps_per_s is None] == [250, 2250]


def test_a_behavior_that_a_run_lacks_is_no_differing_setting(troubled):
    run = read_history(troubled.run, "run")
    renamed = {key.replace("3DBall", "Other"): value for key, value in run.settings.items()}
    other = dataclasses.replace(run, curves={}, settings=renamed | {"debug": "true"})
    differences = render_page([run, other]).partition("Settings that differ")[2]
    assert ("<td>debug</td>" in differences, differences.count("<tr>")) == (True, 2)


def test_the_timers_of_mlagents_learn_are_given_our_names(simherd, imported, tmp_path):
    def timer(total, **children):
        return {"total": total, "self": total / 2, "children": children}

    inner = timer(9.0, env_step=timer(4.0), trainer_advance=timer(5.0, _update_policy=timer(3.0)))
    timers = timer(9.0, **{"TrainerController.start_learning": inner})
    (imported / "run_logs" / "timers.json").write_text(json.dumps(timers))
    assert read_history(imported, "run").seconds == {"simulators": 2, "learning": 3}
    assert simherd("report", imported, "--out", tmp_path)[0] == 0
    assert "no summary yet" in Page(tmp_path / "report.html").texts
