"""From outside, a rank that is not on this node has exited only if the ranks must all be here."""

from types import SimpleNamespace

import psutil
import pytest
from harness import PYTHON

from whyhang.collect import procfs
from whyhang.collect.observe import Observation
from whyhang.collect.ranks import label_ranks, vanished_ranks
from whyhang.collect.stacks import dump_stacks
from whyhang.model import Process

WAITS = """
    import signal, sys

    def train(init_method):
        print("up")
        signal.pause()

    train(sys.argv[1])
"""


@pytest.mark.parametrize(("folder", "exited"), [("disk", [1, 3]), ("nfs", []), ("disk/link", [])])
@pytest.mark.parametrize("others", [{}, {"MASTER_ADDR": "localhost"}])
def test_a_file_is_local_only_on_a_local_disk(box, monkeypatch, folder, exited, others):
    """The process and its stack are real. The table of mounts is made up."""
    mounts = [("/", "ext4"), (str(box.folder / "nfs"), "tmpfs"), (str(box.folder / "nfs"), "nfs4")]
    monkeypatch.setattr(
        psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint=m, fstype=t) for m, t in mounts]
    )
    (box.folder / "disk").mkdir()
    (box.folder / "disk" / "link").symlink_to(box.folder / "nfs")
    seen = []
    for rank in ("0", "2"):
        job = box.start(PYTHON, box.write("job.py", WAITS), f"file://{box.folder / folder}/meet")
        job.wait_for_text("up")
        dump = dump_stacks(job.pid, [job.pid])
        process = Process(pid=job.pid, python=True, threads=dump.threads)
        environment = {"RANK": rank, "WORLD_SIZE": "4"} | others
        seen.append(Observation(process, procfs.stat(job.pid), environment, dump=dump, communicates=True))
    label_ranks(seen)
    assert [one.process.rank for one in seen] == [0, 2]
    assert [process.rank for process in vanished_ranks(seen)] == exited
