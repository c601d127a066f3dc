"""Plain modules as policies, in the styles of CleanRL and TorchRL too."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import vector as wrappers
from torch import nn
from torch.distributions import Categorical, Normal

from simherd import ExportError, UnityPlayer, export_onnx
from simherd.adapters.agent_spaces import AgentSpaces
from simherd.adapters.gymnasium import HerdVectorEnv
from tests.exporting.models import behavior, checked, operators, run

CONTINUOUS, DISCRETE = behavior((4,)), behavior((4,), continuous=0, branches=(3,))
BRANCHES = behavior((4,), continuous=0, branches=(2, 2))
OBSERVATIONS = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
SAME = OBSERVATIONS[:1].repeat(4000, 1)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, torch.as_tensor(expected).detach(), atol=tolerance)


def shares(actions, count=3):
    return np.bincount(actions.ravel(), minlength=count) / len(actions)


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.mean, self.logits = nn.GRUCell(7, 5), nn.Linear(5, 2), nn.Linear(5, 5)

    def forward(self, vector, other, memory):
        memory = self.cell(torch.cat([vector, other], 1), memory)
        return Normal(self.mean(memory), 0.1), self.logits(memory), memory


def test_a_module_gets_all_of_the_contract(path, capsys):
    policy, spec = Hybrid(), behavior((4,), (3,), branches=(2, 3))
    assert export_onnx(policy, str(path), spec, memory_size=5) == path
    other, memory = torch.randn(6, 3), torch.randn(6, 5)
    allowed = np.tile([0, 1, 1, 1, 0], (6, 1))
    outputs = run(path, OBSERVATIONS, other, allowed=allowed, memory=memory[:, None])
    normal, logits, after = policy(OBSERVATIONS, other, memory)
    assert_close(outputs["deterministic_continuous_actions"], normal.mean.clamp(-1, 1))
    assert_close(outputs["recurrent_out"], after[:, None])
    choices = [[1, each] for each in logits[:, 2:4].argmax(1).tolist()]
    assert outputs["deterministic_discrete_actions"].tolist() == choices
    assert (outputs["discrete_actions"] < [2, 2]).all()
    assert outputs["discrete_action_output_shape"].tolist() == [[2, 3]]
    assert [outputs[name].item() for name in ("version_number", "memory_size")] == [3, 5]
    assert checked(capsys, path) == (0, [])
    assert operators(path).count("Gemm") == 4, "both kinds of action share their layers"


def test_logits_are_sampled_from_and_action_values_are_not(path):
    policy = nn.Linear(4, 3)
    probs = policy(SAME[0]).softmax(0)
    assert_close(
        shares(run(export_onnx(policy, path, DISCRETE), SAME)["discrete_actions"]), probs, 0.05
    )
    greedy = run(export_onnx(policy, path, DISCRETE, greedy=True), SAME)["discrete_actions"]
    assert (greedy == probs.argmax().item()).all()


@pytest.mark.parametrize("size", [-100_000, 30_000])
def test_large_action_values_that_lie_close_together_are_exported(size, path):
    spec = behavior((4,), continuous=0, branches=(9, 9))
    policy = nn.Sequential(nn.Linear(4, 1024), nn.Sigmoid(), nn.Linear(1024, 18))
    with torch.no_grad():
        policy[2].weight.mul_(5).add_(size / 512)
    actions = run(export_onnx(policy, path, spec, greedy=True), OBSERVATIONS)["discrete_actions"]
    values = policy(OBSERVATIONS).unflatten(1, (2, 9))
    assert_close(
        values.gather(2, torch.tensor(actions)[..., None])[..., 0].detach(), values.amax(2), 0.1
    )


def test_large_action_values_do_not_hide_a_model_that_differs(path):
    class Steeper(nn.Linear):
        def forward(self, x):
            return 30_000 + super().forward(x) * (3 if torch.jit.is_tracing() else 1)

    with pytest.raises(ExportError, match="probabilities of branch 0 differ"):
        export_onnx(Steeper(4, 3), path, DISCRETE, package="2.0.1", greedy=True)


class GaussianAgent(nn.Module):
    """These four have the interfaces of CleanRL's agents."""

    def __init__(self, inputs=4):
        super().__init__()
        self.actor_mean, self.critic = nn.Linear(inputs, 2), nn.Linear(inputs, 1)
        self.actor_logstd = nn.Parameter(torch.tensor([[-2.0, -3.0]]))

    def get_action_and_value(self, x, action=None):
        mean = 0.1 * self.actor_mean(x)
        normal = Normal(mean, self.actor_logstd.expand_as(mean).exp())
        action = normal.sample() if action is None else action
        return action, normal.log_prob(action).sum(1), normal.entropy().sum(1), self.critic(x)


class ImageAgent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Conv2d(3, 2, 5, 4), nn.Flatten(), nn.LazyLinear(4))

    def get_action_and_value(self, x, action=None):
        choice = Categorical(logits=self.actor(x["obs_0"] / 255.0))
        action = choice.sample()
        return action, choice.log_prob(action), choice.entropy(), None


class SquashedActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        return self.mean(x), self.log_std(x).tanh() - 1

    def get_action(self, x):
        mean, log_std = self(x)
        return Normal(mean, log_std.exp()).rsample().tanh(), None, mean.tanh()


class RecurrentAgent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.actor = nn.LSTM(4, 5), nn.Linear(5, 3)

    def get_action_and_value(self, x, lstm_state, done, action=None):
        rows, outputs = lstm_state[0].shape[1], []
        for step, ended in zip(x.reshape(-1, rows, 4), done.reshape(-1, rows), strict=True):
            kept = [(1.0 - ended).view(1, -1, 1) * half for half in lstm_state]
            output, lstm_state = self.lstm(step.unsqueeze(0), tuple(kept))
            outputs.append(output)
        choice = Categorical(logits=self.actor(torch.cat(outputs).flatten(0, 1)))
        return choice.sample(), None, None, None, lstm_state


def test_a_gaussian_agent_keeps_its_mean_and_deviation(path, capsys):
    export_onnx(agent := GaussianAgent(), path, CONTINUOUS)
    outputs = run(path, SAME)
    assert_close(outputs["deterministic_continuous_actions"], 0.1 * agent.actor_mean(SAME))
    assert_close(outputs["continuous_actions"].std(0), agent.actor_logstd[0].exp(), 0.01)
    assert checked(capsys, path) == (0, [])


def test_a_squashed_actor_keeps_its_tanh(path):
    export_onnx(actor := SquashedActor(), path, CONTINUOUS)
    outputs = run(path, OBSERVATIONS)
    assert_close(outputs["deterministic_continuous_actions"], actor.get_action(OBSERVATIONS)[2])
    assert (outputs["continuous_actions"] != outputs["deterministic_continuous_actions"]).all()


def test_a_recurrent_agent_keeps_its_state(path):
    export_onnx(agent := RecurrentAgent(), path, DISCRETE, memory_size=10, package="2.0.1")
    hidden, cell = torch.randn(2, 1, 6, 5)
    outputs = run(path, OBSERVATIONS, memory=torch.cat([hidden, cell], 2).transpose(0, 1))
    output, after = agent.lstm(OBSERVATIONS[None], (hidden, cell))
    assert_close(outputs["recurrent_out"][:, 0], torch.cat(after, 2)[0])
    assert_close(outputs["deterministic_discrete_actions"][:, 0], agent.actor(output[0]).argmax(1))


def test_an_agent_from_a_vector_environment_gets_bytes_as_it_did_there(path, free_port):
    envs = HerdVectorEnv([UnityPlayer("stub:picture", base_port=free_port)])
    images, *others = envs.reset(seed=0)[0].values()
    envs.close()
    agent = ImageAgent()
    logits = agent.actor(torch.tensor(images) / 255.0)
    export_onnx(agent, path, wrappers.RecordEpisodeStatistics(envs))
    assert_close(
        run(path, images / 255, *others)["deterministic_discrete_actions"][:, 0], logits.argmax(1)
    )


def test_a_vector_wrapper_goes_into_the_graph_or_is_refused(path):
    envs = wrappers.NormalizeObservation(gymnasium.make_vec("Pendulum-v1", 6))
    normalized, _ = envs.reset(seed=0)
    raw, _ = envs.env.reset(seed=0)
    export_onnx(policy := nn.Linear(3, 1), path, envs)
    expected = (policy(torch.tensor(normalized).float()) / 2).clamp(-1, 1)  # Its Box is -2..2.
    assert_close(run(path, raw)["deterministic_continuous_actions"], expected)
    with pytest.raises(ExportError, match="wrapper FlattenObservation"):
        export_onnx(policy, path, wrappers.FlattenObservation(envs))


def test_a_wrapper_within_each_environment_is_refused(path):
    envs = gymnasium.make_vec(
        "Pendulum-v1", 2, "sync", wrappers=[gymnasium.wrappers.NormalizeObservation]
    )
    with pytest.raises(ExportError, match="Each environment has the wrapper NormalizeObservation"):
        export_onnx(nn.Linear(3, 1), path, envs)


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def draws(x, sizes=(2, 2)):
    return [Categorical(logits=each).sample() for each in x.split(sizes, 1)]


@pytest.mark.parametrize(
    "function",
    [
        draws,
        lambda x: torch.stack(draws(x)),
        lambda x: torch.stack(draws(x), 1).float(),
        lambda x: Categorical(logits=x.reshape(-1, 2, 2)),
        lambda x: [Categorical(probs=each.softmax(1)) for each in x.chunk(2, 1)],
        lambda x: torch.cat([nn.functional.one_hot(each, 2) for each in draws(x)], 1),
    ],
)
def test_drawn_choices_may_be_returned_in_any_usual_layout(function, path):
    outputs = run(export_onnx(Function(function), path, BRANCHES), OBSERVATIONS)
    assert_close(outputs["deterministic_discrete_actions"], OBSERVATIONS.view(6, 2, 2).argmax(2))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.stack(draws(x), 1) + 1, "other discrete actions"),
        (lambda x: torch.stack(draws(x), 1).float() * 2 - 1, "other discrete actions"),
        (lambda x: draws(x)[::-1], "other discrete actions"),
        (lambda x: draws(x, (1, 3)), r"sizes \[1, 3\].*branches \[2, 2\]"),
        (lambda x: x.view(-1, 2, 2).softmax(2), "probabilities where logits are needed"),
        (lambda x: x.view(-1, 2, 2).argmax(2), r"returns \[2\] integers"),
        (lambda x: x * 2 if torch.jit.is_tracing() else x, "probabilities of branch 0 differ"),
        (lambda x: x + 0.01 * x.mean(0), "other agents in the batch"),
    ],
)
def test_choices_that_the_model_would_make_differently_are_refused(function, words, path):
    with pytest.raises(ExportError, match=words):
        export_onnx(Function(function), path, BRANCHES, package="2.0.1")


def test_both_kinds_of_action_may_come_in_the_adapters_dict(path):
    policy = Function(lambda x: {"discrete": draws(x), "continuous": Normal(x[:, :2] / 9, 0.1)})
    outputs = run(export_onnx(policy, path, behavior((4,), branches=(2, 2))), OBSERVATIONS)
    assert_close(outputs["deterministic_continuous_actions"], OBSERVATIONS[:, :2] / 9)
    assert_close(outputs["deterministic_discrete_actions"], OBSERVATIONS.view(6, 2, 2).argmax(2))


def test_a_module_from_a_box_of_scores_gives_the_best_choice(path):
    adapter = AgentSpaces("Tug", behavior((4,), branches=(2,)), [OBSERVATIONS.numpy()], None, "box")
    envs = gymnasium.vector.VectorEnv()
    envs.single_observation_space = adapter.observation_space
    envs.single_action_space = adapter.action_space
    outputs = run(export_onnx(nn.Identity(), path, envs), OBSERVATIONS)
    expected = adapter.actions(OBSERVATIONS.clamp(-1, 1).numpy())
    assert_close(outputs["continuous_actions"], expected.continuous)
    assert_close(outputs["discrete_actions"], expected.discrete)


def test_a_value_after_one_normal_action_is_ignored(path):
    policy = Function(lambda x: (Normal(x[:, :1] / 9, 0.1), x[:, 1]))
    outputs = run(export_onnx(policy, path, behavior((4,), continuous=1)), OBSERVATIONS)
    assert_close(outputs["deterministic_continuous_actions"], OBSERVATIONS[:, :1] / 9)


def with_layers_first(x, memory, lstm):
    output, state = lstm(x[None], memory[None].chunk(2, 2))
    return output[0], torch.cat(state, 2)[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Function(with_layers_first, nn.LSTM(4, 2)),
        lambda: Function(lambda x, memory: (memory.add_(x)[:, :2] / 9, memory)),
    ],
)
def test_memory_with_an_axis_of_layers_or_changed_in_place_suits_barracuda(make, path):
    export_onnx(policy := make(), path, CONTINUOUS, memory_size=4, package="2.0.1")
    memory = torch.randn(6, 4)
    outputs = run(path, OBSERVATIONS, memory=memory[:, None])
    assert_close(outputs["recurrent_out"][:, 0], policy(OBSERVATIONS, memory)[1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_floats_are_exported_as_float32_and_stay_as_they_were(dtype, path):
    policy = nn.Sequential(nn.BatchNorm1d(4, dtype=dtype), nn.Linear(4, 2, dtype=dtype))
    policy(OBSERVATIONS.to(dtype)).sum().backward()
    before = copy.deepcopy(policy.state_dict())
    outputs = run(export_onnx(policy, path, CONTINUOUS), OBSERVATIONS)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)
    expected = policy.double().eval()(OBSERVATIONS.double()).clamp(-1, 1)
    assert_close(outputs["deterministic_continuous_actions"], expected)


def test_it_exports_in_inference_mode(path):
    made_before = nn.Linear(4, 2)
    with torch.inference_mode():
        export_onnx(made_before, path, CONTINUOUS)
        export_onnx(made_within := nn.Linear(4, 2), path, CONTINUOUS)
    export_onnx(made_within, path, CONTINUOUS)
    made_before(OBSERVATIONS).sum().backward()


@pytest.mark.parametrize("name", ["folder.onnx", "file/a.onnx", "file/deeper/a.onnx"])
def test_a_path_that_cannot_be_written_is_named(name, tmp_path):
    (tmp_path / "folder.onnx").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(ExportError, match=r"Cannot write .*\.onnx.*another path"):
        export_onnx(nn.Linear(4, 2), tmp_path / name, CONTINUOUS)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["file", "folder.onnx"]


def test_a_spec_in_place_of_the_path_is_named(path):
    with pytest.raises(ExportError, match="second argument is the file"):
        export_onnx(nn.Linear(4, 2), CONTINUOUS, path)


class Autoregressive(nn.Module):
    def forward(self, x):
        first = Categorical(logits=x[:, :2]).sample()
        return first, Categorical(logits=x[:, 2:] * first[:, None]).sample()


@pytest.mark.parametrize(
    ("policy", "arguments", "words"),
    [
        (nn.Linear(4, 2), {}, "needs the behavior's spec"),
        (nn.Linear(5, 2), {"spec": CONTINUOUS}, r"raised RuntimeError.*\n.*\[47, 4\]"),
        (nn.Linear(4, 3), {"spec": CONTINUOUS}, r"returns \[3\] for each agent"),
        (
            nn.Linear(4, 2),
            {"spec": CONTINUOUS, "package": "2022.3"},
            "package 2022.3 is no version",
        ),
        (nn.GRUCell(4, 2), {"spec": CONTINUOUS, "memory_size": 2}, "as its last result"),
        (Autoregressive(), {"spec": BRANCHES}, "has drawn"),
        (
            Function(lambda x, own: own(x.double()), nn.Linear(4, 2).double()),
            {"spec": CONTINUOUS},
            "cast to no other float",
        ),
        (
            Function(lambda x, memory: [Normal(x[:, :2], 1).sample()] * 2),
            {"spec": CONTINUOUS, "memory_size": 2},
            "drawn from a Normal",
        ),
        ("model.zip", {}, "not a str"),
    ],
)
def test_a_mistake_is_named_and_leaves_an_earlier_file(policy, arguments, words, tmp_path):
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ExportError, match=words):
        export_onnx(policy, path, **arguments)
    assert path.read_text() == "earlier"


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["TanhNormal", "OneHotCategorical", "MaskedCategorical", "Q", "Actor"]
)
def test_a_torchrl_policy_gives_its_deterministic_actions(kind, path, capsys):
    modules = pytest.importorskip("torchrl.modules")
    from tensordict import TensorDict
    from tensordict import nn as tensordict_nn

    wrap, spec = tensordict_nn.TensorDictModule, DISCRETE
    if kind == "TanhNormal":
        network = nn.Sequential(nn.Linear(4, 4), tensordict_nn.NormalParamExtractor())
        network, keys, spec = (
            wrap(network, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            CONTINUOUS,
        )
    else:
        network, keys = wrap(nn.Linear(4, 3), ["observation"], ["logits"]), {"logits": "logits"}
        keys |= {"mask": "action_mask"} if kind == "MaskedCategorical" else {}
    if kind == "Q":
        policy = modules.QValueActor(nn.Linear(4, 3), action_space="categorical")
    elif kind == "Actor":
        policy, spec = modules.Actor(modules.MLP(4, 2, num_cells=[8])), CONTINUOUS
    else:
        policy = modules.ProbabilisticActor(
            network, keys, distribution_class=getattr(modules, kind)
        )
    export_onnx(policy, path, spec)
    data = TensorDict({"observation": OBSERVATIONS, "action_mask": torch.ones(6, 3, dtype=bool)}, 6)
    with tensordict_nn.set_interaction_type(tensordict_nn.InteractionType.DETERMINISTIC):
        actions = policy(data)["action"]
    if spec is CONTINUOUS:
        assert_close(
            run(path, OBSERVATIONS)["deterministic_continuous_actions"], actions.clamp(-1, 1)
        )
    else:
        actions = actions.argmax(1) if actions.ndim == 2 else actions
        assert_close(run(path, OBSERVATIONS)["deterministic_discrete_actions"][:, 0], actions)
    assert checked(capsys, path) == (0, [])
