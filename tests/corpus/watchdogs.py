"""What torch leaves when its watchdog ends a job that whyhang did not start: the log, and each rank's dump.

These are from the stand-in, not from GPUs. In `tests`, `python -m corpus.watchdogs` records them again.
"""

import pickle
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from corpus.recording import anonymous
from harness import Box
from nccl.standin import HANGS, MACHINE

FOLDER = Path(__file__).with_name("standin-watchdogs")
VERSIONS = ("2.14", "2.15", "2.16")
_WITHOUT_A_WATCHDOG = ("segmenter_dp", "lone_kernel", "vocab_startup", "spawned_workers")
"""These have no collective that times out, or a launcher that never ends."""
_JOBS_AT_ONCE = 3


def record(name, version):
    with tempfile.TemporaryDirectory() as scratch:
        box = Box(Path(scratch))
        settings = {
            "STANDIN_WAIT": "sleep",
            "DIST_TIMEOUT_S": "20",
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000",
            "TORCH_FR_DUMP_TEMP_FILE": f"{scratch}/trace_",
        }
        try:
            with (box.folder / "job.log").open("wb") as log:
                box.start(*MACHINE, *HANGS[name].command(version), env=settings, stdout=log, stderr=log).wait()
        finally:
            box.close()
        save(box.folder, FOLDER / version / name)


def save(source, target):
    shutil.rmtree(target, ignore_errors=True)
    (target / "dumps").mkdir(parents=True)
    (target / "job.log").write_text(anonymous((source / "job.log").read_text(), source))
    for file in source.glob("trace_*"):
        dump = pickle.loads(file.read_bytes())
        for entry in dump.get("entries", []):
            for frame in entry.get("frames", []):
                frame["filename"] = anonymous(frame["filename"], source)
        (target / "dumps" / file.name).write_bytes(pickle.dumps(dump, protocol=2))


if __name__ == "__main__":
    names = [name for name in HANGS if name not in _WITHOUT_A_WATCHDOG]
    with ProcessPoolExecutor(_JOBS_AT_ONCE) as pool:
        recordings = [pool.submit(record, name, version) for version in VERSIONS for name in names]
        for recording in recordings:
            recording.result()
