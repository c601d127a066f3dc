"""The learner of each `trainer_type`."""

from simherd.learning.learner import Learner
from simherd.learning.poca import POCA
from simherd.learning.ppo import PPO
from simherd.learning.sac import SAC

LEARNERS: dict[str, type[Learner]] = {"ppo": PPO, "poca": POCA, "sac": SAC}
