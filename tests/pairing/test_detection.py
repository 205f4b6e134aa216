"""Calls that pair with each other's get a warning that names the rank and the line. Legal pairs get none."""

import re

import pytest
from harness import marked_lines
from msgspec.structs import replace
from pairing.programs import evidence_of, write_program

from whyhang.diagnosing import diagnose
from whyhang.model import InputError
from whyhang.model.storage import decode, encode

# Rank 1 is at fault in each. The text is what the warning must say.
WRONG = {
    "skipped": ("skipped the all_reduce at job.py:17, which .* made at step 21.*Move it out of `if not", """
        for step in range(40):
            train()
            if not (rank == 1 and step == 20):
                mean()  # <-
    """),
    "made_up_for_at_once": ("skipped", """
        for step in range(40):
            train()
            if step != (20 if rank == 1 else 21):
                mean()  # <-
    """),
    "in_the_first_steps": ("skipped", """
        for step in range(40):
            train()
            if not (rank == 1 and step == 2):
                mean()  # <-
    """),
    "often_and_from_the_second_step": ("skipped", """
        for step in range(40):
            train()
            if step % 4 != (1 if rank == 1 else 3):
                mean()  # <-
    """),
    "jumped_over": ("skipped.*jumps over it", """
        for step in range(40):
            train()
            if rank == 1 and step == 20:
                continue
            mean()  # <-
    """),
    "with_no_optimizer": ("skipped", """
        for step in range(40):
            other_mean()
            if not (rank == 1 and step == 20):
                mean()  # <-
    """),
    "guarded_in_a_helper": ("skipped", """
        def mask_loss(is_empty):
            if not is_empty:
                mean()  # <-
        for step in range(40):
            train()
            mask_loss(rank == 1 and step == 20)
    """),
    "added": ("once more", """
        for step in range(40):
            train()
            if rank == 1 and step == 20:
                other_mean()  # <-
            mean()
    """),
    "retried": ("once more", """
        for step in range(40):
            train()
            for attempt in range(1 + (rank == 1 and step == 20)):
                mean()  # <-
    """),
    "logged_out_of_turn": ("once more", """
        for step in range(100):
            train()
            if step % 10 == 0 or (rank == 1 and step == 54):
                mean()  # <-
    """),
    "rare_call_skipped": ("skipped", """
        for step in range(100):
            train()
            if step % 10 == 0 and not (rank == 1 and step == 50):
                mean()  # <-
    """),
    "whole_step_skipped": ("skipped.*between steps 41 and 50.*jumps over it", """
        for step in range(100):
            if rank == 1 and step == 44:
                continue
            train()  # <-
            if step % 10 == 0:
                mean()
    """),
    "one_of_many_gradients": ("skipped", """
        for step in range(40):
            for parameter in range(30):
                if not (rank == 1 and step == 20 and parameter == 7):
                    all_reduce()  # <-
            optimize()
            mean()
    """),
    "among_legal_arms": ("skipped", """
        for step in range(60):
            train()
            if rank == 0:
                all_reduce()
            else:
                all_reduce()
            if not (rank == 1 and step == 30):
                mean()  # <-
    """),
    "with_no_pattern": ("skipped", """
        for step in range(90):
            train()
            if shared.random() < 0.5:
                other_mean()
            if not (rank == 1 and step == 40):
                mean()  # <-
            all_reduce()
    """),
    "made_up_for_by_another_call": ("skipped.*`if not has_boxes:`", """
        for step in range(40):
            train()
            has_boxes = step in (3, 4, 11) or (rank == 1 and step == 20)
            if not has_boxes:
                mean()  # <-
            other_mean()
            if has_boxes:
                mean()
    """),
    "in_a_loop_that_rank_0_runs_under_a_profiler": ("skipped.*`if not", """
        def loop():
            for step in range(40):
                train()
                if not (rank == 1 and step == 20):
                    mean()  # <-
        if rank == 0:
            loop()
        else:
            loop()
    """),
    "through_a_helper_that_tests_the_launch": ("skipped.*`if not", """
        def mean_if_distributed(world_size):
            if world_size == 1:
                return
            all_reduce()
        for step in range(40):
            train()
            if not (rank == 1 and step == 20):
                mean_if_distributed(world)  # <-
    """),
    "beside_a_call_that_tests_the_launch": ("skipped.*`if not", """
        world_size = world
        for step in range(40):
            if world_size > 1:
                train()
            if not (rank == 1 and step == 20):
                mean()  # <-
    """),
    "under_a_test_of_the_step_alone": ("skipped.*Look for a condition", """
        for step in range(100):
            train()
            if step % 10 == 0:
                (rank, step) == (1, 50) or mean()  # <-
    """),
    "made_again_by_a_handler": ("once more", """
        for step in range(40):
            train()
            try:
                mean()
                1 / (rank != 1 or step != 20)
            except ZeroDivisionError:
                mean()  # <-
    """),
    "one_evaluation_batch_fewer": ("skipped.*this loop", """
        for epoch in range(12):
            for step in range(20):
                train()
            for batch in range(5 - (rank == 1 and epoch == 6)):
                mean()  # <-
            other_mean()
    """),
    "reordered": ("later in the order", """
        def loss():
            mean()  # <-
        for step in range(40):
            train()
            for report in (other_mean, loss) if rank == 1 and step == 20 else (loss, other_mean):
                report()
    """),
}  # fmt: skip

LEGAL = {
    "arms_by_rank": """
        for step in range(40):
            train()
            if rank == 0:
                mean()
            else:
                mean()
    """,
    "arms_that_all_took_together_at_first": """
        for step in range(200):
            if (step + rank * (step > 40)) % 2:
                mean()
            else:
                other_mean()
    """,
    "arms_of_which_one_makes_no_step": """
        for step in range(200):
            if (step + 3 * rank * (step > 50)) % 10 == 0:
                mean()
                continue
            train()
    """,
    "a_handler_that_takes_part": """
        for step in range(200):
            try:
                1 / ((step + rank * (step > 50)) % 4)
                train()
            except ZeroDivisionError:
                mean()
    """,
    "tasks_in_turn_that_fall_out_of_phase": """
        for step in range(200):
            (mean, other_mean)[(step + rank * (step > 40)) % 2]()
            optimize()
    """,
    "cases_of_a_match": """
        for step in range(200):
            match (step + rank * (step > 40)) % 2:
                case 0:
                    mean()
                case 1:
                    other_mean()
    """,
    "cases_by_chance_of_which_one_has_a_test": """
        def mean_if_distributed():
            if world > 1:
                mean()
        for step in range(300):
            match (shared if step < 40 else own).random() < 0.2:
                case True:
                    mean_if_distributed()
                case False:
                    other_mean()
            optimize()
    """,
    "two_tests_that_exclude_each_other": """
        for step in range(200):
            odd = (step + rank * (step > 40)) % 2
            if odd:
                mean()
            if not odd:
                other_mean()
    """,
    "tasks_by_chance_after_a_warm_up": """
        for step in range(600):
            for micro_batch in range(4):
                dice = shared if step < 100 else own
                (mean, other_mean)[dice.random() < 0.2]()
            optimize()
    """,
    "a_shadow_for_short_shards": """
        for epoch in range(60):
            length = 10 if epoch < 5 else own.randrange(8, 12)
            for batch in range(length):
                train()
            for padding in range(12 - length):
                mean()
    """,
    "a_shadow_for_shards_that_are_short_by_chance": """
        for epoch in range(120):
            other_mean()
            length = 4 - ((shared if epoch < 40 else own).random() < 0.2)
            for batch in range(length):
                train()
            for padding in range(4 - length):
                mean()
    """,
    "a_shadow_that_a_helper_makes_room_for": """
        def train_unless(is_empty):
            if not is_empty:
                train()
        for step in range(120):
            is_empty = (step + rank * (step > 40)) % 4 == 0
            if is_empty:
                mean()
            train_unless(is_empty)
    """,
    "a_shadow_in_one_epoch": """
        for epoch in range(12):
            length = 30 - (rank == 1 and epoch == 6)
            for batch in range(length):
                train()
            for until_all_are_done in range(31 - length):
                mean()
    """,
    "a_shadow_in_the_head_of_a_loop": """
        def has_more(left):
            mean()
            return left
        for epoch in range(60):
            length = 4 - (epoch > 4 and rank == epoch % world)
            for batch in range(length):
                train()
            left = 5 - length
            while has_more(left := left - 1):
                pass
    """,
    "a_shadow_for_one_empty_batch": """
        for step in range(100):
            has_labels = step % 10 != 0 and not (rank == 1 and step == 44)
            is_empty = not has_labels
            if has_labels:
                train()
            if is_empty:
                mean()
    """,
    "opposite_tests_of_which_one_makes_no_step": """
        for step in range(200):
            is_mine = (step + rank * (step > 40)) % 2
            if is_mine:
                train()
            if not is_mine:
                mean()
    """,
    "a_handler_beside_the_else_of_its_try": """
        for step in range(200):
            try:
                1 / ((step + rank * (step > 50)) % 4)
            except ZeroDivisionError:
                mean()
            else:
                train()
    """,
    "a_handler_that_stands_in_for_a_helper": """
        def train_unless(has_failed):
            if not has_failed:
                train()
        for step in range(200):
            has_failed = (step + rank * (step > 50)) % 4 == 0
            try:
                1 / (not has_failed)
            except ZeroDivisionError:
                mean()
            train_unless(has_failed)
    """,
    "a_handler_that_repeats_a_line_in_place_of_the_else": """
        for step in range(200):
            try:
                mean()
                1 / ((step + rank * (step > 50)) % 4)
            except ZeroDivisionError:
                mean()
            else:
                train()
    """,
    "accumulation_of_uneven_length": """
        for step in range(100):
            for micro_batch in range(own.randrange(1, 5)):
                pass
            train()
            if step % 7 == 0:
                mean()
    """,
    "a_step_that_one_rank_leaves_out": """
        for step in range(100):
            other_mean()
            if own.random() < 0.9:
                optimize()
            mean()
    """,
    "phases_that_each_rank_changes_by_itself": """
        def iteration():
            train()
            mean()
        for cycle in range(20):
            warm = 5 if cycle < 5 else own.randrange(3, 8)
            for step in range(warm):
                iteration()
            for step in range(10 - warm):
                iteration()
    """,
    "a_call_that_one_rank_makes_from_compiled_code": """
        for step in range(40):
            train()
            if rank == 1 and step == 20:
                compiled_all_reduce()
            else:
                mean()
    """,
    "local_steps_and_tasks_that_fall_out_of_phase": """
        for turn in range(200):
            for step in range(own.randrange(1, 9)):
                optimize()
            (mean, other_mean)[(turn + rank * (turn > 40)) % 2]()
    """,
    "barriers_by_which_one_rank_runs_ahead": """
        for step in range(40):
            barrier()
            optimize()
            if not (rank == 1 and step == 20):
                barrier()
    """,
    "sizes_that_would_hang": """
        for step in range(40):
            train()
            if not (rank == 1 and step == 20):
                mean(5)
    """,
}


@pytest.mark.parametrize("world", [2, 5])
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_pairing_is_put_on_its_rank_and_line(tmp_path, name, world):
    says, body = WRONG[name]
    program = write_program(tmp_path, body)
    diagnosis = diagnose(decode(encode(evidence_of(program, world)), "evidence"))
    (warning,) = diagnosis.warnings
    text = " ".join([warning.summary, *warning.next_steps])
    assert (diagnosis.verdict, warning.cause, warning.culprit_ranks) == ("healthy", "collective_mismatch", (1,)), text
    assert [warning.went_wrong_at.line] == marked_lines(program), text
    assert re.search(says, text), text
    assert "results since then are wrong" in warning.summary


@pytest.mark.parametrize("world", [2, 3, 8])
@pytest.mark.parametrize("name", LEGAL)
def test_legal_pairs_get_no_warning(tmp_path, name, world):
    assert diagnose(evidence_of(write_program(tmp_path, LEGAL[name]), world)).warnings == ()


def test_most_ranks_can_be_the_ones_that_left_the_pattern(tmp_path):
    program = write_program(tmp_path, WRONG["skipped"][1].replace("rank == 1", "rank > 0"))
    (warning,) = diagnose(evidence_of(program, 3)).warnings
    assert warning.culprit_ranks == (1, 2)


def test_of_two_ranks_without_a_pattern_neither_is_blamed(tmp_path):
    body = """
        for step in range(90):
            train()
            is_due = step in (1, 2, 5, 11, 12, 20, 24, 33, 37, 39, 40) or (step > 40 and shared.random() < 0.5)
            if is_due and not (rank == 1 and step == 40):
                mean()
    """
    (warning,) = diagnose(evidence_of(write_program(tmp_path, body))).warnings
    assert warning.culprit_ranks == ()
    assert "does not show which side" in warning.summary


def test_a_rank_whose_epoch_is_short_has_not_added_the_call_after_it(tmp_path):
    body = """
        for epoch in range(12):
            for step in range(50 - (rank == 1 and epoch == 2)):
                train()  # <-
            mean()
    """
    program = write_program(tmp_path, body)
    (warning,) = diagnose(evidence_of(program, 3)).warnings
    assert warning.summary.startswith("Rank 1 skipped")
    assert [warning.went_wrong_at.line] == marked_lines(program)


def test_a_window_that_names_a_missing_call_is_damaged(tmp_path):
    evidence = evidence_of(write_program(tmp_path, WRONG["skipped"][1]))
    with pytest.raises(InputError, match="damaged"):
        decode(encode(evidence).replace(b'"calls":[0,1,', b'"calls":[0,9,'), "evidence")


@pytest.mark.parametrize("name", ["arms_of_which_one_makes_no_step", "a_handler_that_takes_part"])
def test_arms_get_no_warning_once_their_file_has_been_edited(tmp_path, name):
    evidence = evidence_of(write_program(tmp_path, LEGAL[name]))
    assert diagnose(replace(evidence, snippets=())).warnings == ()


def test_the_source_is_not_needed_where_the_steps_show_the_shift(tmp_path):
    evidence = evidence_of(write_program(tmp_path, WRONG["skipped"][1]))
    (warning,) = diagnose(replace(evidence, snippets=())).warnings
    assert warning.culprit_ranks == (1,)
    assert "`if`" not in " ".join(warning.next_steps)
