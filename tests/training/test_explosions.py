import numpy as np
import pytest

from tests.training.scripted import Step, collecting, train

FLOAT_MAX = float(np.finfo(np.float32).max)
RAW = {"network_settings": {"normalize": False}}
SHAPES = {"vector": (3,), "entities": (2, 3), "image": (1, 20, 20)}
PLACES = {
    "vector": "at index 2 of behavior A, sensor 0 (Eye)",
    "entities": "at index 1, 2 of behavior A, sensor 0 (Eye)",
    "image": "at index 0, 19, 19 of behavior A, sensor 0 (Eye)",
    "reward": "as the reward in behavior A",
    "group_reward": "as the group reward in behavior A",
}


def scene(where, value_at, agents=4, everyone=False):
    """The last agent, or `everyone`, sends `value_at(t, env)` in one place, unless that is None.

    Each episode is ten steps of following the sign of the first input, for up to 0.1 each.
    """
    random = np.random.default_rng(0)

    def script(t, env):
        steps = []
        for agent in range(agents):
            observation = random.random(SHAPES.get(where, (3,))) - 0.5
            observation.flat[0] = 1 if (t + agent) % 2 else -1
            cue = -observation.flat[0]
            step = Step(agent, observation, 0.1 * cue * env.actions[-1][agent] if t else 0)
            if (everyone or agent == agents - 1) and (value := value_at(t, env)) is not None:
                if where in SHAPES:
                    observation.flat[-1] = value
                else:
                    step = step._replace(**{where: value})
            steps += [step._replace(done=True), step] if t and t % 10 == 0 else [step]
        return steps

    return script


def explosion(start, rate):
    return lambda t, env: None if env.generation or t < start else (-rate) ** (t - start + 1)


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(("start", "rate"), [(1, 1e5), (0, 1.5), (40, 1.2)])
def test_an_explosion_costs_its_simulator_and_stays_out_of_the_rollouts(where, start, rate):
    with collecting(scene(where, explosion(start, rate))) as run:
        rollout = run.until(lambda: run.exits).until_step(20).all
    (cause,) = [event.cause for event in run.exits]
    assert cause.code == "nan-data"
    assert cause.summary.startswith("Agent 3 sent ")
    assert f"{PLACES[where]}, " in cause.summary
    seen = [
        *rollout.observations,
        *rollout.final_observations,
        rollout.reward,
        rollout.group_reward,
    ]
    assert max(np.abs(values).max() for values in seen) <= (
        16 if rate < 100 else 1 if where in SHAPES else 100
    )
    steps_of = {agent: rollout.lengths[rollout.agent == agent].sum() for agent in (0, 3)}
    assert rate > 100 or steps_of[3] < steps_of[0] - 30, "its way up is dropped"


@pytest.mark.parametrize("where", ["reward", "group_reward"])
@pytest.mark.parametrize("at", [1, 2, 30])
def test_each_absurd_reward_costs_one_simulator(where, at):
    def glitch(t, env):
        return 1e25 if t == at and env.generation < 4 else None

    with collecting(scene(where, glitch)) as run:
        run.until(lambda: len(run.envs) == 5).until_step(40)
    assert [event.cause.code for event in run.exits] == ["nan-data"] * 4
    assert f"Agent 3 sent 1e+25 {PLACES[where]}" in run.exits[0].cause.summary


LARGE = {
    "always 1e9": ("vector", lambda t: 1e9 * np.sin(t)),
    "always 1e20": ("vector", lambda t: 1e20 * (1 + t % 7)),
    "no hit": ("vector", lambda t: FLOAT_MAX if t % 5 == 4 else t % 5 * 60),
    "timestamp": ("vector", lambda t: 1.7e12 * (t > 0) + 1e6 * t),
    "later lesson": ("vector", lambda t: 1e7 * (t % 9) * (t > 60)),
    "free fall": ("vector", lambda t: 1e4 * t**2),
    "dense reward": ("reward", lambda t: 1e12 * (1 + t % 3) * (t > 0)),
    "sparse reward": ("reward", lambda t: 1e6 if t % 45 == 44 else -0.001),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("agents", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_large_values_that_belong_to_the_scene_are_learned_from_as_they_are(name, agents):
    where, value_at = LARGE[name]
    with collecting(scene(where, lambda t, _: value_at(t), agents, everyone=True), 1) as run:
        run.until_step(200).rollouts.clear()
        rollout = run.until_step(250).all
    assert not run.exits
    seen = rollout.reward if where == "reward" else rollout.final_observations[0][:, -1]
    assert seen[::agents].tolist() == np.float32([value_at(t) for t in range(201, 251)]).tolist()


@pytest.mark.parametrize(("size", "zeros"), [(1e7, 2), (1e20, 0), (1e20, 2)])
def test_an_input_that_is_large_from_its_start_is_never_capped_and_gets_its_unit(size, zeros, said):
    def value_at(t, _):
        return size * (1 + t % 3) * (t >= zeros)

    with collecting(scene("vector", value_at, everyone=True), 1, **RAW) as run:
        rollout = run.until_step(12).all
    sent = np.float32([value_at(t, None) for t in range(1, 13)])
    assert rollout.final_observations[0][::4, -1].tolist() == sent.tolist()
    run.algorithm.add(rollout)
    assert run.algorithm.actor.body.stack.dense[0].weight[:, -1].abs().max() < 10 / size
    assert said.text.count("not normalized") == 1


@pytest.mark.parametrize(
    ("where", "climb"),
    [("vector", [-3 * t**2 for t in range(1, 13)]), ("reward", [5, 20, 100, 1000])],
)
def test_a_fall_or_a_chain_of_bonuses_that_recurs_is_learned_from(where, climb):
    def value_at(t, _):
        return dict(zip(range(50 - len(climb), 50), climb, strict=True)).get(t % 50)

    with collecting(scene(where, value_at, agents=1)) as run:
        run.until_step(250).rollouts.clear()
        rollout = run.until_step(300).all
    seen = rollout.reward if where == "reward" else rollout.observations[0][:, -1]
    assert seen[-len(climb) - (where == "reward") :][: len(climb)].tolist() == climb
    assert rollout.episodes.is_whole.tolist() == [True] * 5


def test_a_lone_outlier_is_capped_for_learning_but_reported_in_full(said):
    with collecting(scene("reward", lambda t, _: 1e9 if t in (15, 20) else 0.1, agents=1)) as run:
        rollout = run.until_step(30).all
    assert not run.exits
    assert rollout.reward.max() == 100
    np.testing.assert_allclose(rollout.episodes.reward, [1, 2e9, 1], rtol=1e-6)
    assert said.text.count("Agent 0 sent 1e+09 as the reward in behavior A, far beyond") == 1


@pytest.mark.parametrize("where", ["vector", "reward"])
def test_explosions_that_end_with_their_episodes_never_become_usual(where, said):
    script = scene(where, lambda t, _: 4.0 ** (t % 50 - 39) if t % 50 >= 40 else None)
    with collecting(script) as run:
        rollout = run.until_step(300).all
    assert not run.exits
    assert max(rollout.observations[0].max(), rollout.reward.max()) <= 100
    assert said.text.count("a value shot up to 1.05e+06 and was gone") == 1


def test_a_reward_signal_that_huge_inputs_would_drown_is_named(project, said):
    script = scene("vector", lambda t, _: 1e20 * (1 + t % 3), everyone=True)
    signals = {"extrinsic": {}, "curiosity": {}, "rnd": {"network_settings": {"normalize": True}}}
    result = train(project, script, max_steps=300, reward_signals=signals)
    assert result.ended == "max_steps"
    assert said.text.count("Set reward_signals.curiosity.network_settings.normalize to true") == 1


QUICK = {"learning_rate": 0.01, "learning_rate_schedule": "constant"}
SIGNALS = {
    "extrinsic": {"gamma": 0.5},
    "curiosity": {"gamma": 0.5, "strength": 0.001},
    "rnd": {"gamma": 0.5, "strength": 0.001},
}


def learned_reward(project, script, trainer_type="ppo", normalize=True, signals=("extrinsic",)):
    more = {"steps_per_update": 8, "init_entcoef": 0.01} if trainer_type == "sac" else {}
    return train(
        project,
        script,
        trainer_type=trainer_type,
        max_steps=3000,
        summary_freq=3000,
        hyperparameters=QUICK | more,
        network_settings={"normalize": normalize},
        reward_signals={name: SIGNALS[name] for name in signals},
    ).rewards["A"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "trainer_type", "normalize", "signals"),
    [
        ("vector", "ppo", True, SIGNALS),
        ("vector", "sac", False, ["extrinsic"]),
        ("reward", "sac", True, ["extrinsic"]),
        ("group_reward", "poca", False, ["extrinsic"]),
    ],
)
def test_a_scene_is_solved_after_a_slow_explosion(project, where, trainer_type, normalize, signals):
    script = scene(where, explosion(30, 1.5))
    assert learned_reward(project, script, trainer_type, normalize, signals) > 0.45
    assert [event["cause"]["code"] for event in project.exits()] == ["nan-data"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "normalize"),
    [("always 1e20", True), ("no hit", True), ("always 1e20", False), ("no hit", False)],
)
def test_a_scene_with_huge_inputs_is_solved(project, said, name, normalize):
    script = scene("vector", lambda t, _: LARGE[name][1](t) / (1 if t % 5 == 4 else 240))
    assert learned_reward(project, script, normalize=normalize) > 0.45
    assert not project.exits()
    assert ("The exported model does not" in said.text) == (not normalize)


@pytest.mark.parametrize(
    "fault", ["explode@2", pytest.param("huge-reward@9", marks=pytest.mark.slow)]
)
def test_a_player_that_explodes_is_replaced(project, fault):
    project.configure(max_steps=300)
    project.train(stub=["--fault", fault, "--fault-once", project.folder / "once"])
    (cause,) = [event["cause"] for event in project.exits()]
    assert (cause["code"], cause["process"]) == ("nan-data", "simulator")
    assert "behavior 3DBall" in cause["summary"]
