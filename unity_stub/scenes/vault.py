"""Needs lessons: enter a long code without a single mistake."""

from collections.abc import Sequence

from unity_stub.agent import Behavior
from unity_stub.scenes.quiz import Question, Quiz, clock, one_hots
from unity_stub.sensors import Vector

_KEYS = 4
_FULL_LENGTH = 10
_PRACTICE_REWARD = 0.5
_CLOCK = clock(_FULL_LENGTH)
_DIGITS = one_hots(_KEYS)


class Vault(Quiz):
    """Each decision shows one digit of a new code, to be pressed on 4 keys.

    The environment parameter `code_length` is 1 to 10, by default 10, where random play opens one
    vault in a million. A faultless code gives 1 at that length and 0.5 at any other, so practice
    never counts as solved. A mistake does not end the episode: an untrained critic that happens to
    value staying alive would teach the keys.
    Observed: the clock, which starts late for a short code; the digit as one-hot.
    """

    behaviors = (
        Behavior("Vault", sensors=(Vector("Clock", 1), Vector("Digit", _KEYS)), branches=(_KEYS,)),
    )

    def draw_questions(self) -> Sequence[Question]:
        wanted = self.academy.channels.parameter("code_length", _FULL_LENGTH)
        length = round(min(max(wanted, 1), _FULL_LENGTH))
        code = self.random.integers(_KEYS, size=length).tolist()
        return [
            Question((time, _DIGITS[digit]), digit)
            for time, digit in zip(_CLOCK[-length:], code, strict=True)
        ]

    def reward(self, correct: Sequence[bool], questions: int) -> float:
        if len(correct) < questions or not all(correct):
            return 0.0
        return 1.0 if questions == _FULL_LENGTH else _PRACTICE_REWARD
