import io
import zipfile

import pytest
import torch

from simherd.errors import RunError, SettingsError
from tests.training.runs import same_weights, snapshot


def numbered_steps(project):
    return sorted(int(path.stem[7:]) for path in (project.run / "3DBall").glob("3DBall-*.pt"))


def test_resume_restores_everything_even_with_nothing_left_to_do(trained, first_run, said):
    trained.configure(hyperparameters={"learning_rate": 0.1, "batch_size": 32})
    trained.train("--resume")
    before, after = first_run.checkpoint(), trained.checkpoint()
    assert "past its max_steps" in said.text
    assert (after["step"], after["updates"]) == (before["step"], before["updates"])
    assert after["optimizers"]["main"]["steps"] == before["optimizers"]["main"]["steps"] > 0
    assert same_weights(after["weights"], before["weights"])
    for moment in ("mean", "square"):
        assert same_weights(
            after["optimizers"]["main"][moment], before["optimizers"]["main"][moment]
        )


def test_a_copied_run_prunes_its_own_checkpoints_only(trained, first_run):
    original, old_steps = snapshot(first_run.run), numbered_steps(trained)
    trained.configure(max_steps=2000, checkpoint_interval=300, keep_checkpoints=3)
    trained.train("--resume-if-exists")
    assert len(numbered_steps(trained)) == 3
    assert min(numbered_steps(trained)) > max(old_steps)
    assert snapshot(first_run.run) == original
    assert (trained.run / "run_logs" / "configuration.1.yaml").exists()


def test_resume_if_exists_starts_a_run_that_does_not(project):
    assert project.train("--resume-if-exists").steps["3DBall"] > 1000


def flip_a_bit(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    middle = data.index(archive.read(next(n for n in archive.namelist() if n.endswith("/data/3"))))
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda _: b"", flip_a_bit])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(trained, said, damage):
    *_, earlier, newest = numbered_steps(trained)
    for name in ("checkpoint.pt", f"3DBall-{newest}.pt"):
        path = trained.run / "3DBall" / name
        path.write_bytes(damage(path.read_bytes()))
    trained.train("--resume")
    assert "checkpoint.pt is damaged" in said.text
    assert f"continues from step {earlier}" in said.text


def test_with_no_whole_checkpoint_nothing_is_overwritten(trained):
    for path in (trained.run / "3DBall").glob("*.pt"):
        path.write_bytes(b"junk")
    before = snapshot(trained.run / "3DBall")
    with pytest.raises(RunError) as raised:
        trained.train("--resume")
    assert raised.value.cause.code == "ckpt-corrupt"
    assert snapshot(trained.run / "3DBall") == before


def test_resume_step_goes_back_and_keeps_what_came_later(trained, said):
    oldest, *later = numbered_steps(trained)
    with pytest.raises(SettingsError, match=f"has steps {oldest}, "):
        trained.train("--resume-step", oldest - 1)
    trained.configure(max_steps=oldest + 1)
    trained.train("--resume-step", oldest + 1)
    assert f"continues from step {oldest}" in said.text
    assert trained.checkpoint()["step"] < later[0]
    kept = {path.name for path in (trained.run / "3DBall" / "abandoned-1").iterdir()}
    assert kept >= {"checkpoint.pt", *(f"3DBall-{step}.pt" for step in later)}


@pytest.mark.parametrize(
    ("network", "stub", "change"),
    [
        ({"hidden_units": 9}, [], "hidden_units is now 9, not 8"),
        ({}, ["--fault", "obs-size@1"], r"shape \[9\] instead of \[8\] in sensor 0"),
    ],
)
def test_weights_that_no_longer_fit_are_refused(trained, network, stub, change):
    before = snapshot(trained.run / "3DBall")
    configuration = (trained.run / "configuration.yaml").read_text()
    trained.configure(network_settings=network)
    with pytest.raises(RunError, match=change) as raised:
        trained.train("--resume", stub=stub)
    assert raised.value.cause.code == "resume-mismatch"
    assert (trained.run / "configuration.yaml").read_text() == configuration
    assert snapshot(trained.run / "3DBall") == before


def test_a_new_behavior_is_no_obstacle(trained):
    trained.configure(name=None, max_steps=300)
    assert trained.train("--resume", scene="corridor").steps["Corridor"] > 300


def test_initialize_from_loads_what_fits_and_lists_the_rest(trained, said):
    trained.configure(max_steps=20, network_settings={"num_layers": 3})
    trained.train("--run-id", "next", "--initialize-from", "ppo")
    old, new = trained.checkpoint(), trained.checkpoint(run=trained.results / "next")
    layer = "actor.body.stack.layers.1.weight"
    assert torch.equal(new["weights"][layer], old["weights"][layer])
    assert (new["step"] < 200, new["optimizers"]["main"]["steps"]) == (True, 0)
    assert "start afresh: actor.body.stack.layers.2 (not saved)" in said.text


def test_initialize_from_is_refused_if_nothing_fits(trained):
    trained.configure(network_settings={"hidden_units": 5})
    with pytest.raises(RunError, match=r"No layer .* fits"):
        trained.train("--run-id", "next", "--initialize-from", "ppo")


def test_init_path_names_one_file_of_that_run(trained, said):
    file = f"3DBall-{numbered_steps(trained)[0]}.pt"
    trained.configure(max_steps=20, init_path=file)
    trained.train("--run-id", "next", "--initialize-from", "ppo")
    assert f"from the weights in {trained.run / '3DBall' / file}" in said.text


def test_a_checkpoint_of_a_later_release_is_named(trained):
    torch.save({"format_version": 2}, trained.run / "3DBall" / "checkpoint.pt")
    with pytest.raises(SettingsError, match="Upgrade simherd"):
        trained.train("--resume")


@pytest.mark.slow
def test_reward_signals_may_come_go_and_change(trained, said):
    def resume(steps, **signals):
        trained.configure(max_steps=steps, reward_signals=signals)
        said.clear()
        trained.train("--resume")
        return trained.checkpoint()["optimizers"]

    first = resume(1500, extrinsic={}, curiosity={}, rnd={})
    assert "critic.heads.curiosity (not saved)" in said.text
    second = resume(1800, curiosity={}, rnd={"network_settings": {"hidden_units": 4}})
    assert "afresh: signals.rnd (saved [128, 8], needed [4, 8])." in said.text
    assert second["curiosity"]["steps"] == first["curiosity"]["steps"] + second["rnd"]["steps"]


def test_a_run_that_starts_from_other_weights_saves_them_at_once(trained, monkeypatch):
    def killed(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("simherd.training.checkpointer.Checkpointer.save", killed)
    with pytest.raises(KeyboardInterrupt):
        trained.train("--run-id", "next", "--initialize-from", "ppo")
    assert trained.checkpoint(run=trained.results / "next")["updates"] == 0
