import http.server
import json
import threading

import pytest
from cluster.nodes import NOTIFY, notifications
from harness import PYTHON, free_port, wait_for

SECRET = "s3cr3t-path-of-the-hook"


@pytest.fixture
def hook():
    """A web hook on loopback, and what it was sent."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"json://127.0.0.1:{server.server_port}/{SECRET}", received
        server.shutdown()


def test_a_failure_notifies_and_a_clean_end_does_not(box):
    assert box.run("true", options=NOTIFY).status == 0
    assert notifications(box) == []
    assert box.run("sh", "-c", "exit 3", options=NOTIFY).status == 3
    assert [report["verdict"] for report in notifications(box)] == ["failed"]


def test_a_url_gets_the_hang_and_its_retraction_and_stays_a_secret(box, hook):
    url, received = hook
    script = """
        import os, time
        print(os.environ)
        while not os.path.exists("go"):
            time.sleep(0.1)
    """
    environment = {"WHYHANG_NOTIFY": url, "NO_PROXY": "*", "no_proxy": "*"}
    job = box.run(PYTHON, box.write("job.py", script), url, options=("--patience", "2"), env=environment)
    job.wait_until(lambda: received, "the notification")
    saved = "".join(path.read_text() for path in box.runs.glob("*/[!.]*"))  # Dot files are mid-write.
    box.write("go", "")
    assert job.status == 0
    assert [(path, message["title"].split()[2]) for path, message in received] == [
        (f"/{SECRET}", "hung"),
        (f"/{SECRET}", "resumed"),
    ]
    assert "job.py:" in received[0][1]["message"]
    assert "job.py" in saved
    assert SECRET not in saved + job.stdout + job.stderr


def test_notifiers_that_fail_cost_a_line_each_and_nothing_else(box):
    unreachable = f"json://127.0.0.1:{free_port()}/{SECRET}"
    options = ("--notify-command", "echo no mail >&2; exit 9", "--notify", unreachable, "--notify", f"no://{SECRET}")
    job = box.run("sh", "-c", "exit 3", options=options, env={"NO_PROXY": "*", "no_proxy": "*"})
    assert (job.status, job.stdout) == (3, "")
    assert "(--notify-command) failed: status 9 (no mail)" in job.stderr
    assert "(--notify) failed" in job.stderr
    assert SECRET not in job.stderr


def test_a_notifier_that_never_ends_holds_up_neither_the_restart_nor_the_exit(box):
    script = "import os, threading\nif not os.path.exists('ran'):\n    os.mkdir('ran')\n    threading.Event().wait()\n"
    options = ("--on-hang", "restart", "--patience", "3", "--notify-command", "sleep 1000 | cat")
    job = box.run(PYTHON, box.write("job.py", script), options=options)
    assert job.status == 0
    assert job.stderr.index("No hang") < job.stderr.index("it was ended after")
    wait_for(lambda: not box.living(), "the notifier to be gone")


def test_what_is_no_url_is_refused_before_the_job_starts(box):
    job = box.run("echo", "ran", options=("--notify", "me@example.org"))
    assert (job.status, job.stdout) == (125, "")
    assert job.stderr.startswith("whyhang: --notify takes an Apprise URL")
