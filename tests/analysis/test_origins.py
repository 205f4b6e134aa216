"""The branch at which the ranks first parted is named, and one that is harmless never takes the guard's place.

In each script, an arrow marks the line that the finding must give. `odd(n)` is true on rank 1 at step n.
"""

import textwrap

import pytest
from analysis.rules.scripted import Script, evidence_of
from msgspec.structs import replace

from whyhang.cluster.merge import merge
from whyhang.cluster.trimming_firsts import with_fewer_firsts
from whyhang.diagnosing import diagnose
from whyhang.model.storage import decode, encode

JOB = """\
import types
state = types.SimpleNamespace(flag=False, count=0, scale=1)
now = types.SimpleNamespace(step=0)
def odd(step):
    return (rank, now.step) == (1, step)
{definitions}
def main():
    items, total = [1, 2], 0
    for step in range(60):
        now.step = step
        backward()
        optimizer_step()
{loop}
    barrier()
main()
"""
GUARD = "if step == 40 and state.flag:\n    all_gather()\n"
CALLBACK = """
    def on_step_end():
        if odd(10):
            state.flag = True  # <-
"""


def evidence_for(folder, *loop, definitions="", **settings):
    body = textwrap.indent("".join(textwrap.dedent(piece) for piece in loop), " " * 8)
    source = JOB.format(definitions=textwrap.dedent(definitions), loop=body)
    script = Script(source=source, ranks=3, records_branches=True, **settings)
    marked = [number for number, line in enumerate(source.splitlines(), 1) if "# <-" in line]
    return evidence_of(script, folder), marked


def finding_for(folder, *loop, **settings):
    evidence, marked = evidence_for(folder, *loop, **settings)
    finding = diagnose(evidence).findings[0]
    assert [finding.went_wrong_at.line] == marked, finding
    assert finding.culprit_ranks == (1,)
    return finding


def test_the_finding_has_the_line_step_and_rank_and_then_the_guard_and_the_call(tmp_path):
    finding = finding_for(tmp_path, "on_step_end()\n", GUARD, definitions=CALLBACK)
    assert "at step 11: `if odd(10):` at train.py:8 went a new way on rank 1 alone" in finding.summary
    assert "`if step == 40 and state.flag:`" in finding.evidence[0]
    assert "differently at step 41" in finding.evidence[0]
    assert any("waits in all_gather" in line for line in finding.evidence)
    assert [number for number, _ in finding.source] == [8, 9]
    (advice,) = finding.next_steps
    assert "`if odd(10):` at line 8" in advice


ORIGINS = {
    "through a second flag": """
        if odd(10):
            state.count = 1  # <-
        if step == 30 and state.count:
            state.flag = True
    """,
    "after a harmless branch that counts": """
        if odd(4):
            state.count += 1
        if state.count > 5:
            state.flag = True
        if odd(10):
            state.flag = True  # <-
    """,
    "inside a branch that one rank took earlier": """
        if odd(4) + odd(10):
            total += 1
            if step > 7:
                state.flag = True  # <-
    """,
    "at a branch that runs once": """
        if step == 10:
            if odd(10):
                state.flag = True  # <-
    """,
    "that the others took later, together": """
        if step + (rank == 1) >= 11 and not state.count:
            state.count = step  # <-
        state.flag = state.count == 10
    """,
    "that gave a dictionary one more key": """
        state.totals = getattr(state, "totals", {})
        if odd(10):
            state.totals["spikes"] = 1  # <-
        state.flag = len(state.totals) > 0
    """,
    "through another name for a list": """
        queue = items
        if odd(10):
            queue.pop()  # <-
        state.flag = len(items) < 2
    """,
}


@pytest.mark.parametrize("name", ORIGINS)
def test_an_earlier_branch_is_where_it_went_wrong(name, tmp_path):
    finding_for(tmp_path, ORIGINS[name], GUARD)


def test_a_list_that_lost_an_item_explains_a_loop_and_a_size(tmp_path):
    loses = "if odd(10):\n    items.pop()  # <-\n"
    finding_for(tmp_path, loses, "if step == 40:\n    for item in items:\n        all_gather()\n")
    (tmp_path / "size").mkdir()
    finding_for(tmp_path / "size", loses, "if step == 40:\n    all_reduce(size=len(items))\n")


def test_a_guard_may_ask_for_the_length_of_the_users_own_container_or_for_the_time(tmp_path):
    definitions = """
        import time
        class Miner:
            hard = []
            def offer(self, sample):
                if odd(10):
                    self.hard = [sample]  # <-
            def __len__(self):
                return len(self.hard)
        miner = Miner()
    """
    guard = "if step == 40 and len(miner) or time.time() < 0:\n    all_gather()\n"
    finding_for(tmp_path, "miner.offer(step)\n", guard, definitions=definitions)


def test_at_most_three_lines_are_offered_in_order(tmp_path):
    later = [f"if odd({step}):\n    state.flag = {step}\n" for step in (30, 20, 15, 25)]
    finding = finding_for(tmp_path, *later, "on_step_end()\n", GUARD, definitions=CALLBACK)
    (line,) = (line for line in finding.evidence if "likeliest of 3" in line)
    assert line.index("odd(15)") < line.index("odd(20)")
    assert "odd(25)" not in line


GUARDS_AT_FAULT = {
    "a branch once adjusted the loss that the guard tests": """
        value = abs(step - 40).bit_length() + abs(rank - 1)
        if odd(10):
            value *= 2
        if value < 1:
            all_gather()  # <-
    """,
    "a lasting scale is mixed with the loss": """
        if odd(10):
            state.scale /= 2
        value = state.scale * (abs(step - 40).bit_length() + abs(rank - 1))
        if value == 0:
            all_gather()  # <-
    """,
    "one rank resets a sum of losses when it logs": """
        total += (step // 40).bit_length() * (rank == 1)
        if odd(10):
            total = 0
        if total:
            all_gather()  # <-
    """,
    "the flag is set just above the guard": """
        skips = False
        if odd(40):
            skips = True
        if not skips:
            all_gather()  # <-
    """,
    "the flag that a branch once set is new at every step": """
        is_rare = False
        if odd(10):
            is_rare = True
        if odd(40) and not is_rare:
            all_gather()  # <-
    """,
    "the guard tests the rank": """
        if odd(10):
            state.flag = True
        if rank == 1 and step == 40 and state.flag:
            all_gather()  # <-
    """,
    "every rank counts its own bad steps": """
        if step > 5 and (step - rank + 1) % 3 == 0:
            state.count += 1
        if state.count > 9:
            all_gather()  # <-
    """,
    "each rank gathers the results that it has kept": """
        if odd(10):
            items.pop()
        if step == 40:
            all_gather(size=len(items))  # <-
    """,
    "a warning changes something else": """
        if odd(10):
            state.count += 1
        if odd(40):
            all_gather()  # <-
    """,
}


@pytest.mark.parametrize("name", GUARDS_AT_FAULT)
def test_the_guard_keeps_the_blame(name, tmp_path):
    finding = finding_for(tmp_path, GUARDS_AT_FAULT[name])
    assert "first parted" not in finding.summary
    assert "odd(10)" not in " ".join(finding.next_steps)


NAMESAKES = """
    class Meter:
        count = 0
        def reset(self):
            self.count = 0
    class Store:
        count = 0
        def reset(self):
            self.count = 0
    class Bank(Store):
        def add(self, count):
            self.count += count
        def is_full(self):
            return self.count > 0
    meter, bank = Meter(), Bank()
"""


@pytest.mark.parametrize("test", ["bank.is_full()", "bank.count"])
def test_a_field_or_a_method_of_another_class_is_only_a_namesake(test, tmp_path):
    loop = f"""
        bank.reset()
        bank.add(odd(40))
        if odd(10):
            meter.reset()
        if {test}:
            all_gather()  # <-
    """
    assert "first parted" not in finding_for(tmp_path, loop, definitions=NAMESAKES).summary


def test_a_change_is_followed_from_a_base_class(tmp_path):
    loop = """
        bank.add(step == 0)
        if odd(10):
            bank.reset()  # <-
        if step == 40 and not bank.is_full():
            all_gather()
    """
    finding_for(tmp_path, loop, definitions=NAMESAKES)


def test_an_object_that_is_passed_under_its_own_name_keeps_its_class(tmp_path):
    loop = """
        bank.reset()
        bank.add(odd(40))
        if odd(10):
            clear(meter)
        if bank.is_full():
            all_gather()  # <-
    """
    definitions = NAMESAKES + "    def clear(meter):\n        meter.reset()\n"
    assert "first parted" not in finding_for(tmp_path, loop, definitions=definitions).summary


# Each `clear()` resets the bank through a name that elsewhere stands for another class.
UNDER_ANOTHER_NAME = {
    "a parameter": """
        def wipe(meter):
            meter.reset()
        def clear():
            wipe(bank)
    """,
    "an attribute that a keyword fills": """
        class Holder:
            def __init__(self, meter):
                self.meter = meter
        holder = Holder(meter=bank)
        def clear():
            holder.meter.reset()
    """,
    "the variable of a comprehension": """
        def clear():
            [meter.reset() for meter in (bank,)]
    """,
    "the variable of a with": """
        import contextlib
        def clear():
            with contextlib.nullcontext(bank) as meter:
                meter.reset()
    """,
    "a property": """
        class Holder:
            @property
            def meter(self):
                return bank
        def clear():
            Holder().meter.reset()
    """,
    "the self of a patch": """
        class Patcher:
            def patch(self):
                def wipe(self):
                    self.count = 0
                Store.wipe = wipe
        Patcher().patch()
        def clear():
            bank.wipe()
    """,
}


@pytest.mark.parametrize("name", UNDER_ANOTHER_NAME)
def test_a_name_that_can_stand_for_two_classes_hides_no_origin(name, tmp_path):
    loop = """
        bank.add(step == 0)
        if odd(10):
            clear()  # <-
        if step == 40 and not bank.is_full():
            all_gather()
    """
    finding_for(tmp_path, loop, definitions=textwrap.dedent(NAMESAKES) + textwrap.dedent(UNDER_ANOTHER_NAME[name]))


def test_an_object_that_one_rank_calls_is_followed(tmp_path):
    definitions = """
        class EarlyStopping:
            best, bad_epochs, should_stop = 9, 0, False
            def __call__(self, loss):
                if loss < self.best:
                    self.best, self.bad_epochs = loss, 0
                else:
                    self.bad_epochs += 1
                    if self.bad_epochs > 2:
                        self.should_stop = True
        stopper = EarlyStopping()
    """
    loop = """
        if rank == 1 and step % 5 == 4:
            stopper(abs(step - 14))  # <-
        if stopper.should_stop:
            break
    """
    assert "Have every rank run that line" in finding_for(tmp_path, loop, definitions=definitions).next_steps[0]


EPOCH = """\
def loss_at(step):
    return abs(step - 20) + abs(rank - 1)
def train(length):
    for step in loader(length):
        backward()
        optimizer_step()
        if loss_at(step) < 1:
            {jump}
"""


def finding_of(source, folder, **settings):
    return diagnose(evidence_of(Script(source=source, ranks=3, **settings), folder)).findings[0]


@pytest.mark.parametrize("jump", ["break", "return"])
def test_the_advice_for_the_way_out_of_a_loop_replaces_that_for_batches(jump, tmp_path):
    finding = finding_of(EPOCH.format(jump=jump) + "train(60)\nbarrier()\n", tmp_path, records_branches=True)
    assert (finding.culprit_ranks, finding.went_wrong_at.line) == ((1,), 7)
    (advice,) = finding.next_steps
    assert "agree on `if loss_at(step) < 1:` at line 7" in advice


def test_a_librarys_way_out_of_its_loop_comes_first(tmp_path):
    packages = {"/env/site-packages/trainer/loop.py": EPOCH.format(jump="break") + "    barrier()\n"}
    finding = finding_of("train(60)\n", tmp_path, records_branches=True, packages=packages)
    assert finding.next_steps[0].startswith("Each rank decides `if loss_at(step) < 1:` for itself")


def test_a_library_that_breaks_at_the_last_batch_leaves_the_advice_for_batches(tmp_path):
    library = EPOCH.format(jump="break").replace("loss_at(step) < 1", "step + 1 == length") + "    barrier()\n"
    packages = {"/env/site-packages/trainer/loop.py": library}
    finding = finding_of("train(15 - (rank == 1))\n", tmp_path, records_branches=True, packages=packages)
    assert "same number of batches" in " ".join(finding.next_steps)


def test_a_way_out_that_no_rank_took_is_not_named(tmp_path):
    source = EPOCH.format(jump="break") + "train(15 - (rank == 1))\nbarrier()\n"
    finding = finding_of(source, tmp_path, records_branches=True)
    assert "same number of batches" in finding.next_steps[0]
    assert "loss_at" not in " ".join(finding.next_steps)


# Rank 1 has one batch fewer, and takes each of these branches a new way at its last. None leaves the loop.
AT_THE_LAST_BATCH = {
    "continue": """
        if step + 1 == length:
            continue
    """,
    "a break that is tested and not taken": """
        if step + 1 == length:
            if loss_at(step) < 0:
                break
    """,
    "half of a condition": """
        if step + 1 == length and loss_at(step) < 0:
            break
    """,
    "half of a condition on the line of its break": """
        if step + 1 == length and loss_at(step) < 0: break
    """,
    "a return from a helper": """
        report(step, length)
    """,
}
SHORT_EPOCH = """\
def loss_at(step):
    return 1
def report(step, length):
    if step + 1 == length:
        return
def train(length):
    for step in loader(length):
        backward()
        optimizer_step()
{end}
train(15 - (rank == 1))
barrier()
"""


@pytest.mark.parametrize("name", AT_THE_LAST_BATCH)
def test_a_new_way_at_the_last_batch_is_no_way_out(name, tmp_path):
    end = textwrap.indent(textwrap.dedent(AT_THE_LAST_BATCH[name]), " " * 8)
    finding = finding_of(SHORT_EPOCH.format(end=end), tmp_path, records_branches=True)
    assert "same number of batches" in finding.next_steps[0]
    assert finding.went_wrong_at.line == 7


def test_of_branches_within_each_other_the_one_with_the_break_is_the_way_out(tmp_path):
    source = EPOCH.format(jump="if step > 3 and length > 3:\n                break") + "train(60)\nbarrier()\n"
    assert finding_of(source, tmp_path, records_branches=True).went_wrong_at.line == 8


ENTERED_APART = """\
def train():
    items = [1, 2]
    for step in range(60):
        backward()
        optimizer_step()
        if (rank, step) == (0, 10):
            items.pop()
        if step % 20 == 19:
            for item in items:
                all_gather()
{entry}
barrier()
"""


@pytest.mark.parametrize(("records_branches", "line"), [(True, 7), (False, 9)])
def test_the_arms_by_which_ranks_came_to_one_loop_are_not_where_they_parted(records_branches, line, tmp_path):
    source = ENTERED_APART.format(entry="if rank == 0:\n    train()\nelse:\n    train()")
    finding = finding_of(source, tmp_path, records_branches=records_branches)
    assert (finding.culprit_ranks, finding.went_wrong_at.line) == ((0,), line)
    assert "if rank == 0" not in " ".join(finding.next_steps)


RUN = "def run(call, length=9):\n    for step in range(length):\n        call()\n"
ARMS_AT_FAULT = {
    "one rank runs the loop once more": """
        if rank == 0:
            run(all_gather)
        run(backward)
    """,
    "each arm gives the loop other work": """
        if rank == 0:
            run(all_gather)
        else:
            run(backward)
    """,
    "one arm runs the loop twice": """
        if rank == 0:
            run(backward)
            run(backward)
        else:
            run(backward)
        barrier()
    """,
    "one arm makes a call after the loop": """
        if rank == 0:
            run(backward)
            all_gather()
        else:
            run(backward)
        barrier()
    """,
}


@pytest.mark.parametrize("name", ARMS_AT_FAULT)
def test_arms_that_do_not_do_the_same_are_still_where_ranks_parted(name, tmp_path):
    finding = finding_of(RUN + textwrap.dedent(ARMS_AT_FAULT[name]), tmp_path)
    assert "`if rank == 0:`" in " ".join(finding.next_steps)


def test_arms_that_give_one_loop_different_lengths_are_told_by_that_loop(tmp_path):
    finding = finding_of(RUN + "if rank == 1:\n    run(backward, 7)\nelse:\n    run(backward)\nbarrier()\n", tmp_path)
    assert (finding.cause, finding.culprit_ranks, finding.went_wrong_at.line) == ("uneven_work", (1,), 2)


def test_a_guard_that_all_ranks_took_alike_is_not_named(tmp_path):
    loop = """
        if state.count > 0:
            continue
        if state.scale > 0:
            if odd(40):
                continue
            all_gather()  # <-
    """
    finding = finding_for(tmp_path, loop)
    text = " ".join([finding.summary, *finding.evidence, *finding.next_steps])
    assert "state.count" not in text
    assert "state.scale" not in text
    assert "lines" not in text


def test_of_several_guards_that_vary_the_one_that_went_a_new_way_is_named(tmp_path):
    loop = """
        if now.step % 3 == 2:
            continue
        if odd(40):
            continue
        if now.step % 7 != 6:
            all_gather()
    """
    finding = diagnose(evidence_for(tmp_path, loop)[0]).findings[0]
    (advice,) = finding.next_steps
    assert "`if odd(40):`" in advice
    assert "now.step" not in advice
    assert any("`if odd(40):`" in line and "rank 1 alone at step 41" in line for line in finding.evidence)


FRAMEWORK = """
    def fit(control, callback):
        for step in range(60):
            now.step = step
            backward()
            optimizer_step()
            control.flag = False
            callback(control)
            if control.flag:
                all_gather()
"""


def test_a_callback_that_only_one_rank_runs_is_told_to_run_on_all(tmp_path):
    definitions = """
        milestones = [17]
        def callback(control):
            if rank != 1:
                return
            if milestones and now.step >= milestones[0]:
                milestones.pop()
                control.flag = True  # <-
    """
    packages = {"/env/site-packages/trainer/loop.py": FRAMEWORK}
    finding = finding_for(tmp_path, "fit(state, callback)\n", definitions=definitions, packages=packages)
    assert finding.next_steps[0].startswith("`if rank != 1:` at line 9 keeps ranks 0,2 from train.py:13")


def test_an_origin_in_a_library_is_given_there_and_the_users_line_stays(tmp_path):
    stopper = """
    def stop_early(control):
        if odd(17):
            control.flag = True
    """
    packages = {"/env/site-packages/trainer/loop.py": FRAMEWORK + stopper}
    finding = finding_for(tmp_path, "fit(state, stop_early)  # <-\n", packages=packages)
    assert finding.in_library.text.strip() == "control.flag = True"
    assert "`if odd(17):` at loop.py:13 of trainer" in finding.summary
    assert finding.next_steps[0].startswith("Each rank decides `if odd(17):` for itself, in trainer.")


def test_new_ways_are_only_listed_where_the_source_does_not_link_them_to_the_hang(tmp_path):
    definitions = """
        def on_step_end():
            if odd(10):
                state.count = 1
        def dispatch():
            [backward, all_gather][vars(state)["co" + "unt"] * (now.step // 40)]()
    """
    evidence, _ = evidence_for(tmp_path, "on_step_end()\ndispatch()\n", definitions=definitions)
    finding = diagnose(evidence).findings[0]
    assert "first parted" not in finding.summary
    assert any("`if odd(10):`" in line and "does not show that any" in line for line in finding.evidence)


def test_the_answer_survives_saving_merging_and_trimming(tmp_path):
    evidence, marked = evidence_for(tmp_path, "on_step_end()\n", GUARD, definitions=CALLBACK)
    nodes = [replace(evidence, processes=(process,)) for process in evidence.processes]
    for version in (decode(encode(evidence), "saved"), merge(nodes), *with_fewer_firsts(evidence, evidence.snippets)):
        finding = diagnose(version).findings[0]
        assert [finding.went_wrong_at.line] == marked
        assert not any("likeliest" in line for line in finding.evidence)


@pytest.mark.parametrize("record", [None, "cut short"])
def test_nothing_is_one_sided_beside_a_rank_whose_record_is_missing(record, tmp_path):
    evidence, _ = evidence_for(tmp_path, "on_step_end()\n", GUARD, definitions=CALLBACK)
    first, *rest = evidence.processes
    first = replace(first, firsts=record and replace(first.firsts, until_step=5))
    assert "first parted" not in diagnose(replace(evidence, processes=(first, *rest))).findings[0].summary
