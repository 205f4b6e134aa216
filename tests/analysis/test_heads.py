"""What is concluded from the head of a branch or a loop, whether it was saved parsed or only as text."""

import msgspec
import pytest
from msgspec.structs import replace

from whyhang.collect.scrubbing import scrub_snippet
from whyhang.collect.source import read_snippet
from whyhang.knowledge import syntax
from whyhang.knowledge.heads import head_of
from whyhang.model import Block

OVER_STEPS = [Block("loop", 1, 9, "for step in tqdm(range(9)):")]


def collect(tmp_path, head):
    path = tmp_path / "train.py"
    path.write_text(f"{head}\n    work()\n")
    return read_snippet(str(path), path.name, head.count("\n") + 2)


def is_alike(block):
    return syntax.is_alike_on_all_ranks(block, OVER_STEPS)


def is_of_settings(block):
    return syntax.tests_only_settings(block, OVER_STEPS)


def is_endless(block):
    return syntax.has_no_end_in_sight(block, exits=(), flags_too=False)


def may_be_endless(block):
    return syntax.has_no_end_in_sight(block, exits=(), flags_too=True)


@pytest.mark.parametrize(
    ("head", "question", "answer"),
    [
        ("if trainer().is_global_zero:", syntax.depends_on_the_rank, True),
        ("if os.environ['LOCAL_RANK'] == '0':", syntax.depends_on_the_rank, True),
        ("if (\n    step == 3\n    and rank == 0\n):", syntax.depends_on_the_rank, True),
        ("if lora_rank > 8:  # On rank 0.", syntax.depends_on_the_rank, False),
        ("if exists(f'{rank}.done'):", syntax.depends_on_the_rank, False),
        ("if step % 2 and dist.get_world_size() > 1:", is_alike, True),
        ("if f'{loss}' == 'nan':", is_alike, False),
        ("if step % args.every == 0:", is_alike, False),
        ("if step % args.every == 0:", is_of_settings, True),
        ("if loss > args.limit:", is_of_settings, False),
        ("while True:", is_endless, True),
        ("while not self.stop.wait(timeout=5):", is_endless, True),
        ("for step, _ in enumerate(itertools.cycle(loader)):", is_endless, True),
        ("while self.running:", is_endless, False),
        ("while self.running:", may_be_endless, True),
        ("while line := pipe.readline():", may_be_endless, True),
        ("while step < 9:", may_be_endless, False),
        ("while(step < 9):", syntax.is_a_while_loop, True),
        ("while child.poll() is None:", syntax.checks_a_child, True),
        ("while not poller.poll(100):", syntax.checks_a_child, False),
        ("while returncode is None:", syntax.checks_a_child, False),
        ("while not Path(shard).exists():", syntax.checks_a_file, True),
    ],
)
def test_a_head_gives_one_answer_with_and_without_its_parsed_form(tmp_path, head, question, answer):
    (block,) = collect(tmp_path, head).blocks
    assert question(block) is answer
    assert head_of(replace(block, head=None)) == block.head


@pytest.mark.parametrize(
    ("text", "question", "answer"),
    [
        ("    elif rank == 1:", syntax.depends_on_the_rank, True),
        ("if step == 3: print(rank)", syntax.depends_on_the_rank, False),
        ("except (FileExistsError, OSError):", syntax.checks_a_file, True),
        ("if not step(): break  # Done.", syntax.jumps_on_its_own_line, True),
        ("if not step(): return loss", syntax.jumps_on_its_own_line, False),
        ("while not stop.wait(<hidden>):", is_endless, True),
        ("if (rank == 0 and", syntax.depends_on_the_rank, True),
        ("if (os.getenv('RANK') == '0' and", syntax.depends_on_the_rank, True),
        ("if (step == 3 and", is_alike, False),
        ("while (child.poll() is None and", syntax.checks_a_child, True),
        ("if " + "(" * 900 + "rank:", syntax.depends_on_the_rank, True),
        ("", syntax.is_a_while_loop, False),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else None,
)
def test_saved_text_is_read_whole_or_cut_short(text, question, answer):
    assert question(Block("if", 1, 2, text)) is answer


def test_a_block_without_a_parsed_head_is_saved_as_it_always_was():
    assert msgspec.json.encode(Block("if", 1, 2, "if x:")) == b'{"kind":"if","line":1,"end":2,"text":"if x:"}'


@pytest.mark.parametrize(
    "head",
    [
        "if password == 'OPEN_SESAME_NOW':",
        "if check(OPEN_SESAME_NOW):",
        "while (\n    vault.OPEN_SESAME_NOW()\n):",
        f"if {'step and ' * 70}OPEN_SESAME_NOW:",
    ],
    ids=["a string", "a name", "a wrapped call", "beyond the cut"],
)
def test_a_secret_is_in_no_part_of_a_saved_head(tmp_path, head):
    snippet = scrub_snippet(collect(tmp_path, head), ("OPEN_SESAME_NOW",))
    assert b"SESAME" not in msgspec.json.encode(snippet)
