"""What may be concluded from a command, from two calls that differ, from a polling loop and from an error's words."""

import pytest
from cluster.made_up import node, waiting
from msgspec.structs import replace

from whyhang.collect.source import read_snippet
from whyhang.diagnosing import diagnose
from whyhang.knowledge.pace import doing_in
from whyhang.knowledge.programs import is_a_helper
from whyhang.knowledge.reasons import reason_of
from whyhang.model import Call, Error, Frame, Process
from whyhang.model.history import pack_calls

TRACKER = "from multiprocessing.resource_tracker import main;main(7)"


@pytest.mark.parametrize(
    ("command", "is_one"),
    [
        (("/env/bin/python3", "-B", "-c", TRACKER), True),
        (("/env/lib/python3.11/site-packages/wandb/bin/wandb-core", "--port-filename", "/tmp/port"), True),
        (("python", "-m", "wandb", "service", "--pid", "7"), True),
        (("wandb-service(2-7-s-4242)",), True),
        (("/env/site-packages/torch/bin/torch_shm_manager",), True),
        (("python", "train.py", "--report_to", "wandb"), False),
        (("python", "-m", "wandb", "agent", "sweep"), False),
        (("/home/me/wandb/bin/python", "train_wandb.py"), False),
        (("python", "-c", "import wandb; train()"), False),
        (("cp", "-r", "/data/ray/dashboard/", "wandb-core"), False),
    ],
)
def test_a_helper_is_known_by_its_program(command, is_one):
    assert is_a_helper(Process(command=command)) is is_one


def in_call(rank, call, times_before):
    process = waiting(rank, 2, "a", call.op)
    history, seq = process.history, times_before + 1
    call = replace(call, stack=history.calls[0].stack)
    log = replace(history.groups[0], issued=seq, completed=seq - 1, recent=pack_calls([0] * seq))
    pending = replace(history.pending[0], call=call, seq=seq)
    return replace(process, history=replace(history, calls=(call,), groups=(log,), pending=(pending,)))


@pytest.mark.parametrize(
    ("one", "other", "times_before", "is_a_proof"),
    [
        (Call("broadcast", (128,), "uint8"), Call("broadcast", (4, 8), "float32"), 0, False),
        (Call("broadcast", (32,), "uint8"), Call("broadcast", (4, 8), "float32"), 0, True),
        (Call("all_reduce", (4,), "int32"), Call("all_reduce", (4,), "float32"), 0, False),
        (Call("all_reduce", (4,), "float16"), Call("all_reduce", (4,), "float32"), 0, True),
        (Call("all_reduce", (1,), "float32"), Call("barrier"), 0, True),
        (Call("all_reduce", (1,), "float32"), Call("barrier"), 3, False),
    ],
)
def test_calls_that_differ_are_a_proof_only_if_they_cannot_pair(one, other, times_before, is_a_proof):
    evidence = replace(node("a", [], 2), processes=(in_call(0, one, times_before), in_call(1, other, times_before)))
    assert (diagnose(evidence).verdict == "hung") is is_a_proof


@pytest.mark.parametrize(
    ("loop", "doing"),
    [
        ("while rank == 0 and not work.is_completed():\n    pause()", "collective"),
        ("while True:\n    pause()\n    if work.is_completed():\n        break", "collective"),
        ("while not os.path.exists(shard):\n    pause()", ""),
        ("for batch in loader:\n    pause()\n    if work.is_completed():\n        break", ""),
    ],
)
def test_polling_for_a_collective_is_waiting_for_the_others(tmp_path, loop, doing):
    path = tmp_path / "train.py"
    path.write_text(loop)
    snippet = read_snippet(str(path), str(path), 2)
    assert doing_in((Frame(str(path), 2, "main"),), snippet.text, [snippet]) == doing


@pytest.mark.parametrize(
    ("file", "message", "reason"),
    [
        ("/proj/train.py", "the tokenizer appears not to match the checkpoint", "died"),
        ("/env/site-packages/peft/tuners.py", "the adapter appears not to match the model", "died"),
        ("/env/site-packages/torch/distributed/utils.py", "DDP expects same model across all ranks", "model_differs"),
        ("/proj/train.py", "CUDA error: uncorrectable ECC error", "died"),
        ("/proj/train.py", "CUDA out of memory", "out_of_memory"),
    ],
)
def test_an_errors_words_count_only_from_code_that_can_know(file, message, reason):
    assert reason_of(Error("RuntimeError", message, "fatal", (Frame(file, 3, "check"),), explicit=True)) == reason
