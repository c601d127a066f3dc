"""A user's `encoder`, as a part of a network."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from mlagents_envs.base_env import ObservationSpec
from torch import Tensor, nn

from simherd.diagnosis.evidence import KnownFailure
from simherd.networks.layers import seeded
from simherd.networks.visual_encoders import as_floats
from simherd.registries import ENCODERS
from simherd.settings.behavior import NetworkSettings

if TYPE_CHECKING:
    from simherd.networks.export import Graph

_TRIAL_ROWS = 3


@contextlib.contextmanager
def attention_as_in_training() -> Iterator[None]:
    """Without gradients, torch takes a shortcut that treats absent entities differently."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class CustomEncoder(nn.Module):
    """Builds the user's module, tries it out, and gives it what the manual promises.

    The module is in training mode only while its gradients are being computed, so that dropout and
    batch normalization leave acting, value estimates and target networks alone.
    """

    def __init__(
        self,
        sensors: Sequence[ObservationSpec],
        settings: NetworkSettings,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        assert settings.encoder
        self.plugin_name = settings.encoder
        self.size = settings.widths[0]
        self.shapes = {i: each.shape for i, each in enumerate(sensors) if 0 not in each.shape}

        def build() -> nn.Module:
            module: nn.Module = ENCODERS[self.plugin_name](
                [sensors[index] for index in self.shapes],
                self.size,
                **copy.deepcopy(settings.encoder_args),
            )
            return module

        with seeded(generator):
            self.module = build()
            self._try_out()
            self._check_all_is_saved(twin=build())

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        learns = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        if self.module.training != learns:
            self.module.train(learns)
        return self._encode(self.module, [as_floats(inputs[index]) for index in self.shapes])

    def to_onnx(self, graph: Graph, inputs: Mapping[int, str]) -> str:
        shapes = {inputs[index]: shape for index, shape in self.shapes.items()}
        (encoded,) = graph.add_traced(_WithSeparateInputs(self.module.eval()), shapes)
        return encoded

    @torch.no_grad()
    def check_finite(self, inputs: Sequence[Tensor]) -> None:
        """Raises if the module is to blame for an action that was not finite."""
        is_sound = all(each.isfinite().all() for each in self.state_dict().values())
        if is_sound and not self(inputs).isfinite().all():
            raise self._failure(
                "returned NaN or infinity for finite observations",
                "Look for a division by 0, or a logarithm or root of a negative number. Attention "
                "or a mean over entities must also work when none is present.",
            )

    def _encode(self, module: nn.Module, observations: list[Tensor]) -> Tensor:
        needed = [len(observations[0]), self.size]
        with attention_as_in_training():
            encoded = module(observations)
        if not isinstance(encoded, Tensor):
            found = f"a {type(encoded).__name__}"
        elif list(encoded.shape) != needed or encoded.dtype != torch.float32:
            found = f"{encoded.dtype} of shape {list(encoded.shape)}"
        else:
            return encoded
        raise self._failure(
            f"returned {found}, where torch.float32 of shape {needed} belongs",
            "Its forward must return one tensor of [batch, hidden_units], for any batch size. End "
            "it with a Linear layer that has hidden_units outputs.",
        )

    def _try_out(self) -> None:
        """Does once all that training will do to it. That also gives lazy layers their size."""
        inputs = [torch.rand(_TRIAL_ROWS, *shape) for shape in self.shapes.values()]
        given = [each.clone() for each in inputs]
        with torch.no_grad():
            self._encode(self.module.eval(), [*given])
            if not all(map(torch.equal, inputs, given)):
                raise self._failure(
                    "changes its inputs in place, which would spoil the stored observations",
                    "Write `x = x / 2` in place of `x /= 2`, and use no inplace=True on an input.",
                )
            self._encode(self.module, [each[:1] for each in inputs])
        for name, values in self.module.state_dict().items():
            if not (isinstance(values, Tensor) and values.isfinite().all()):
                raise self._failure(
                    f"saves {name}, which is no tensor of finite numbers",
                    "Keep what must last in tensors, with register_buffer. Use a large number "
                    "such as 1e9 in place of infinity.",
                )
        encoded = self._encode(copy.deepcopy(self.module).train(), inputs)
        if encoded.requires_grad:
            encoded.sum().backward()

    @torch.no_grad()
    def _check_all_is_saved(self, twin: nn.Module) -> None:
        """An export or a resume builds the module anew, and has only its saved state to go by."""
        inputs = [torch.rand(_TRIAL_ROWS, *shape) for shape in self.shapes.values()]
        self._encode(twin.eval(), [*inputs])  # For layers that it makes at its first call.
        twin.load_state_dict(self.module.state_dict())
        of_twin, first, second = (
            self._encode(each, [*inputs]) for each in (twin, self.module, self.module)
        )
        if torch.equal(first, second) and not torch.allclose(first, of_twin, atol=1e-5):
            raise self._failure(
                "has layers or random values that are not saved, so its exported model would "
                "differ from the one that was trained",
                "Keep layers in an nn.ModuleList or nn.ModuleDict, not in a list or dict. Keep "
                "tensors with register_buffer, or as an nn.Parameter.",
            )

    def _failure(self, what: str, fix: str) -> KnownFailure:
        return KnownFailure("plugin-error", f"Your encoder {self.plugin_name} {what}.", fix)


class _WithSeparateInputs(nn.Module):
    """Takes the sensors one by one, as torch's exporters need them."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, *observations: Tensor) -> tuple[Any]:
        return (self.encoder(list(observations)),)
