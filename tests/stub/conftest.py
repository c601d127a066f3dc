from contextlib import ExitStack, closing
from itertools import count

import pytest

from tests.stub.harness import Stub, Trainer


@pytest.fixture
def trainer():
    with closing(Trainer()) as server:
        yield server


@pytest.fixture
def launch(tmp_path, trainer):
    """Starts stubs that dial `trainer`, as players or as Editors, and ends them afterwards."""
    numbers = count()

    def start(*arguments):
        ports = ["--mlagents-port", trainer.port, "--editor-port", trainer.port]
        stub = Stub(tmp_path / f"stub-{next(numbers)}", [*ports, *arguments])
        return stubs.enter_context(closing(stub))

    with ExitStack() as stubs:
        yield start
