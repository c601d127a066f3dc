"""The scenes, by the name that `--scene` takes."""

from unity_stub.academy import Scene
from unity_stub.scenes.balance import Balance
from unity_stub.scenes.corridor import Corridor
from unity_stub.scenes.crowd import Crowd
from unity_stub.scenes.duel import Duel
from unity_stub.scenes.errand import Errand
from unity_stub.scenes.fetch import Fetch
from unity_stub.scenes.harbor import Harbor
from unity_stub.scenes.load import Load
from unity_stub.scenes.maze import Maze
from unity_stub.scenes.picture import Picture
from unity_stub.scenes.probe import Probe
from unity_stub.scenes.push import Push
from unity_stub.scenes.recall import Recall
from unity_stub.scenes.rescue import Rescue
from unity_stub.scenes.vault import Vault

__all__ = ["SCENES", "Scene"]

SCENES: dict[str, type[Scene]] = {
    "balance": Balance,
    "corridor": Corridor,
    "harbor": Harbor,
    "probe": Probe,
    "recall": Recall,
    "crowd": Crowd,
    "picture": Picture,
    "errand": Errand,
    "vault": Vault,
    "rescue": Rescue,
    "duel": Duel,
    "maze": Maze,
    "push": Push,
    "fetch": Fetch,
    "load": Load,
}
