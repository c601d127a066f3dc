"""Package 2.x hands a Buffer Sensor to a model scrambled, and later packages do not."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from simherd.unity.entity_layout import expects_scrambled, fit_to_package
from simherd.unity.images import forced_order_warning
from tests.support import free_ports
from tests.training.runs import Project


@pytest.fixture(scope="module")
def solved_on_2(tmp_path_factory, request):
    project = Project(tmp_path_factory.mktemp("crowd"))
    project.config = request.config.rootpath / "config" / "ppo" / "crowd.yaml"
    flags = ["--seed", 1, "--stop-at-reward", 0.8]
    result = project.train(*flags, scene="crowd", stub=["--package-version", "2.0.1"])
    assert result.ended == "target_reward"
    return project


@pytest.fixture
def run(solved_on_2, tmp_path):
    return shutil.copytree(solved_on_2.run, tmp_path / "results" / "ppo")


def package_of(model):
    return {entry.key: entry.value for entry in onnx.load(model).metadata_props}.get("package")


def choices(model, as_package_2):
    """With the same entities each time, fed as that package's C# feeds them."""
    session = onnxruntime.InferenceSession(model)
    chance, feed = np.random.default_rng(0), {}
    for each in session.get_inputs():
        values = chance.random((200, *each.shape[1:]), "f")
        if values.ndim == 3 and as_package_2:
            batch, entities, features = values.shape
            values = values.reshape(batch, features, entities).transpose(0, 2, 1).copy()
        feed[each.name] = np.ones_like(values) if each.name == "action_masks" else values
    return session.run(["deterministic_discrete_actions"], feed)[0].tolist()


def test_a_model_fits_the_package_of_its_run_or_the_one_asked_for(simherd, run, tmp_path):
    later = tmp_path / "later.onnx"
    assert simherd("export", run, "--package", "4.1.0", "--out", later)[0] == 0
    own = [run / "Crowd.onnx", run / "Crowd-best.onnx", *run.glob("Crowd/*.onnx")]
    assert ({*map(package_of, own)}, package_of(later)) == ({"2.0.1"}, "4.1.0")
    assert choices(own[0], as_package_2=True) == choices(later, as_package_2=False)
    assert choices(own[0], as_package_2=False) != choices(later, as_package_2=False)
    onnx.checker.check_model(own[0], full_check=True)


@pytest.mark.parametrize("version", ["latest", "1.9.0", "2022.3.1", "21.0"])
def test_a_version_that_is_no_such_package_is_refused(simherd, run, version):
    code, _, errors = simherd("export", run, "--package", version)
    assert (code, "Package Manager" in errors) == (2, True)


def test_eval_scores_as_the_connected_package_would(simherd, run):
    def played(package):
        stub = ["--base-port", free_ports(1), "--env-args", "--package-version", package]
        _, output, errors = simherd("eval", run, "--json", "--seed", 1, *stub)
        reward = json.loads(output)["behaviors"]["Crowd?team=0"]["reward"]["mean"]
        return reward, "Buffer Sensor layout of Unity package 2.x" in errors

    (right, is_right_warned_of), (wrong, is_wrong_warned_of) = played("2.0.1"), played("3.0.0")
    assert (right > 0.7, is_right_warned_of) == (True, False)
    assert (wrong < 0.55, is_wrong_warned_of) == (True, True)

    assert simherd("export", run, "--package", "3.0.0")[0] == 0  # As the warning advises.
    mended, is_still_warned_of = played("3.0.0")
    assert (mended > 0.7, is_still_warned_of) == (True, False)


def test_a_run_of_the_first_release_is_exported_for_its_package(simherd, run):
    assert simherd("export", run, "--package", "3.0.0")[0] == 0  # As that release did.
    model = onnx.load(run / "Crowd.onnx")
    onnx.helper.set_model_props(model, {e.key: e.value for e in model.metadata_props[:-1]})
    onnx.save(model, run / "Crowd.onnx")
    assert package_of(run / "Crowd.onnx") is None
    for file in run.glob("Crowd/*.pt"):
        content = torch.load(file, weights_only=True)
        del content["package"]
        torch.save(content, file)
    errors = simherd("eval", run, "--episodes", 1, "--base-port", free_ports(1))[2]
    assert "Crowd.onnx was made for the other layout" in errors
    assert simherd("export", run)[0] == 0
    assert expects_scrambled(onnx.load(run / "Crowd.onnx"))

    (run / "run_logs" / "events.jsonl").unlink()
    assert "does not record its Unity package" in simherd("export", run)[2]


def test_after_an_upgrade_of_the_package_the_best_model_follows(run, solved_on_2, tmp_path):
    project = Project(tmp_path)
    project.config = solved_on_2.config
    flags = ["--resume", "--set", "behaviors.Crowd.max_steps=1"]
    project.train(*flags, scene="crowd", stub=["--package-version", "4.0.0"])
    for model in (run / "Crowd.onnx", run / "Crowd-best.onnx"):
        assert (package_of(model), expects_scrambled(onnx.load(model))) == ("4.0.0", False)


def test_a_model_of_ml_agents_is_fitted_to_either_package(corpus):
    original = (corpus / "models" / "sorter-attention.onnx").read_bytes()
    model = onnx.load_model_from_string(original)
    assert expects_scrambled(model) is False
    for package, as_package_2 in (("2.3.0-exp.3", True), ("3.0.0", False)):
        fit_to_package(model, package)
        onnx.checker.check_model(model)
        assert choices(model.SerializeToString(), as_package_2) == choices(original, False)


@pytest.mark.parametrize(
    ("package", "order", "is_warned_of"),
    [
        ("4.0.0", "chw", True),
        ("4.0.1", "hwc", True),
        ("4.0.1", "chw", False),
        ("3.0.0", "auto", False),
    ],
)
def test_an_image_order_that_unity_would_not_give_a_model_is_named(package, order, is_warned_of):
    floats = np.zeros((1, 3, 20, 20), np.float32)
    assert bool(forced_order_warning(package, order, [floats])) == is_warned_of
    assert forced_order_warning(package, order, [floats.astype(np.uint8)]) is None
