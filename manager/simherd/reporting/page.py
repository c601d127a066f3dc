"""The report: one HTML page that needs nothing else, and runs no script."""

from __future__ import annotations

import html
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from simherd.diagnosis.logs import printable
from simherd.reporting.charts import behavior_chart, other_tags, small_charts, time_chart
from simherd.reporting.failures import name_worker
from simherd.reporting.history import RecordedFailure, RunHistory
from simherd.reporting.seeds import SeedGroup, group_by_settings
from simherd.reporting.stats import REWARD

_MOST_FAILURES_LISTED, _MOST_IN_TITLE = 20, 6
_MOST_SMALL_CHARTS, _MOST_FINDINGS = 300, 200
_ABOUT_BANDS = (
    "<p>Runs that differ only in their seed are drawn as their mean, in a band from the lowest to "
    "the highest.</p>"
)
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
  color: #222; background: #fff; overflow-wrap: break-word }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd }
svg { width: 100%; height: auto }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.2rem .25rem 0;
  border-bottom: 1px solid #eee }
details { margin: .5rem 0 }
summary { cursor: pointer }
pre { background: #f6f6f6; padding: .8rem; white-space: pre-wrap }
</style>
"""


def render_page(runs: Sequence[RunHistory], may_join: Container[str] = ()) -> str:
    """The runs named in `may_join` are drawn as one where they differ only in their seed."""
    groups = group_by_settings(runs, may_join)
    more = f" and {len(groups) - _MOST_IN_TITLE} more" * (len(groups) > _MOST_IN_TITLE)
    title = _text(f"simherd: {', '.join(each.name for each in groups[:_MOST_IN_TITLE])}{more}")
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>", _overview(runs)]
    if len(groups) < len(runs):
        parts.append(_ABOUT_BANDS)
    parts += _findings(runs)
    behaviors = dict.fromkeys(name for run in runs for name in run.curves)
    for behavior in behaviors:
        parts += [f"<h2>{_text(behavior)}</h2>", behavior_chart(behavior, groups)]
        parts += _other_curves(behavior, groups, room=_MOST_SMALL_CHARTS // len(behaviors))
    parts += ["<h2>Failures</h2>", *([*_failures(runs)] or ["<p>None is on record.</p>"])]
    if timed := [run for run in runs if run.seconds]:
        note = "<p>Since each run's latest start or resume.</p>"
        parts += ["<h2>Where the time went</h2>", note, time_chart(timed)]
    if len(runs) > 1:
        parts += [
            "<h2>Settings that differ</h2>",
            _differences(groups if len(groups) > 1 else runs),
        ]
    return "\n".join(parts)


def _overview(runs: Sequence[RunHistory]) -> str:
    rows: list[Sequence[object]] = []
    for run in runs:
        outcome = len(run.failures), run.ended or "not on record"
        for behavior, points in run.curves.items():
            rewards = [point.values[REWARD] for point in points if REWARD in point.values]
            figures = (f"{rewards[-1]:.3f}", f"{max(rewards):.3f}") if rewards else ("", "")
            rows.append((run.name, behavior, f"{points[-1].step:,}", *figures, *outcome))
        if not run.curves:
            rows.append((run.name, "no summary yet", "", "", "", *outcome))
    header = ("Run", "Behavior", "Last summary", "Its reward", "Highest", "Failures", "Ended by")
    return _table(header, rows)


def _findings(runs: Sequence[RunHistory]) -> Iterator[str]:
    found = [(run.name, step, finding) for run in runs for step, finding in run.findings]
    if found:
        yield "<h2>Why it may not learn</h2>"
    for name, step, finding in found[:_MOST_FINDINGS]:
        yield (
            f"<details open><summary><b>{_text(name)}: {_text(finding.code)}</b>, at step "
            f"{step:,}</summary><pre>{_text(finding)}</pre></details>"
        )
    if len(found) > _MOST_FINDINGS:
        yield f"<p>events.jsonl has {len(found) - _MOST_FINDINGS} more.</p>"


def _other_curves(behavior: str, groups: Sequence[SeedGroup], room: int) -> Iterator[str]:
    tags = other_tags(behavior, [run for group in groups for run in group.runs])
    if tags[:room]:
        yield small_charts(behavior, groups, tags[:room])
    if len(tags) > room:
        yield f"<p>TensorBoard shows {len(tags) - room} more curves.</p>"


def _failures(runs: Sequence[RunHistory]) -> Iterator[str]:
    for run in runs:
        by_code: defaultdict[str, list[RecordedFailure]] = defaultdict(list)
        for failure in run.failures:
            by_code[failure.cause.code].append(failure)
        for code, failures in by_code.items():
            latest = failures[-1].cause
            rows = [
                (
                    time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(each.time)),
                    "trainer"
                    if each.worker_id is None
                    else f"worker {name_worker(each.worker_id, each.cause)}",
                    each.cause.step or "",
                    each.outcome,
                    each.cause.summary,
                )
                for each in failures[-_MOST_FAILURES_LISTED:]
            ]
            yield (
                f"<details open><summary><b>{_text(run.name)}: {_text(code)}</b>, "
                f"{'once' if len(failures) == 1 else f'{len(failures)} times'}</summary>"
                f"<pre>{_text(latest.report())}</pre>"
                f"{_table(('When', 'Where', 'Its step', 'Then', 'What'), rows)}</details>"
            )


def _differences(runs: Sequence[RunHistory | SeedGroup]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    for name in (
        "checkpoint_settings.run_id",
        "checkpoint_settings.results_dir",
        "env_settings.base_port",
        "environment_parameters",
    ):
        keys.pop(name, None)  # The last is a key only where it is empty.
    behaviors = [_behavior_prefixes(run) for run in runs]
    rows = [
        (key, *(run.settings.get(key, "") for run in runs))
        for key in keys
        if len(_values_of(key, runs, behaviors)) > 1
    ]
    return _table(("Key", *(run.name for run in runs)), rows) if rows else "<p>None.</p>"


def _behavior_prefixes(run: RunHistory | SeedGroup) -> set[str]:
    return {
        key.removesuffix(".trainer_type") for key in run.settings if key.endswith(".trainer_type")
    }


def _values_of(
    key: str, runs: Sequence[RunHistory | SeedGroup], behaviors: Sequence[set[str]]
) -> set[str | None]:
    """That a run lacks a whole behavior is in the overview, and needs no row for each key."""
    if not key.startswith("behaviors."):
        return {run.settings.get(key) for run in runs if run.settings}
    prefixes = {key[:at] for at, letter in enumerate(key) if letter == "."}
    return {
        run.settings.get(key) for run, own in zip(runs, behaviors, strict=True) if own & prefixes
    }


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(f"<th>{_text(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _text(value: object) -> str:
    return html.escape(printable(str(value)))
