"""Keeps one rank's records as NCCL's Flight Recorder does. It feeds the simulator, the test backend and the tests."""

import json
import pickle
import threading
import time
from pathlib import Path


class Recorder:
    def __init__(self, groups, size=2000):
        """`groups` maps each name to its members' global ranks."""
        self.groups = dict(groups)
        self.size = size
        self.entries = []
        self._counts = {}
        self._status = {}
        self._earlier_groups = 0

    def begin_again(self, groups):
        """Do as `destroy_process_group` and a second `init_process_group`: the entries stay, and the names repeat."""
        self._earlier_groups += len(self.groups)
        self.groups = dict(groups)
        self._counts = {}

    def record(self, group, title, shape=(8,), *, dtype="Float", frames=(), finished=False, batched=False):
        """`title` is NCCL's: "all_reduce", "send 0->1". Members of a batch share the number that its end takes."""
        counts = self._counts.setdefault(group, {"collective_seq_id": 0, "p2p_seq_id": 0, "op_id": 0})
        is_p2p = title.startswith(("send", "recv", "coalesced"))
        counts["op_id"] += 1
        if not batched:
            counts["p2p_seq_id" if is_p2p else "collective_seq_id"] += 1
        entry = {
            "record_id": len(self.entries),
            "pg_id": self._earlier_groups + list(self.groups).index(group),
            "process_group": (group, "default_pg" if group == "0" else "undefined"),
            **counts,
            "p2p_seq_id": counts["p2p_seq_id"] + 1 if batched else counts["p2p_seq_id"],
            "is_p2p": is_p2p,
            "profiling_name": f"nccl:{title}",
            "input_sizes": [list(shape)],
            "input_dtypes": [dtype],
            "state": "scheduled",
            "retired": False,
            "timeout_ms": 600_000,
            "time_created_ns": time.time_ns(),
            "thread_id": str(threading.get_ident()),
            "thread_name": "python",
            "frames": [{"filename": file, "line": line, "name": name} for file, line, name in frames],
        }
        self.entries.append(entry)
        status = self._status.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
        status["last_enqueued_collective"] = _number(entry)
        if finished:
            self.finish(entry)
        return entry

    def finish(self, entry):
        entry.update(state="completed", retired=True)
        self._status[str(entry["pg_id"])]["last_completed_collective"] = _number(entry)

    def dump(self, entries=True, frames=True, only_active=False):
        dump = {
            "version": "2.10",
            "comm_lib_version": "2.27.3",
            "pg_config": {
                name: {"name": name, "desc": "default_pg" if name == "0" else "undefined", "ranks": str(list(ranks))}
                for name, ranks in self.groups.items()
            },
            "pg_status": {pg_id: dict(status) for pg_id, status in list(self._status.items())},
        }
        if entries:
            kept = [e for e in self.entries[-self.size :] if not (only_active and e["state"] == "completed")]
            dump["entries"] = [{key: value for key, value in e.items() if frames or key != "frames"} for e in kept]
        return dump


def _number(entry):
    return entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]


def one_rank_absent(world_size=4, absent=2):
    """Every rank finishes three all_reduces, and all but one issue a fourth."""
    dumps = {}
    for rank in range(world_size):
        recorder = Recorder({"0": range(world_size)})
        for number in range(3 if rank == absent else 4):
            recorder.record("0", "all_reduce", frames=[("/job/train.py", 12, "main")], finished=number < 3)
        dumps[rank] = recorder.dump()
    return dumps


def write_dumps(dumps, folder: Path, name="trace_{}", as_json=False):
    folder.mkdir(parents=True, exist_ok=True)
    for rank, dump in dumps.items():
        data = json.dumps(dump).encode() if as_json else pickle.dumps(dump, protocol=2)
        (folder / name.format(rank)).write_bytes(data)
    return folder
