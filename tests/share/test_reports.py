import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace
from share.made_up import CALLS, all_different, mismatch

from whyhang.model.diagnosis import CollectiveId, DescribedGroup, Diagnosis
from whyhang.model.evidence import Check, Evidence
from whyhang.model.history import GroupLog, History, Pending, pack_calls
from whyhang.model.process import Process
from whyhang.report.contents import gather
from whyhang.report.doctor import checks_as_json
from whyhang.report.html import render_html
from whyhang.report.json_report import render_json
from whyhang.report.markdown import render_markdown
from whyhang.report.timeline import build_timeline


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, *(name for name, _ in attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def structure(self):
        return [tag for tag in self.tags if tag != ("code",)]


def as_posted(evidence, diagnosis):
    markdown = render_markdown(evidence, diagnosis)
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))


def as_opened(evidence, diagnosis):
    return Page(render_html(evidence, diagnosis))


both = pytest.mark.parametrize("read", [as_posted, as_opened])


@both
def test_the_verdict_comes_first_and_then_the_pictures_stacks_and_environment(read):
    text = read(*mismatch(3)).text
    parts = ["Hung at step 13", "Collective mismatch", "if positive.any():", "Who waits for whom", "Last collectives"]
    parts += ["OutOfMemoryError, caught at train.py:44", "loss.backward()", "Environment", "NCCL_SOCKET_IFNAME"]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


@both
def test_16384_ranks_make_the_same_report_as_16(read):
    small, large = read(*mismatch(16)), read(*mismatch(16384))
    assert large.tags == small.tags
    assert "ranks 0-8191,8193-16383" in large.text


@both
def test_ranks_that_all_differ_are_counted_and_not_listed(read):
    page = read(*all_different(2000))
    assert "And 1,990 more." in page.text and "ranks 4-1999" in page.text and "And 1,988 more." in page.text
    assert len(page.text) < 20_000


@both
@pytest.mark.parametrize("verdict", ["healthy", "unknown"])
def test_a_report_needs_no_evidence(read, verdict):
    text = read(Evidence("logs"), Diagnosis(verdict)).text
    assert {"healthy": "Healthy", "unknown": "Cannot tell"}[verdict] in text
    assert "Stacks" not in text


@both
def test_secrets_and_home_paths_are_left_out(read, monkeypatch):
    monkeypatch.setenv("HOME", "/gpfs/u/carol")
    monkeypatch.setenv("MY_SERVICE_TOKEN", "plain-looking-value")
    leaks = " hf_abcdefghijklmnopqrstuvwxyz https://bob:hunter22@example.org/x plain-looking-value opensesame"
    evidence, diagnosis = mismatch(2, leaks + " /gpfs/u/carol/data /mnt/nfs/home/dave/x /root/.cache /Users/erin/x")
    evidence = replace(evidence, command=(*evidence.command, "--api-key", "opensesame"))
    text = read(evidence, diagnosis).text
    assert not re.search(r"hf_abc|hunter22|plain-looking|opensesame|alice|carol|dave|erin\b|/root|/home", text)
    assert "~/detector/train.py" in text and "/scratch/<user>/coco" in text and "--api-key <hidden>" in text


@both
@pytest.mark.parametrize(
    "word",
    [
        "<b>bold</b></pre></svg></title></details><img src=x>",
        '"><i a="',
        "\n\n# heading\n- item\n",
        "![image](x.png) [link](y) **strong** _slanted_ ~~struck~~ &amp;",
        " | cell \\| cell \\\\| |",
        "{{ 7 * 7 }}\x1b[2J\ud800",
    ],
)
def test_the_text_of_a_job_stays_text(read, word):
    page = read(*mismatch(2, word))
    assert page.structure == read(*mismatch(2, "word")).structure
    assert word.split()[0] in page.text and "\x1b" not in page.text
    page.text.encode()


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.sampled_from([*"`\\|*_ \n@$#1.[]", "```", "<b>", "a", "://"]), max_size=10).map("".join))
def test_no_mixture_of_markup_changes_a_bug_report_s_structure(word):
    assert as_posted(*mismatch(2, word)).structure == as_posted(*mismatch(2)).structure


def test_a_bug_report_mentions_and_links_nobody():
    evidence, diagnosis = mismatch(2)
    markdown = render_markdown(evidence, replace(diagnosis, notes=("@torch.no_grad and #12 at http://a.b/c",)))
    assert "- `@torch.no_grad` and `#12` at `http://a.b/c`" in markdown


def test_a_bug_report_fits_in_one_comment():
    evidence, diagnosis = mismatch(2, "long " * 5000)
    markdown = render_markdown(evidence, replace(diagnosis, findings=diagnosis.findings * 5))
    assert len(markdown) < 65_536
    assert "too long to post" in markdown and "### Environment" in markdown


def test_the_page_refers_to_nothing_outside_itself():
    html = render_html(*mismatch(2))
    assert re.findall(r"(?:src|href)=\"([^\"]*)|url\(([^)]*)|<script|@import", html) == [("data:,", ""), ("", "#tip")]


def test_waiters_are_drawn_above_what_they_wait_for():
    state_groups = (
        DescribedGroup("c", "", is_root_cause=True),
        DescribedGroup("a", "", waits_for=(2, 0)),
        DescribedGroup("b", "", waits_for=(0,)),
    )
    drawn = gather(Evidence("run"), Diagnosis("hung", state_groups=state_groups)).state_groups
    assert [(state_group.label, state_group.waits_for) for state_group in drawn] == [
        ("a", (1, 2)),
        ("b", (2,)),
        ("c", ()),
    ]


def test_the_timeline_shows_the_divergence_and_the_end():
    timeline = build_timeline(mismatch(4)[0], CollectiveId("0", 31), [2])
    assert timeline.seqs == (28, 29, 30, 31, 32, 33, 59, 60)
    assert [(column.who, column.cells[3].call, column.cells[-1].state) for column in timeline.columns] == [
        ("rank 2", "all_reduce float32[1413]", "waiting"),
        ("ranks 0,1,3", "all_gather float32[1]", "waiting"),
    ]


def test_the_timeline_tells_what_was_not_issued_from_what_was_not_seen():
    def rank(number, issued, recent, pending=(), **known):
        log = GroupLog("0", ranks="0-3", issued=issued, completed=2, recent=pack_calls(recent))
        return Process(number, history=History("probe", CALLS, (log,), pending, **known))

    ranks = rank(0, 3, [0, 1, 0], (Pending("0", CALLS[0], 3),)), rank(1, 2, [0, 1])
    timeline = build_timeline(Evidence("run", (*ranks, rank(2, 3, [1, 0], completion_known=False))), None, [1])
    assert {column.who: [cell.state for cell in column.cells] for column in timeline.columns} == {
        "rank 1": ["finished", "finished", "not issued"],
        "rank 0": ["finished", "finished", "waiting"],
        "rank 2": ["not recorded", "issued", "issued"],
    }
    assert timeline.remarks == ("No record from rank 3.",)


def test_doctors_json_has_every_field_of_the_usual_report():
    checks = [Check("shm", "problem", "It is full.", "Empty it."), Check("nvlink", "unknown", "No reading.")]
    report = json.loads(checks_as_json(checks))
    assert report.keys() == json.loads(render_json(Diagnosis("failed"))).keys() | {"checks"}
    assert report["stragglers"] == []
    assert report["gaps"] == [{"what": "nvlink", "why": "No reading.", "remedy": ""}]
