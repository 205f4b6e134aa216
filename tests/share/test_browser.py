"""The page as headless Chromium lays it out. A frame around it holds the script that measures it."""

import html
import json
import re
import subprocess

import pytest
from corpus.saved import CASES, evidence_of, log_of
from nccl.recorder import one_rank_absent, write_dumps
from nccl.simulator import Layout
from nccl.timing import paces_of
from share.made_up import all_different, mismatch

from whyhang.diagnosing import diagnose
from whyhang.model import Evidence
from whyhang.readers.dumps import read_dumps
from whyhang.report.html import render_html

pytestmark = pytest.mark.extended

MEASURE = """
<iframe style="width: 1100px; height: 800px" srcdoc="PAGE" onload="
  const view = this.contentWindow, page = view.document, box = element => element.getBoundingClientRect();
  const brightness = colour => colour.match(/\\d+/g).slice(0, 3).reduce((sum, part) => sum + +part, 0) / 765;
  const spills = text => box(text).right > box(text.parentNode.querySelector('rect')).right;
  document.querySelector('output').textContent = JSON.stringify({
    paper: brightness(view.getComputedStyle(page.body).backgroundColor),
    inks: [...page.querySelectorAll('p, h1, li, svg text')].map(element => {
      const style = view.getComputedStyle(element);
      return brightness(element.tagName == 'text' ? style.fill : style.color);
    }),
    spilling: [...page.querySelectorAll('svg g text')].filter(spills).map(text => text.textContent),
    width: page.documentElement.scrollWidth,
    height: page.documentElement.scrollHeight,
    summary_ends: box(page.querySelector('.summary')).bottom,
    pictures: [...page.querySelectorAll('svg')].filter(svg => box(svg).height > 50).map(svg => svg.id),
    divergences: page.querySelectorAll('.divergence').length,
    arrows: page.querySelectorAll('.arrow').length,
    bars: [...page.querySelectorAll('.bars')].map(bars => box(bars).height),
    fetched: view.performance.getEntriesByType('resource').length,
  })"></iframe><output></output>
"""


def lay_out(report, scheme, folder):
    frame = folder / "frame.html"
    frame.write_text("<meta charset=utf-8>" + MEASURE.replace("PAGE", html.escape(render_html(*report))))
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder}/profile"]
    command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--blink-settings=preferredColorScheme={int(scheme == 'light')}", "--dump-dom", frame.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<output>(.+)</output>", dom)[1]))


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("size", [2, 16384])
def test_the_page_reads_at_any_size_in_light_and_dark(size, scheme, tmp_path):
    page = lay_out(mismatch(size), scheme, tmp_path)
    assert (page["paper"] > 0.5) == (scheme == "light")
    assert min(abs(ink - page["paper"]) for ink in page["inks"]) > 0.4
    assert page["summary_ends"] < 400 and page["height"] < 3000 and page["width"] <= 1100
    assert (page["pictures"], page["divergences"]) == (["waits", "collectives"], 1)
    assert (page["spilling"], page["fetched"]) == ([], 0)


@pytest.mark.parametrize("make", [lambda: mismatch(2, "W" * 300), lambda: all_different(16384)], ids=["long", "many"])
def test_long_names_and_many_columns_stay_in_their_boxes(make, tmp_path):
    page = lay_out(make(), "light", tmp_path)
    assert page["spilling"] == [] and page["width"] <= 1100


@pytest.mark.parametrize("source", ["log", "failed run", "dumps"])
def test_every_source_has_its_picture(source, tmp_path):
    def shows_it(evidence):
        finding = diagnose(evidence).findings[0] if evidence else None
        return finding and finding.cause == "rank_died" and finding.culprit_ranks and finding.waiting_ranks

    if source == "dumps":
        evidence = read_dumps([write_dumps(one_rank_absent(), tmp_path / "dumps")], lambda _: None)
    elif source == "log":
        evidence = next(filter(shows_it, map(log_of, CASES)))
    else:
        evidence = next(e for e in map(evidence_of, CASES) if e.stall is None and shows_it(e))
    page = lay_out((evidence, diagnose(evidence)), "light", tmp_path)
    assert "waits" in page["pictures"] and page["arrows"] >= 1 and page["spilling"] == []


def test_the_stragglers_row_stands_out(tmp_path):
    evidence = Evidence("run", paces=tuple(paces_of(Layout(data=8), 0, "gpu", late={5: 0.15})))
    page = lay_out((evidence, diagnose(evidence)), "dark", tmp_path)
    assert page["pictures"] == ["waiting"] and page["width"] <= 1100
    assert [row for row, height in enumerate(page["bars"]) if height < max(page["bars"]) / 2] == [5]
