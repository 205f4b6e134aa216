import pytest
from harness import Box


@pytest.fixture
def box(tmp_path):
    made = Box(tmp_path)
    yield made
    made.close()
