import signal

import pytest
from harness import Box


def pytest_configure():
    """`nohup` and a script's `&` ignore these. The tests' processes would inherit that, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def box(tmp_path):
    made = Box(tmp_path)
    yield made
    made.close()
