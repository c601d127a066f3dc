import json
import shutil

import onnx
import pytest

from tests.training.runs import snapshot


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def test_it_writes_what_the_run_did_and_says_what_it_is_for(simherd, troubled, tmp_path):
    for flags, name in (([], "3DBall.onnx"), (["--best"], "3DBall-best.onnx")):
        assert simherd("export", troubled.run, *flags, "--out", tmp_path)[0] == 0
        assert (tmp_path / name).read_bytes() == (troubled.run / name).read_bytes()
    said = metadata(tmp_path / "3DBall.onnx")
    assert (said["run"], said["behavior"]) == ("ppo", "3DBall")
    assert int(said["step"]) == troubled.checkpoint()["step"]
    assert json.loads(said["sensors"]) == [{"name": "VectorSensor_size8", "shape": [8]}]
    best = troubled.status()["3DBall"]["best_checkpoint"]
    assert int(metadata(tmp_path / "3DBall-best.onnx")["step"]) == best["steps"]


def test_a_step_takes_the_latest_checkpoint_up_to_it(simherd, troubled, tmp_path):
    shutil.copytree(troubled.results, tmp_path / "runs")
    assert simherd("export", "ppo", "--results-dir", tmp_path / "runs", "--step", 2900)[0] == 0
    (model,) = (tmp_path / "runs" / "ppo").glob("3DBall-2*.onnx")
    assert 2000 <= int(metadata(model)["step"]) < 2900


def test_the_step_of_the_best_gives_the_best(simherd, troubled, tmp_path):
    step = troubled.status()["3DBall"]["best_checkpoint"]["steps"]
    assert simherd("export", troubled.run, "--step", step, "--out", tmp_path / "a.onnx")[0] == 0
    assert (tmp_path / "a.onnx").read_bytes() == (troubled.run / "3DBall-best.onnx").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", 5], "--step 5: "),
        (["--behavior", "Ball"], "no behavior Ball, only 3DBall"),
        (["--out", __file__], "is no .onnx file"),
    ],
)
def test_what_cannot_be_done_is_refused(simherd, troubled, flags, message):
    code, _, errors = simherd("export", troubled.run, *flags)
    assert (code, message in errors) == (2, True)


def test_an_unknown_run_lists_the_known(simherd, troubled):
    assert "results: ppo." in simherd("export", "pop", "--results-dir", troubled.results)[2]


def test_a_folder_is_made_and_a_newer_model_is_not_replaced(simherd, troubled, tmp_path):
    run = shutil.copytree(troubled.run, tmp_path / "ppo")
    assert simherd("export", run, "--out", tmp_path / "new")[0] == 0
    final = (tmp_path / "new" / "3DBall.onnx").read_bytes()
    step = metadata(run / "3DBall.onnx")["step"]
    for name in ("checkpoint.pt", "checkpoint.previous.pt", f"3DBall-{step}.pt"):
        (run / "3DBall" / name).write_bytes(b"torn")
    assert simherd("export", run)[0] == 0
    assert (run / "3DBall.onnx").read_bytes() == final
    assert len(list(run.glob("3DBall-[0-9]*.onnx"))) == 1


def test_a_run_of_mlagents_learn_keeps_its_own_model(simherd, imported):
    before = snapshot(imported)
    assert simherd("export", imported)[0] == 0
    (added,) = (after := snapshot(imported)).keys() - before.keys()
    assert (added.name, before.items() <= after.items()) == ("3DBall-77.onnx", True)
    said = metadata(imported / added)
    assert (said["step"], said["sensors"]) == ("77", '[{"name": "obs_0", "shape": [8]}]')
    (imported / "3DBall" / "3DBall-77.onnx").write_bytes(b"")
    assert "3DBall-77.onnx is missing or damaged" in simherd("export", imported)[2]
