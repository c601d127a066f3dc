import json
import shutil

import onnx
import pytest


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
