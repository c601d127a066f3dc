"""The examples solve their scenes, on public names alone."""

import ast
import json
from pathlib import Path

import pytest

import simherd
from simherd import plugins
from simherd.cli.main import main

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.name)
def test_an_example_is_short_and_imports_only_public_names(file):
    source = file.read_text()
    assert source.count("\n") < 200
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("simherd"):
            public = {"simherd": simherd, "simherd.plugins": plugins}[node.module].__all__
            assert {each.name for each in node.names} <= {*public}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scene", "solved"),
    [
        ("dqn", "corridor", 0.77),
        ("residual_encoder", "balance", 18.08),
        ("count_reward", "maze", 0.9),
    ],
)
def test_an_example_solves_its_scene(name, scene, solved, project, free_port, capsys):
    flags = {"env": f"stub:{scene}", "base_port": free_port, "seed": 1}
    (model,) = simherd.train(f"{name}.yaml", stop_at_reward=solved, **flags).models.values()
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    assert main(["eval", str(model), "--json", "--deterministic", *flags]) == 0
    (figures,) = json.loads(capsys.readouterr().out)["behaviors"].values()
    assert figures["reward"]["mean"] >= solved
