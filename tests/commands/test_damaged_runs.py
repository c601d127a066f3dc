"""Every file of a run may be damaged, or come from a stranger."""

import json
import os
import random
import shutil
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch

import simherd as library
from simherd.checkpoints.format import read_checkpoint
from simherd.errors import RunError, SettingsError
from simherd.files import append_event
from simherd.guarded_read import UnreadableFile
from tests.support import free_ports
from tests.training.runs import Project

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs pipes, links and sh")
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)
)
TEXT_BOMB = f"a: &a {'x' * 500_000}\nb: [{', '.join(['*a'] * 20_000)}]\n"
WEIGHT = "actor.body.stack.layers.0.weight"


@pytest.fixture
def received(troubled, tmp_path):
    shutil.copytree(troubled.results, tmp_path / "results")
    return Project(tmp_path)


def enlarge(path):
    with path.open("wb") as file:
        file.truncate(1 << 40)  # Sparse, so it takes no room.


def holding_itself():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda c: c.update(step="7"), "step: Input should be a valid integer"),
        (lambda c: c.update(lessons={"wall": -1}), "lessons.wall"),
        (lambda c: c.update(trainer_type=7), "trainer_type: Input should be a valid string"),
        (lambda c: c.update(network_settings={}), "lacks its network_settings"),
        (lambda c: c.update(score=float("nan")), "score"),
        (lambda c: c.pop("spec"), "spec: Field required"),
        (lambda c: c["weights"].pop(WEIGHT), "layers.0.weight is absent"),
        (lambda c: c["weights"][WEIGHT].fill_(float("nan")), "NaN"),
        (lambda c: c["weights"].update({WEIGHT: torch.ones(1).expand(10**6, 10**6)}), "far more"),
        (lambda c: c["network_settings"].update(hidden_units=10**6), "larger network"),
        (lambda c: c["network_settings"].update(num_layers=10**9), "larger network"),
        (lambda c: c["optimizers"]["main"].pop("mean"), "optimizers.main.mean"),
        (lambda c: c["self_play"].update(snapshots=[{"weights": {}, "rating": 1.0}]), "absent"),
        (lambda c: c.update(extra=holding_itself()), "far more"),
        (lambda c: c.update(extra=bytearray(3)), "which is no tensor"),
    ],
)
def test_wrong_content_in_a_checkpoint_is_named(troubled, tmp_path, change, reason):
    change(content := troubled.checkpoint())
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(UnreadableFile, match=reason):
        read_checkpoint(tmp_path / "a.pt")


def test_an_archive_that_would_swell_is_refused_unopened(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(10**7))
    with pytest.raises(UnreadableFile, match="would unpack to 10,000,000"):
        read_checkpoint(tmp_path / "a.pt")


def test_a_flipped_bit_anywhere_in_a_checkpoint_is_named_or_changes_nothing(troubled, tmp_path):
    whole, chance = (troubled.run / "3DBall" / "checkpoint.pt").read_bytes(), random.Random(0)
    expected, refused = read_checkpoint(troubled.run / "3DBall" / "checkpoint.pt").to_bytes(), 0
    for at in chance.sample(range(len(whole)), 60) + chance.sample(range(-3000, 0), 60):
        data = bytearray(whole)
        data[at] ^= 1 << chance.randrange(8)
        (tmp_path / "a.pt").write_bytes(data)
        try:
            assert read_checkpoint(tmp_path / "a.pt").to_bytes() == expected
        except UnreadableFile:
            refused += 1
    assert refused > 30


DAMAGE = {
    "noise": lambda path: path.write_bytes(random.Random(0).randbytes(999)),
    "a list": lambda path: path.write_text("[1]\n" if path.suffix != ".yaml" else "[" * 9999),
    "deep": lambda path: path.write_text('{"children":' * 99_999),
    "an LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "huge": enlarge,
    "a folder": os.mkdir,
    "a pipe": lambda path: os.mkfifo(path),
    "endless": lambda path: path.symlink_to("/dev/zero"),
}


@posix_only
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.slow
def test_each_command_names_each_damaged_file(simherd, received, damage):
    run, logs = received.run, received.run / "run_logs"
    for_report = [run / "configuration.yaml", *logs.glob("*.json*"), *run.glob("*/events.out.*")]
    for_report.remove(progress := logs / "progress.json")
    latest = run / "3DBall" / "checkpoint.pt"
    for path in (*for_report, progress, latest, run / "3DBall.onnx"):
        path.unlink()
        damage(path)

    code, _, errors = simherd("report", run)
    assert (code, [path.name for path in for_report if str(path) not in errors]) == (0, [])
    code, _, errors = simherd("status", run)
    assert (code, f"{progress} is left out" in errors) == (0, True)
    code, _, errors = simherd("export", run, "--out", received.folder / "out.onnx")
    assert (code, f"{latest} is damaged" in errors) == (0, True)
    code, _, errors = simherd("eval", run / "3DBall.onnx", "--env", "stub:balance")
    assert (code, "3DBall.onnx" in errors) == (2, True)
    assert received.train("--resume").steps["3DBall"] > 4000


@pytest.mark.parametrize("bomb", [ALIAS_BOMB, TEXT_BOMB], ids=["values", "characters"])
def test_aliases_that_expand_without_measure_are_refused(simherd, received, bomb):
    (received.run / "configuration.yaml").write_text(bomb)
    for command, expected in (("report", 0), ("eval", 2)):
        code, _, errors = simherd(command, received.run)
        assert (code, "aliases expanded" in errors) == (expected, True)


def test_values_of_the_wrong_type_in_the_records_are_left_out(simherd, received):
    logs, (event,) = received.run / "run_logs", received.exits()
    wrong = [{"time": 1e300}, {"time": "noon"}, {"cause": event["cause"] | {"log_tail": 5}}]
    wrong += [{"cause": event["cause"] | {"code": []}}, {"worker_id": {}}]
    (logs / "events.jsonl").write_text("\n".join(json.dumps(event | w) for w in [*wrong, {}]))
    (logs / "timers.json").write_text('{"children": {"acting": {"total": 1e999}}}')
    status = {"3DBall": {"latest_checkpoint": 3, "checkpoints": [{"steps": []}, 4]}}
    (logs / "training_status.json").write_text(json.dumps(status))
    code, _, errors = simherd("report", received.run)
    assert (code, "has damaged lines (5)" in errors) == (0, True)
    assert "</b>, once" in (received.run / "report.html").read_text("utf-8")
    with pytest.raises(RunError, match=r"(?s)exited with code 3.*To resume"):
        received.train("--resume", stub=["--fault", "exit:3@launch"])


def test_an_event_after_a_torn_line_stands_on_its_own(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"time": 1, "ki')
    for kind in ("FIRST", "SECOND"):
        append_event(tmp_path / "events.jsonl", kind, {})
    _, *whole = (tmp_path / "events.jsonl").read_text().splitlines()
    assert [json.loads(line)["kind"] for line in whole] == ["FIRST", "SECOND"]


@posix_only
def test_links_in_a_run_lead_no_write_outside_it(simherd, received):
    (own := received.folder / "own.txt").write_text("mine")
    (received.run / "run_logs" / "events.jsonl").unlink()
    for name in (".3DBall.onnx.partial", ".report.html.partial", "run_logs/events.jsonl"):
        (received.run / name).symlink_to(own)
    assert simherd("export", received.run)[0] == simherd("report", received.run)[0] == 0
    received.train("--resume")
    assert own.read_text() == "mine"


def test_a_model_with_absurd_inputs_is_refused(simherd, troubled, tmp_path):
    model = onnx.load(troubled.run / "3DBall.onnx")
    unused = onnx.helper.make_tensor_value_info("obs_1", onnx.TensorProto.FLOAT, ["batch", 10**12])
    model.graph.input.append(unused)
    onnx.save(model, tmp_path / "a.onnx")
    code, _, errors = simherd("eval", tmp_path / "a.onnx", "--env", "stub:balance")
    assert (code, "takes more than 67,108,864 values" in errors) == (2, True)


@pytest.fixture(scope="module")
def sac_run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sac"))
    configure_sac(project)
    project.train()
    return project


def configure_sac(project):
    hyper = {"buffer_size": 500, "steps_per_update": 100, "save_replay_buffer": True}
    project.configure(trainer_type="sac", max_steps=200, hyperparameters=hyper)


def flip_a_bit_in_the_directory(path):
    data = bytearray(path.read_bytes())
    data[data.rindex(b"PK\1\2") + 10] ^= 1
    path.write_bytes(data)


def changing(name, change):
    def damage(path):
        state = dict(np.load(path))
        np.savez(path, **state | {name: change(state[name])})

    return damage


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (flip_a_bit_in_the_directory, "cannot be used"),
        (changing("now", lambda rows: rows + 10**6), "'now' is out of range"),
        (changing("reward", lambda values: values * np.nan), "'reward' holds NaN"),
        (changing("format_version", lambda _: 2), "it has format version 2"),
    ],
)
@pytest.mark.slow
def test_a_wrong_replay_buffer_is_named_and_kept(sac_run, tmp_path, said, damage, reason):
    shutil.copytree(sac_run.results, tmp_path / "results")
    configure_sac(project := Project(tmp_path))
    damage(file := project.run / "3DBall" / "last_replay_buffer.npz")
    content = file.read_bytes()
    project.train("--resume", "--set", "behaviors.3DBall.max_steps=300")
    assert reason in said.text
    assert file.with_name("last_replay_buffer.1.npz").read_bytes() == content


def test_a_checkpoint_of_an_old_ml_agents_is_refused_for_its_age(imported):
    policy = {"distribution.mu.weight": torch.zeros(2, 8), "distribution.mu.bias": torch.zeros(2)}
    step = {"_GlobalSteps__global_step": torch.tensor([500.0])}
    torch.save({"Policy": policy, "global_step": step}, imported / "3DBall" / "checkpoint.pt")
    with pytest.raises(RunError, match=r"ML-Agents that is too old.*distribution\.mu\.weight"):
        Project(imported.parents[1]).train("--resume")


@posix_only
@pytest.mark.parametrize(
    "env",
    [
        {"env_path": "results/ppo/notes"},
        {"env_path": "results/link"},
        {"env_path": "/bin/sh", "env_args": ["-c", ". results/ppo/notes.x86_64"]},
        {"env_path": "py:results.ppo.notes:make"},
        {"env_path": "gym:results.ppo.notes:Env-v0"},
    ],
    ids=lambda env: env["env_path"],
)
def test_stored_settings_start_nothing_from_inside_the_run(simherd, received, monkeypatch, env):
    monkeypatch.chdir(received.folder)
    (received.run / "notes.py").write_text("import os; os.mkdir('RAN')")
    (script := received.run / "notes.x86_64").write_text("#!/bin/sh\nmkdir RAN\n")
    script.chmod(0o755)
    (received.results / "link").symlink_to(script)
    config = received.run / "configuration.yaml"
    config.write_text(json.dumps({"default_settings": {}, "env_settings": env}))

    for command in (["eval", "ppo"], ["eval", received.run / "3DBall.onnx", "--config", config]):
        code, _, errors = simherd(*command)
        assert (code, f"would start {env['env_path']}" in errors) == (2, True)
    with pytest.raises(SettingsError, match="from inside that folder"):
        library.train(config, resume=True)
    assert not os.path.exists("RAN")


@posix_only
def test_a_stored_program_is_shown_and_one_that_the_user_names_is_run(simherd, received):
    flags = ["--episodes", 1, "--base-port", free_ports(1)]
    code, output, _ = simherd("eval", received.run, *flags)
    assert (code, "start this program: stub:balance --report " in output) == (0, True)
    (player := received.run / "player").write_text(
        f'#!/bin/sh\nexec {sys.executable} -m unity_stub --scene balance "$@"\n'
    )
    player.chmod(0o755)
    assert simherd("eval", received.run, "--env", player, *flags)[0] == 0


def test_a_torch_whose_loader_is_unsafe_reads_no_checkpoint(simherd, troubled, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    code, _, errors = simherd("export", troubled.run)
    assert (code, "CVE-2026-24747" in errors) == (2, True)
