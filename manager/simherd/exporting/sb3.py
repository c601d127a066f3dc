"""A Stable-Baselines3 model, with the wrappers that it was trained behind."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.distributions import (
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from torch import Tensor

from simherd.errors import ExportError
from simherd.exporting.comparison import Feed
from simherd.exporting.foreign_policy import ForeignPolicy, Sampler
from simherd.exporting.layer_rewrites import lstm_step
from simherd.exporting.spaces import EnvLayout, as_tensor, normalized
from simherd.specs import Array, tie_breakers
from simherd.unity_models.probabilities import probabilities_name

_Observation = dict[Any, Any]
"""Arrays or tensors by their key in a Dict space, or under None."""
_ONLY_WATCHING = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)
_IN_THE_GRAPH = (vec_env.VecNormalize, vec_env.VecTransposeImage, vec_env.VecExtractDictObs)
_INSTEAD: dict[type, str] = {
    vec_env.VecFrameStack: "Stack the observations in Unity, or use RecurrentPPO."
}
_LOAD_IT = "Pass the one from training: export_onnx(model, path, VecNormalize.load(FILE, env))."
_log = logging.getLogger(__name__)


class SB3Policy(ForeignPolicy):
    """Calls a policy's layers itself, since its `predict` draws and branches as no model can."""

    def __init__(self, model: Any, env: Any) -> None:
        super().__init__()
        self.policy = policy = model.policy
        self._predict = model.predict
        self._wrappers, innermost = _wrappers_of(model, env)
        self.layout = EnvLayout(
            innermost.observation_space, innermost.action_space, vars(innermost).get("envs", ())
        )
        self.spec, self.has_scores = self.layout.spec, self.layout.has_scores
        self._is_maskable = "action_masks" in policy.predict.__code__.co_varnames
        self.is_greedy = hasattr(policy, "q_net") or hasattr(policy, "quantile_net")
        if lstm := getattr(policy, "lstm_actor", None):
            self.memory_size = 2 * lstm.num_layers * lstm.hidden_size
        if not (self.is_greedy or hasattr(policy, "mlp_extractor") or hasattr(policy, "actor")):
            raise ExportError(
                f"{type(policy).__name__} is no policy that export_onnx knows. Wrap its layers in "
                "a torch.nn.Module, and export that."
            )

    def act(
        self, observations: list[Tensor], memory: Tensor | None, sampler: Sampler
    ) -> tuple[Tensor | None, Tensor | None]:
        policy, given = self.policy, self._wrapped(self.layout.observed(observations))
        if hasattr(policy, "q_net"):
            sampler.choose(
                policy.q_net.q_net(self._features(policy.q_net.features_extractor, given))
            )
            return None, None
        if network := getattr(policy, "quantile_net", None):
            quantiles = network.quantile_net(self._features(network.features_extractor, given))
            shape = (-1, network.n_quantiles, int(policy.action_space.n))
            sampler.choose(quantiles.reshape(shape).mean(1))
            return None, None
        if not hasattr(policy, "mlp_extractor"):
            actions = self._off_policy(
                self._features(policy.actor.features_extractor, given), sampler
            )
            return self._to_unity(actions), None
        features = self._features(policy.pi_features_extractor, given)
        if memory is not None:
            features, memory = self._remember(features, memory)
        latent = policy.mlp_extractor.forward_actor(features)
        outputs = policy.action_net(latent)
        if isinstance(policy.action_space, spaces.Box):
            actions = _sample(policy.action_dist, outputs, policy.log_std, latent, sampler)
            return self._to_unity(actions), memory
        if isinstance(policy.action_space, spaces.MultiBinary) and not self._is_maskable:
            outputs = torch.stack([outputs * 0, outputs], 2)
        sampler.choose(outputs)
        return None, memory

    def _off_policy(self, features: Tensor, sampler: Sampler) -> Tensor:
        actor = self.policy.actor
        if not hasattr(actor, "latent_pi"):  # TD3 and DDPG have no noise of their own.
            actions: Tensor = actor.mu(features)
            return actions
        latent = actor.latent_pi(features)
        log_std = actor.log_std if actor.use_sde else actor.log_std(latent).clamp(-20, 2)
        return _sample(actor.action_dist, actor.mu(latent), log_std, latent, sampler)

    def _remember(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The memory is each layer's hidden state, followed by each layer's cell."""
        lstm, states = self.policy.lstm_actor, []
        parts = memory.split(lstm.hidden_size, 1)
        for layer in range(lstm.num_layers):
            states.append(lstm_step(lstm, layer, features, parts[layer :: lstm.num_layers]))
            features = states[-1][0]
        return features, torch.cat([each[half] for half in (0, 1) for each in states], 1)

    def _to_unity(self, actions: Tensor) -> Tensor:
        space = self.policy.action_space
        if self.policy.squash_output and ((space.low != -1) | (space.high != 1)).any():
            half = (space.high - space.low).ravel() / 2
            actions = actions * as_tensor(half) + as_tensor(space.low.ravel() + half)
        return self.layout.unit_actions(actions)

    def _wrapped(self, observation: _Observation) -> _Observation:
        for wrapper in self._wrappers:
            if isinstance(wrapper, vec_env.VecExtractDictObs):
                observation = {None: observation[wrapper.key]}
            elif isinstance(wrapper, vec_env.VecTransposeImage):
                for key in () if wrapper.skip else getattr(wrapper, "image_space_keys", [None]):
                    observation[key] = observation[key].permute(0, 3, 1, 2)
            else:
                for key, (mean, deviation) in _statistics(wrapper).items():
                    values = normalized(observation[key], mean, deviation)
                    observation[key] = values.clamp(-wrapper.clip_obs, wrapper.clip_obs)
        return observation

    def _features(self, extractor: Any, observation: _Observation) -> Tensor:
        whole, prepared = self.policy.observation_space, {}
        for key, values in observation.items():
            space = whole if key is None else whole[key]
            if is_image_space(space) and tuple(values.shape[1:]) != space.shape:
                values = values.permute(0, 3, 1, 2)  # As `predict` does with no wrapper.
            is_one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
            prepared[key] = (
                values
                if is_one_hot
                else preprocess_obs(values, space, self.policy.normalize_images)
            )
        features: Tensor = extractor(prepared.get(None, prepared))
        return features

    def make_plausible(self, feed: Feed) -> None:
        normalizers = [each for each in self._wrappers if isinstance(each, vec_env.VecNormalize)]
        usual = _statistics(normalizers[0]) if normalizers else {}
        for index, part in enumerate(self.layout.parts):
            values = feed[f"obs_{index}"]
            if part.is_image:
                values[:] = np.rint(values * 255) / 255
            elif part.choices:
                for own in np.split(values, np.cumsum(part.choices)[:-1], 1):
                    own[:] = own == own.max(1, keepdims=True)
            elif part.key in usual:
                mean, deviation = (each.reshape(values.shape[1:]) for each in usual[part.key])
                values[:] = mean + values * deviation
        if "action_masks" in feed and not self._is_maskable:
            feed["action_masks"][:] = 1

    def expected_outputs(self, feed: Feed) -> Mapping[str, Array]:
        """Goes through the real wrappers and `predict`, so that a subclass's changes show."""
        observations, memory = self.inputs_in(feed)
        options: dict[str, Any] = (
            {"action_masks": feed["action_masks"] > 0} if self._is_maskable else {}
        )
        if memory is not None:
            layers, rows = self.policy.lstm_actor.num_layers, len(memory)
            options["state"] = tuple(
                memory.numpy().reshape(rows, 2, layers, -1).transpose(1, 2, 0, 3)
            )
        actions, state = self._predict(
            self._as_trained(observations), deterministic=True, **options
        )
        outputs = {}
        if isinstance(self.layout.action_space, spaces.Box):
            unit = self.layout.unit_actions(as_tensor(actions))
            size, branches = self.spec.action_spec
            outputs["deterministic_continuous_actions"] = unit[:, :size].numpy()
            if self.has_scores:
                scores = (unit[:, size:] - as_tensor(tie_breakers(branches))).split([*branches], 1)
                choices = torch.stack([each.argmax(1) for each in scores], 1)
                outputs["deterministic_discrete_actions"] = choices.numpy()
        else:
            outputs["deterministic_discrete_actions"] = actions.astype(np.int64)
        is_categorical = isinstance(
            self.layout.action_space, spaces.Discrete | spaces.MultiDiscrete
        )
        if is_categorical and memory is None and hasattr(self.policy, "get_distribution"):
            given = self.policy.obs_to_tensor(self._as_trained(observations))[0]
            drawn = self.policy.get_distribution(given, **options)
            parts = getattr(drawn, "distributions", None) or drawn.distribution
            parts = parts if isinstance(parts, list) else [parts]
            outputs |= {probabilities_name(at): each.probs.numpy() for at, each in enumerate(parts)}
        if memory is not None:
            outputs["recurrent_out"] = np.array(state).transpose(2, 0, 1, 3)
        return outputs

    def _as_trained(self, inputs: list[Tensor]) -> Any:
        arrays = {key: values.numpy() for key, values in self.layout.observed(inputs).items()}
        for part in self.layout.parts:
            if part.is_image:
                arrays[part.key] = np.rint(arrays[part.key]).astype(np.uint8)
            elif part.choices:
                each = np.split(arrays[part.key], np.cumsum(part.choices)[:-1], 1)
                choices = np.stack([own.argmax(1) for own in each], 1)
                arrays[part.key] = choices.reshape(-1, *part.space.shape)
        observation: Any = arrays.get(None, arrays)
        for wrapper in self._wrappers:
            if isinstance(wrapper, vec_env.VecExtractDictObs):
                observation = observation[wrapper.key]
            elif isinstance(wrapper, vec_env.VecTransposeImage):
                observation = wrapper.transpose_observations(observation)
            else:
                observation = wrapper.normalize_obs(observation)
        return observation


def _sample(kind: Any, mean: Tensor, log_std: Tensor, latent: Tensor, sampler: Sampler) -> Tensor:
    if isinstance(kind, StateDependentNoiseDistribution):
        std = (latent**2 @ kind.get_std(log_std) ** 2 + kind.epsilon).sqrt()
        is_squashed = kind.bijector is not None
    else:
        std, is_squashed = log_std.exp(), isinstance(kind, SquashedDiagGaussianDistribution)
    actions = sampler.normal(mean, std)
    return actions.tanh() if is_squashed else actions


def _statistics(wrapper: Any) -> dict[str | None, tuple[Array, Array]]:
    """The mean and the deviation of each array that a `VecNormalize` changes."""
    if not wrapper.norm_obs:
        return {}
    moments = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
    return {key: (each.mean, np.sqrt(each.var + wrapper.epsilon)) for key, each in moments.items()}


def _wrappers_of(model: Any, env: Any) -> tuple[list[Any], Any]:
    """Returns those that change observations, innermost first, and what has the plain spaces."""
    env = model.get_env() if env is None else env
    if env is not None and not isinstance(env, vec_env.VecEnv):
        raise ExportError(
            "With a Stable-Baselines3 model, the third argument is its VecEnv or its VecNormalize, "
            f"not a {type(env).__name__}. It is needed only if the model has no environment."
        )
    wrappers, innermost = [], model if env is None else env
    while isinstance(env, vec_env.VecEnvWrapper):
        if type(env) in _IN_THE_GRAPH:
            wrappers.append(env)
        elif type(env) not in _ONLY_WATCHING:
            instead = _INSTEAD.get(
                type(env), "Do its work in the game, or in a features extractor."
            )
            raise ExportError(
                f"The model was trained behind the wrapper {type(env).__name__}, which Unity does "
                f"not run and the graph cannot reproduce. {instead} If it changes no observation "
                "and no action, pass the environment inside it as the third argument."
            )
        # A VecNormalize that was unpickled by itself has no environment.
        env = vars(env).get("venv")
        innermost = innermost if env is None else env
    normalizers = [each for each in wrappers if isinstance(each, vec_env.VecNormalize)]
    if not normalizers:
        _require_no_lost_normalizer(model, has_env=innermost is not model)
    for each in (each for each in normalizers if each.norm_obs and model.num_timesteps):
        moments = each.obs_rms.values() if isinstance(each.obs_rms, dict) else [each.obs_rms]
        if any(own.count < 1 for own in moments):
            raise ExportError(f"Its VecNormalize is new, and has no statistics. {_LOAD_IT}")
    return wrappers[::-1], innermost


def _require_no_lost_normalizer(model: Any, has_env: bool) -> None:
    """A saved model lacks its wrappers, but keeps its last observation from before and after."""
    before, after = model._last_original_obs, model._last_obs
    if isinstance(model, OnPolicyAlgorithm) and before is not None:
        pairs = zip(_arrays(before), _arrays(after), strict=True) if after is not None else ()
        if after is None or any(
            one.shape == other.shape and (one != other).any() for one, other in pairs
        ):
            raise ExportError(
                f"The model was trained behind a VecNormalize, which it lacks. {_LOAD_IT} If that "
                "changed only rewards, pass VecNormalize(env, norm_obs=False)."
            )
    elif (
        not isinstance(model, OnPolicyAlgorithm)
        and model.num_timesteps
        and (after is None or not has_env)
    ):
        _log.warning(
            "A loaded model does not show if it had a VecNormalize. If it did: %s", _LOAD_IT
        )


def _arrays(observation: Any) -> list[Array]:
    return [*observation.values()] if isinstance(observation, dict) else [observation]
