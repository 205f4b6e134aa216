import signal

import pytest
from harness import ROOT, Box

_PASSED = pytest.StashKey()
_NEVER = ROOT / "tests" / "never"


def pytest_addoption(parser):
    parser.addoption("--record-corpus", action="store_true", help="save each job's evidence in tests/corpus/cases")
    parser.addoption("--seeds", metavar="FIRST-LAST", help="the jobs that tests/generated runs")


def pytest_configure():
    """`nohup` and a script's `&` ignore these. The tests' processes would inherit that, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    """Leaves each test that starts processes in a box to `make test-all`, unless it is in tests/never or is core."""
    for item in items:
        is_core = item.path.is_relative_to(_NEVER) or item.get_closest_marker("core")
        if "box" in item.fixturenames and not is_core:
            item.add_marker(pytest.mark.extended)


def pytest_runtest_makereport(item, call):
    if call.when == "call":
        item.stash[_PASSED] = call.excinfo is None


@pytest.fixture
def box(tmp_path, request):
    made, recorder = Box(tmp_path), None
    if request.config.getoption("--record-corpus"):
        from corpus.recording import Recorder, folder_for

        is_of_a_rest = request.node.name.startswith("test_attach_calls_it_healthy")
        recorder = Recorder(made, keeps_healthy=is_of_a_rest or request.path.parent.name in ("stragglers", "pairing"))
    yield made
    made.close()
    if recorder:
        recorder.stop()
        if request.node.stash.get(_PASSED, False):
            recorder.save(folder_for(request.node))
