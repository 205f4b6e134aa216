"""A finding shows where the ranks part, wherever the code lives, and gives only remedies whose premises were seen."""

import pytest
from analysis.rules.scripted import Script, evidence_of
from corpus import saved
from msgspec.structs import replace

from whyhang.diagnosing import diagnose
from whyhang.model import Exit, Frame

INSTALLED = "/env/site-packages/coach/trainer.py"
CHECKOUT = "/src/coach/coach/trainer.py"
COACH = """
    class Trainer:
        def train(metrics_of):
            for step in range(8):
                Trainer.prepare(step, metrics_of, is_training=True)
                backward()

        def prepare(step, metrics_of, is_training):
            if is_training:
                Trainer.score(metrics_of(step))

        def score(metrics):
            broadcast()
            for name in sorted(metrics):
                all_gather()
"""
LOOP_LINE = 14
TORCHMETRICS = {
    "/env/site-packages/torchmetrics/metric.py": """
        def compute(states=1):
            sync(states)

        def sync(states):
            barrier()
            for state in range(states):
                all_gather()
    """
}
LIGHTNING = {
    "/env/site-packages/lightning/pytorch/loops/fit_loop.py": """
        def fit(hook):
            for epoch in range(2):
                backward()
                on_train_epoch_end()
                hook()
                reduce_logged()
    """,
    "/env/site-packages/lightning/pytorch/callbacks/progress/tqdm_progress.py": """
        def on_train_epoch_end(disable=rank > 0):
            if not disable:
                reduce_logged()
    """,
    "/env/site-packages/lightning/pytorch/trainer/result.py": """
        def reduce_logged():
            all_reduce()
    """,
}


@pytest.fixture
def finding_of(tmp_path):
    def find(source, ranks=2, **settings):
        return diagnose(evidence_of(Script(source=source, ranks=ranks, **settings), tmp_path)).findings[0]

    return find


def text_of(finding):
    return "\n".join([finding.summary, *finding.evidence, *finding.next_steps])


def advice_of(finding):
    return "\n".join(finding.next_steps)


@pytest.mark.parametrize("file", [INSTALLED, CHECKOUT])
@pytest.mark.parametrize(
    ("usual", "odd", "counts"),
    [
        ("a", "", "had 0 iterations on rank 1, and 1 so far on rank 0"),
        ("ab", "a", "had 1 iteration on rank 1, and 2 so far on rank 0"),
        ("abc", "abcd", "had 3 iterations on rank 0, and 4 so far on rank 1"),
    ],
)
def test_a_loop_in_a_library_is_the_guard_and_a_branch_that_all_took_is_not(finding_of, file, usual, odd, counts):
    source = f"Trainer.train(lambda step: {odd!r} if (rank, step) == (1, 5) else {usual!r})"
    finding = finding_of(source, packages={file: COACH})
    assert (finding.cause, finding.culprit_ranks) == ("collective_mismatch", (1,))
    assert f"`for name in sorted(metrics):` at trainer.py:{LOOP_LINE}" in finding.summary
    assert counts in finding.summary
    assert "is_training:" not in text_of(finding)
    assert "batches" not in text_of(finding)
    if file == INSTALLED:
        assert (finding.in_library.package, finding.in_library.frame.line) == ("coach", LOOP_LINE)
        assert finding.went_wrong_at.place == "train.py:1"
    else:
        assert finding.went_wrong_at.place == f"trainer.py:{LOOP_LINE}"


def test_a_loop_is_counted_where_its_calls_paired_wrongly(finding_of):
    finding = finding_of("""
        for step in range(9):
            backward()
            for name in "abcd" if (rank, step) == (1, 5) else "abc":
                all_reduce()
            all_reduce()
            all_reduce()
    """)
    assert finding.culprit_ranks == (1,)
    assert "had 3 iterations on rank 0, and 4 on rank 1" in finding.summary


def test_a_branch_around_the_last_shared_call_is_named_if_that_was_in_an_earlier_iteration(finding_of):
    finding = finding_of("""
        for step in range(9):
            has_boxes = (rank, step) != (1, 5)
            if has_boxes:
                all_reduce()
                all_gather()
        barrier()
    """)
    assert "`if has_boxes:`" in advice_of(finding)


def test_a_branch_whose_condition_is_the_last_shared_call_is_named(finding_of):
    finding = finding_of("""
        for step in range(9):
            is_odd = (rank, step) == (1, 5)
            if broadcast() or is_odd:
                all_gather()
            backward()
    """)
    assert "`if broadcast() or is_odd:`" in advice_of(finding)


def test_calls_that_paired_from_two_places_do_not_show_how_far_a_rank_has_come(finding_of):
    source = """
        for step in range(8):
            has_boxes = rank > 0
            if has_boxes:
                all_reduce()
                barrier()
            all_reduce()
            all_reduce()
    """
    assert "`if has_boxes:`" in advice_of(finding_of(source, ranks=3))


def test_a_test_of_the_rank_in_a_library_names_the_culprit(finding_of):
    library = """
        def train():
            backward()
            if rank == 0:
                all_gather()
            barrier()
    """
    finding = finding_of("train()", packages={INSTALLED: library})
    assert finding.culprit_ranks == (0,)
    assert finding.went_wrong_at.place == "train.py:1"
    assert finding.in_library.text.strip() == "all_gather()"
    assert "`if rank == 0:` at trainer.py:4 of coach" in advice_of(finding)


def test_a_rank_that_has_not_come_to_a_call_is_not_told_to_make_it(finding_of):
    source = """
        MODE = "train"
        def on_train_epoch_end_of_the_module():
            if MODE == "train":
                compute()
        on_train_epoch_end_of_the_module.__code__ = on_train_epoch_end_of_the_module.__code__.replace(
            co_name="on_train_epoch_end"
        )
        fit(on_train_epoch_end_of_the_module)
    """
    finding = finding_of(source, packages=LIGHTNING | TORCHMETRICS)
    assert finding.culprit_ranks == (0,)
    assert finding.in_library.frame.place == "tqdm_progress.py:4"
    assert "progress bar" in finding.summary
    assert "rank 0 went to fit_loop.py:5 fit `on_train_epoch_end()`" in text_of(finding)
    assert "rank 1 went to fit_loop.py:6 fit `hook()`" in text_of(finding)
    assert "`compute` on every rank" not in advice_of(finding)
    assert "MODE" not in advice_of(finding)


def test_a_rank_that_did_not_call_a_framework_is_told_to_and_what_the_other_way_changes(finding_of):
    source = """
        for epoch in range(3):
            backward()
            if rank == 0:
                compute()
    """
    advice = advice_of(finding_of(source, packages=TORCHMETRICS))
    assert "call `compute` on every rank" in advice
    assert "only that rank's data" in advice


def test_ranks_that_all_called_a_framework_are_not_told_to_call_it(finding_of):
    source = """
        for epoch in range(6):
            backward()
            compute(states=0 if (rank, epoch) == (1, 4) else 1)
    """
    finding = finding_of(source, packages=TORCHMETRICS)
    assert finding.in_library.package == "torchmetrics"
    assert "had 0 iterations on rank 1" in finding.summary
    assert "`compute` on every rank" not in advice_of(finding)


@pytest.mark.parametrize("callers", ["rank == 0", "rank != 0"])
def test_a_frameworks_advice_does_not_depend_on_which_side_is_the_culprit(finding_of, callers):
    ddp = {"/env/site-packages/torch/nn/parallel/distributed.py": "def _sync_buffers(): broadcast()"}
    source = f"""
        backward()
        if {callers}:
            _sync_buffers()
        barrier()
    """
    finding = finding_of(source, ranks=3, packages=ddp)
    assert finding.culprit_ranks == (0,)
    assert "`model.module`" in advice_of(finding)


UNEVEN = """
    for batch in {items}(5 if rank == 1 else 7):
        {call}()
    barrier()
"""


def test_unequal_batches_are_shown_with_what_the_remedy_changes(finding_of):
    finding = finding_of(UNEVEN.format(items="loader", call="backward"))
    assert "Rank 1 has read 5 batches in all, and rank 0 has read 6" in finding.summary
    assert "same number of batches" in advice_of(finding)
    assert "repeats samples" in advice_of(finding)
    assert "join()" in advice_of(finding)


def test_join_is_advised_only_where_the_loops_calls_are_ddps(finding_of):
    assert "join()" not in advice_of(finding_of(UNEVEN.format(items="loader", call="all_gather")))


@pytest.mark.parametrize("seen_by", ["run", "stacks"])
def test_batches_are_not_blamed_where_none_were_counted(finding_of, seen_by):
    finding = finding_of(UNEVEN.format(items="range", call="all_reduce"), ranks=3, seen_by=seen_by)
    assert "same number of batches" not in advice_of(finding)
    assert ("had 5 iterations on rank 1" in finding.summary) is (seen_by == "run")


def test_only_a_break_can_end_a_loop_of_fixed_length_early(finding_of):
    finding = finding_of("""
        for epoch in range(8):
            all_reduce()
            has_converged = (rank, epoch) == (1, 4)
            if has_converged:
                break
        barrier()
    """)
    assert finding.next_steps == (
        "Ranks must leave the loop together: agree on `if has_converged:` at line 5 with an all_reduce of a flag.",
    )


def test_a_loop_of_fixed_length_is_not_said_to_need_one(finding_of):
    finding = finding_of("""
        for layer in range(2):
            for shard in range(2 - rank):
                all_reduce()
        barrier()
    """)
    assert "equally often" not in advice_of(finding)


@pytest.mark.parametrize(("call", "pads"), [("all_gather", True), ("all_reduce", False)])
def test_padding_is_advised_only_where_it_can_be_cut_off_again(finding_of, call, pads):
    assert ("pad" in advice_of(finding_of(f"{call}(size=8 + rank)"))) is pads


def test_with_no_premise_the_finding_says_what_differs_and_stops(finding_of):
    finding = finding_of("""
        def gather():
            all_gather()

        def reduce():
            all_reduce()

        [gather, reduce][rank]()
    """)
    assert len(finding.next_steps) == 1
    assert "train.py:3" in advice_of(finding)
    assert "train.py:6" in advice_of(finding)


def test_stacks_alone_show_where_ranks_in_one_operation_part(finding_of):
    library = """
        def train():
            if rank == 0:
                all_gather(size=4)
            all_gather()
    """
    finding = finding_of("train()", packages={INSTALLED: library}, seen_by="stacks")
    assert finding.culprit_ranks == ()
    assert "in coach: rank 0 went to trainer.py:4 train `all_gather(size=4)`" in text_of(finding)
    assert "in coach: rank 1 went to trainer.py:5 train `all_gather()`" in text_of(finding)


@pytest.mark.parametrize(("batches", "advises_batches"), [(5, True), (6, False)])
def test_a_rank_that_has_finished_is_given_more_batches_only_if_it_had_fewer(tmp_path, batches, advises_batches):
    evidence = evidence_of(Script(source=UNEVEN.format(items="loader", call="all_reduce"), ranks=2), tmp_path)
    waiter, other = evidence.processes
    gone = replace(other, state="exited", exit=Exit(0), finished=True, threads=(), history=None, batches=batches)
    finding = diagnose(replace(evidence, processes=(waiter, gone))).findings[0]
    assert (finding.cause, finding.culprit_ranks, finding.went_wrong_at.line) == ("uneven_work", (1,), 2)
    assert ("same number of batches" in advice_of(finding)) is advises_batches


def test_a_rank_that_is_stuck_in_a_library_is_shown_where_it_left_the_others(tmp_path):
    library = """
        def train():
            broadcast()
            if rank == 0:
                barrier()
            all_reduce()
    """
    evidence = evidence_of(Script(source="train()", ranks=3, packages={INSTALLED: library}, seen_by="stacks"), tmp_path)
    first, *rest = evidence.processes
    in_a_queue = (
        Frame("/usr/lib/python3.12/threading.py", 355, "wait"),
        Frame("/usr/lib/python3.12/queue.py", 171, "get"),
    )
    stuck = replace(first, threads=(replace(first.trainer, stack=in_a_queue + first.trainer.stack[1:]),))
    finding = diagnose(replace(evidence, processes=(stuck, *rest))).findings[0]
    assert finding.culprit_ranks == (0,)
    assert "in coach: rank 0 went to trainer.py:5" in text_of(finding)
    assert "in coach: ranks 1,2 went to trainer.py:6" in text_of(finding)


def test_an_order_of_locks_is_not_advised_where_no_holder_is_seen():
    evidence = saved.evidence_of("cases/twins/the_hang_is_named-crossed_locks")
    processes = tuple(
        replace(
            process, forked=False, threads=tuple(replace(thread, holds=()) for thread in process.threads if thread.main)
        )
        for process in evidence.processes
    )
    advice = advice_of(diagnose(replace(evidence, processes=processes)).findings[0])
    assert "No thread is seen to hold this lock" in advice
    assert "one order" not in advice
