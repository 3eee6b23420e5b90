"""perf/report.py, and the parts of the docs that come from other files."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def report(*arguments):
    command = [sys.executable, ROOT / "perf/report.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def results(path, **ratios):
    entry = {"time_ms": 3, "floor_ms": 2, "extra_MiB": 1, "target": 1.25}
    cases = [
        {"name": f"{name}/iterations:5", "ratio": ratio, **entry} for name, ratio in ratios.items()
    ]
    path.write_text(json.dumps({"context": {"commit": "abc"}, "benchmarks": cases}))
    return path


def test_a_table_marks_a_missed_target(tmp_path):
    table = report("table", results(tmp_path / "run", a=1.5, b=1.2)).stdout
    assert "| `a` | 3.000 | 2.000 | 1.50 | 1.25, missed | 1.0 |" in table
    assert "| `b` | 3.000 | 2.000 | 1.20 | 1.25 | 1.0 |" in table


def test_a_chart_has_a_bar_for_each_case(tmp_path):
    chart = ElementTree.fromstring(
        report("chart", results(tmp_path / "run", **{"a<": 1, "b": 2})).stdout
    )
    _, first, second = (float(bar.get("width")) for bar in chart.findall("{*}rect"))
    assert second == 2 * first


def test_a_comparison_keeps_the_cases_of_either_run(tmp_path):
    old, new = results(tmp_path / "old", a=2, b=1), results(tmp_path / "new", a=1.5, c=1)
    table = report("compare", old, new).stdout
    assert "| 2.000 | 1.500 | -25.0% |" in table
    assert "`b`" in table
    assert "`c`" in table


@pytest.fixture
def comparison(tmp_path):
    measured = {"time_ms": 2, "loss_error": 1e-6, "gradient_errors": [0.002, 0.03]}

    def entry(name, who, setting, ratio, **more):
        keys = {"name": name, "implementation": who, "setting": setting, "ratio": ratio}
        return {"headline": name == "a", "partial": False, **keys, **measured, **more}

    entries = [
        entry("a", "kloss", "", 1.2, extra_MiB=1024),
        entry("a", "one", "slow", 3),
        entry("a", "one", "fast", 1.1),
        entry("a", "one", "slower", 4),
        entry("a", "bare", "", 1.0, partial=True),
        {"name": "a", "implementation": "two", "setting": "", "failure": "no"},
        entry("b", "kloss", "", 1.3),
        entry("c", "kloss", "", 1.4, headline=True, title="a title"),
    ]
    (tmp_path / "run").write_text(json.dumps({"context": {}, "benchmarks": entries}))
    return tmp_path / "run"


def test_a_peer_is_shown_at_its_best_setting(comparison):
    table = report("table", comparison).stdout
    assert "| a | 1.20 (1.0 GiB) | 1.10 fast | **1.00** |\n| b | **1.30** |  |  |" in table


def test_a_summary_says_so_where_a_whole_call_of_a_peer_wins(comparison):
    first = "| a | 1.20 (1.0 GiB) | **1.10** one, fast |\n"
    assert first + "| a title | **1.40** |  |\n\n" in report("summary", comparison).stdout
    assert first + "| b | **1.30** |  |\n| c |" in report("fastest", comparison).stdout
    assert "1.10 one, fast" in report("chart", comparison).stdout


def test_the_detail_ranks_the_libraries_and_gives_their_errors(comparison):
    errors = "| 1.0e-06 | 2.0e-03 | 3.0e-02 |\n"
    rows = f"| one, fast | 2.00 | 1.10 |  {errors}| kloss | 2.00 | 1.20 | 1024 {errors}"
    assert rows in report("detail", comparison).stdout


@pytest.mark.parametrize("text", ["", "[]", '{"context": {}, "benchmarks": []}'])
def test_a_bad_file_is_named(tmp_path, text):
    (tmp_path / "bad").write_text(text)
    outcome = report("table", tmp_path / "bad")
    assert outcome.returncode == 1
    assert outcome.stderr.startswith(str(tmp_path / "bad"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_quote_their_sources_and_link_to_files(page):
    text = page.read_text()
    for form, name in re.findall(r"<!-- (from|\w+ of) (\S+) -->", text):
        if name.endswith(".json"):
            expected = report("table" if form == "from" else form.split()[0], name).stdout
        else:
            marked = re.search(
                r"docs: begin.*?\n(.*?) *(//|/\*|#) docs: end", (ROOT / name).read_text(), re.S
            )
            expected = textwrap.dedent(marked[1])
        assert expected
        assert expected in text, name
    prose = re.sub(r"```.*?```", "", text, flags=re.S)
    for link in re.findall(r"\]\((?!https:)([^)]+)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_stored_chart_is_of_its_results():
    for chart in ROOT.glob("perf/results/*.svg"):
        assert chart.read_text() == report("chart", chart.with_suffix(".json")).stdout
