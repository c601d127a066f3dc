"""The scenes, by the name that `--scene` takes."""

from unity_stub.scenes.balance import Balance
from unity_stub.scenes.base import Scene
from unity_stub.scenes.corridor import Corridor
from unity_stub.scenes.harbor import Harbor
from unity_stub.scenes.probe import Probe

__all__ = ["SCENES", "Scene"]

SCENES: dict[str, type[Scene]] = {
    "balance": Balance,
    "corridor": Corridor,
    "harbor": Harbor,
    "probe": Probe,
}
