import pytest
from never.terminal import Terminal


@pytest.fixture
def terminal(box):
    made = Terminal(box)
    yield made
    made.close()
