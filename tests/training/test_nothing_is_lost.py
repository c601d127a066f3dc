"""No start overwrites what it did not continue from, and weights are saved whatever breaks."""

import os
import re
import shutil
import signal
import subprocess
import sys

import onnx
import pytest
import torch

import simherd
from simherd.algorithms.base import Algorithm
from simherd.errors import RunError
from tests.support import free_ports, wait_until
from tests.training.runs import FOREVER, same_weights, snapshot

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="moves a folder that is in use")


def labels(model):
    return {entry.key: entry.value for entry in onnx.load(model).metadata_props}


def keep_only(run, *patterns):
    for file in [*run.glob("*.onnx"), *(run / "3DBall").iterdir()]:
        if not any(file.match(pattern) for pattern in patterns):
            file.unlink()


def best_step(project):
    return project.checkpoint(file="best.pt")["step"]


@pytest.mark.parametrize(
    "kept",
    [
        ["*.onnx"],
        ["3DBall-best.onnx", "3DBall.onnx", "3DBall-6*.pt"],
        ["3DBall.onnx", "3DBall-*.onnx", "checkpoint.previous.pt"],
    ],
    ids=["models", "an early checkpoint", "the one before the latest"],
)
def test_what_a_start_does_not_continue_from_is_kept(trained, said, kept):
    keep_only(trained.run, *kept)
    before = {data for path, data in snapshot(trained.run).items() if path.suffix == ".onnx"}
    trained.configure(max_steps=1100, checkpoint_interval=300, keep_checkpoints=-1)
    trained.train("--resume-if-exists", "--seed", 8)
    assert before <= set(snapshot(trained.run).values())
    assert f"is kept in {trained.run / '3DBall' / 'abandoned-1'}" in said.text
    assert int(labels(trained.run / "3DBall.onnx")["step"]) > 1100


def test_an_older_checkpoint_copied_over_the_latest_keeps_the_later_ones(trained):
    folder = trained.run / "3DBall"
    early, *later = sorted(folder.glob("3DBall-*.pt"), key=lambda path: int(path.stem[7:]))
    shutil.copy(early, folder / "checkpoint.pt")
    before = {path.read_bytes() for path in (*later, trained.run / "3DBall.onnx")}
    trained.configure(checkpoint_interval=100, keep_checkpoints=1)
    trained.train("--resume")
    assert before <= set(snapshot(trained.run).values())


def test_a_plain_resume_moves_nothing_aside(trained):
    trained.configure(max_steps=1300)
    trained.train("--resume")
    assert not list(trained.run.rglob("abandoned-*"))


@pytest.mark.parametrize(
    "flags",
    [["--resume"], ["--resume-step", FOREVER], ["--run-id", "next", "--initialize-from", "ppo"]],
    ids=lambda flags: str(flags[0]),
)
def test_the_best_checkpoint_alone_can_be_continued(trained, flags):
    best = trained.checkpoint(file="best.pt")
    keep_only(trained.run, "best.pt")
    trained.configure(max_steps=1)
    layer = "actor.body.stack.layers.0.weight"
    after = trained.checkpoint(run=trained.train(*flags).path)
    assert after["weights"][layer].equal(best["weights"][layer])


def test_the_step_of_the_best_resumes_the_best(trained, said):
    trained.configure(max_steps=1)
    (trained.run / "3DBall" / "checkpoint.pt").unlink()
    best = trained.checkpoint(file="best.pt")
    trained.train("--resume-step", best["step"])
    assert same_weights(trained.checkpoint()["weights"], best["weights"])
    assert int(labels(trained.run / "3DBall-best.onnx")["step"]) == best_step(trained)


def test_a_best_whose_score_is_taken_for_an_outlier_is_kept(trained):
    best = trained.run / "3DBall" / "best.pt"
    torch.save(trained.checkpoint(file="best.pt") | {"score": 1e20, "scored_episodes": 100}, best)
    before = best.read_bytes()
    trained.configure(max_steps=4000)
    trained.train("--resume")
    assert trained.checkpoint(file="best.pt")["score"] < 100
    assert (best.parent / "abandoned-1" / "best.pt").read_bytes() == before


def test_a_checkpoint_damaged_during_a_run_does_not_replace_the_one_before(project):
    project.configure(checkpoint_interval=300)

    def damage(summary):
        if summary.step == 1000:
            (project.run / "3DBall" / "checkpoint.pt").write_bytes(b"junk")

    train(project, on_stats=damage)
    assert 900 <= project.checkpoint(file="checkpoint.previous.pt")["step"] < 1000


def train(project, scene="balance", **more):
    return simherd.train(
        project.config,
        env=f"stub:{scene}",
        results_dir=project.results,
        base_port=free_ports(1),
        **more,
    )


def replace_by_another_run(run):
    run.rename(run.with_name("moved"))
    (run / "3DBall").mkdir(parents=True)
    (run / "3DBall" / "checkpoint.pt").write_text("another run's")


def block_the_behaviors_folder(run):
    shutil.rmtree(run / "3DBall")
    (run / "3DBall").touch()


@posix_only
@pytest.mark.parametrize(
    "mishap",
    [shutil.rmtree, replace_by_another_run, block_the_behaviors_folder],
    ids=lambda mishap: mishap.__name__,
)
def test_weights_are_saved_elsewhere_and_resume_from_there(project, said, mishap):
    with pytest.raises(RunError) as raised:
        train(project, on_stats=lambda summary: summary.step == 500 and mishap(project.run))
    rescued = project.results / "ppo.rescued-1"
    assert raised.value.cause.code == "results-lost"
    assert f"simherd learn {rescued / 'configuration.yaml'} --resume" in str(raised.value)
    step = project.checkpoint(run=rescued)["step"]
    assert step == int(labels(rescued / "3DBall.onnx")["step"]) > 1000
    if mishap is replace_by_another_run:
        assert list(snapshot(project.run).values()) == [b"another run's"]

    result = simherd.train(rescued / "configuration.yaml", resume=True, base_port=free_ports(1))
    assert (result.path, f"continues from step {step}" in said.text) == (rescued, True)


@posix_only
def test_with_the_results_folder_gone_they_go_to_the_working_folder(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.configure(name=None)
    with pytest.raises(RunError, match=r"ppo\.rescued-1"):
        train(project, "harbor", on_stats=lambda _: shutil.rmtree(project.results, True))
    saved = {path.parent.name for path in project.folder.glob("ppo.rescued-1/*/checkpoint.pt")}
    assert saved == {"Tug", "Crane"}


def test_when_the_device_fails_the_weights_of_the_last_update_are_saved(project, monkeypatch):
    def lost(*_):
        raise RuntimeError("CUDA error: unspecified launch failure")

    def lose_the_device(summary):
        if summary.step == 750:
            monkeypatch.setattr(Algorithm, "is_finite", lost)

    with pytest.raises(RunError, match="unspecified launch failure"):
        train(project, on_stats=lose_the_device)
    assert 600 <= project.checkpoint()["step"] == int(labels(project.run / "3DBall.onnx")["step"])


def test_tidying_a_live_run_costs_nothing(project):
    project.configure(checkpoint_interval=300)

    def tidy(summary):
        for name in ("3DBall", "run_logs") if summary.step == 750 else ():
            shutil.rmtree(project.run / name, ignore_errors=True)

    train(project, on_stats=tidy)
    assert project.checkpoint()["step"] > 1000
    assert best_step(project) == int(labels(project.run / "3DBall-best.onnx")["step"])
    assert project.status()["metadata"]["ended"]["reason"] == "max_steps"


@pytest.mark.parametrize(
    "names",
    [
        ("名" * 90, "名" * 91),
        ("a/b", "a%2Fb"),
        ("A", "A-best"),
        ("A.onnx", "A"),
        ("report.html", "metadata"),
    ],
    ids=["too long", "escaped alike", "the best model", "folder and model", "files of the run"],
)
@pytest.mark.slow
def test_any_behavior_names_are_saved_apart_and_resume(project, said, names):
    stub = ["--behavior-name", names[0], "--behavior-name", names[1]]
    project.configure(name=None, max_steps=300)
    first = project.train(scene="harbor", stub=stub)
    models = [(name, kind[name]) for kind in (first.models, first.best_models) for name in names]
    assert [labels(model)["behavior"] for _, model in models] == [name for name, _ in models]

    project.configure(name=None, max_steps=400)
    assert project.train("--resume", scene="harbor", stub=stub).models == first.models
    assert said.text.count("continues from step") == 2
    assert not list(project.run.rglob("abandoned-*"))


def test_a_behavior_and_its_folder_may_be_renamed(trained, said):
    (trained.run / "3DBall").rename(trained.run / "Ball")
    step = trained.checkpoint("Ball")["step"]
    trained.configure(name="Ball")
    trained.train("--resume", stub=["--behavior-name", "Ball"])
    assert f"Ball continues from step {step}" in said.text


@posix_only
@pytest.mark.parametrize("ends_by_itself", [False, True])
@pytest.mark.slow
def test_output_that_nobody_reads_holds_up_nothing(project, ends_by_itself):
    project.configure(max_steps=3000 if ends_by_itself else FOREVER, checkpoint_interval=1000)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):  # noqa: PT012 - The pipe is full from the start.
        while True:
            os.write(writer, b"\n")
    os.set_blocking(writer, True)
    command = [sys.executable, "-m", "simherd", "learn", *project.arguments()]
    with subprocess.Popen(command, stdout=writer, stderr=writer) as learn:
        try:
            wait_until(lambda: list(project.run.glob("3DBall/3DBall-2*.onnx")), "it has trained")
            if not ends_by_itself:
                learn.terminate()
            assert learn.wait(60) == (0 if ends_by_itself else 128 + signal.SIGTERM)
        finally:
            learn.kill()
            os.close(reader)
            os.close(writer)
    assert int(labels(project.run / "3DBall.onnx")["step"]) == project.checkpoint()["step"]


def test_a_reader_that_comes_back_gets_the_newest_output():
    script = (
        "import sys\n"
        "from simherd.cli.output import output_that_never_blocks\n"
        "with output_that_never_blocks():\n"
        "    for number in range(30_000): print(number, 'x' * 100)\n"
        "    print('written', file=sys.stderr)\n"
        "    sys.stdin.read()\n"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as child:
        assert child.stderr.readline() == "written\n"
        output, _ = child.communicate(timeout=60)
    assert re.fullmatch(r"0 x.*simherd dropped older output.*\n29999 x+\n", output, re.S)
    assert len(output) < 1_500_000
