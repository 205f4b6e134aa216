"""Stands in for a process with NCCL's RAS service, on the listening socket it inherits. It prints what it is asked."""

import itertools
import json
import socket
import sys


def json_report(all_reduces, missing=()):
    def rank(number):
        return {"rank": number, "host": "192.0.2.1", "pid": 500 + number, "cuda_dev": number, "nvml_dev": number}

    ranks = [
        rank(number) | {"status": {"init_state": 0, "async_error": 0}, "collective_counts": {"AllReduce": count}}
        for number, count in enumerate(all_reduces)
    ]
    lost = [rank(number) | {"status": {"unresponsive": True, "considered_dead": False}} for number in missing]
    size = len(ranks) + len(lost)
    communicator = {"hash": "0xab12", "secondary_hash": "0x1:0x2", "size": size, "ranks": ranks, "missing_ranks": lost}
    return json.dumps({"nccl_version": "2.29.2", "communicators": [communicator]}, indent=2)


TEXT_REPORT = """\
Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         1         4         4         4   RUNNING  MISMATCH

#0-0 (ab12) MISMATCH
  Communicator ranks have different AllReduce operation counts
  3 ranks have launched up to operation 9
  Rank 2 has launched up to operation 8 -- GPU 2 managed by process 502 on node 192.0.2.1
"""


def answer(client, mode):
    for command in client.makefile():
        print(command.strip(), flush=True)
        if mode == "another_protocol":
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n")
        elif command.startswith("CLIENT PROTOCOL"):
            client.sendall(b"SERVER PROTOCOL 2\n")
        elif "STATUS" not in command:
            client.sendall(b"ERROR: Unknown command\n" if mode == "old" and "FORMAT" in command else b"OK\n")
        elif mode != "silent":
            while mode == "endless":
                client.sendall(b" " * (1 << 20))
            client.sendall((TEXT_REPORT if mode == "old" else json_report([9, 9, 8, 9])).encode())
            return


def serve(listener, mode):
    unanswered = []
    for attempt in itertools.count():
        client = listener.accept()[0]
        if mode == "one_rank_suspended" and attempt == 0:
            unanswered.append(client)
            continue
        with client:
            answer(client, mode)


if __name__ == "__main__":
    print("ready", flush=True)
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
