import signal

import pytest
from harness import Box

_PASSED = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--record-corpus", action="store_true", help="save each job's evidence in tests/corpus/cases")
    parser.addoption("--seeds", metavar="FIRST-LAST", help="the jobs that tests/generated runs")


def pytest_configure():
    """`nohup` and a script's `&` ignore these. The tests' processes would inherit that, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_runtest_makereport(item, call):
    if call.when == "call":
        item.stash[_PASSED] = call.excinfo is None


@pytest.fixture
def box(tmp_path, request):
    made, recorder = Box(tmp_path), None
    if request.config.getoption("--record-corpus"):
        from corpus.recording import Recorder, folder_for

        recorder = Recorder(made)
    yield made
    made.close()
    if recorder:
        recorder.stop()
        if request.node.stash.get(_PASSED, False):
            recorder.save(folder_for(request.node))
