"""`report`, and the plot of `status`."""

import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from support.programs import write_json_lines
from support.runs import TINY, Run

HOSTILE = "<script>document.title=1"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]

    def curve(self, index):
        return [
            tuple(map(float, point.split(","))) for point in self.all("polyline")[index]["points"].split()
        ]


def new_run(braise, name, *overrides):
    return Run(
        braise, name, *TINY, "model.data.use_synthetic_data=true", "model.lr_decay_iters=8", *overrides
    )


@pytest.fixture
def page(braise):
    """Of two runs, one of which was continued."""
    first = new_run(braise, "first").train("trainer.max_steps=3").train("trainer.max_steps=8")
    new_run(braise, f"'{HOSTILE}'", "model.optim.lr=0.01", "trainer.max_steps=8").train()
    report = braise.json("report", first.folder, HOSTILE)
    return first, report, braise.folder / "report.html"


def test_the_page_shows_the_runs_and_how_they_differ(page):
    first, report, path = page
    assert report["differences"]["model.optim.lr"] == [0.001, 0.01]
    assert "model.hidden_size" not in report["differences"]
    assert [(run["step"], run["restarts"]) for run in report["runs"]] == [(8, 1), (8, 0)]

    parsed = Page(path.read_text())
    assert {"Loss", "Learning rate", "Tokens a second", "Restarts", HOSTILE} <= set(parsed.texts)
    assert not parsed.all("script")
    assert not [found for _, found in parsed.elements if {"src", "href"} & set(found)]
    losses, heights = first.series("loss"), [y for _, y in parsed.curve(0)]
    scale = (heights[-1] - heights[0]) / (losses[-1] - losses[0])
    assert scale < 0
    assert heights == pytest.approx([heights[0] + scale * (loss - losses[0]) for loss in losses], abs=2)


@pytest.mark.full
def test_a_browser_keeps_a_hostile_name_as_text(page, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    browser = [
        "chromium",
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
    ]
    shown = Page(subprocess.check_output(["unshare", "--net", *browser, page[2].as_uri()], text=True))
    assert {"2 runs compared", HOSTILE} <= set(shown.texts)
    assert not shown.all("script")
    assert len(shown.all("svg")) == 5


def test_a_long_run_stays_small_and_keeps_its_one_spike(braise):
    (braise.folder / "long").mkdir()
    lines = [
        {"step": step, "loss": 9 if step == 31337 else 2 + 1 / step, "lr": 1} for step in range(1, 50001)
    ]
    metrics = write_json_lines(braise.folder / "long/metrics.jsonl", lines)
    with metrics.open("a") as file:
        file.write('{"step": 50001, "lo')
    braise("report", "long", "--output", "long.html")
    html = (braise.folder / "long.html").read_text()
    assert len(html) < 100_000
    curve = Page(html).curve(0)
    spike = min(curve, key=lambda point: point[1])
    assert (spike[0] - curve[0][0]) / (curve[-1][0] - curve[0][0]) == pytest.approx(31337 / 50000, abs=0.01)

    metrics.write_text('{"step": 1}\nnonsense\n{"step": 3}\n')
    assert "metrics.jsonl:2" in braise.refuses("report", "long")
    metrics.write_text('{"step": 1}\r{"step": 2}\r')
    assert "metrics.jsonl:1" in braise.refuses("report", "long")


@pytest.mark.parametrize("ratio", [1, 2])
def test_runs_whose_steps_differ_in_size_are_compared_by_tokens_too(braise, ratio):
    for name, size in [("a", 100), ("b", 100 * ratio)]:
        (braise.folder / name).mkdir()
        lines = [
            {"step": step, "tokens": step * size, "loss": 9 - step * size / 1000} for step in range(1, 9)
        ]
        write_json_lines(braise.folder / name / "metrics.jsonl", lines)
    braise("report", "a/", "b")
    page = Page((braise.folder / "report.html").read_text())
    assert "a" in page.texts
    assert ("Loss by tokens" in page.texts) == (ratio == 2)
    if ratio == 2:
        # Each chart is there twice, on a linear and on a log scale.
        assert page.curve(4)[1::2] == page.curve(5)[:4]
        assert page.curve(6)[1::2] == page.curve(7)[:4] != page.curve(5)[:4]


def test_only_a_report_is_replaced(braise):
    run = new_run(braise, "run", "trainer.max_steps=2").train()
    for _ in range(2):
        braise("report", "run")
    assert "not a report" in braise.refuses("report", "run", "--output", run.folder / "metrics.jsonl")
    assert len(run.metrics) == 2
    assert "braise jobs" in braise.refuses("report", "no-such-run")


def test_status_plots_the_loss(braise):
    run = new_run(braise, "run", "trainer.max_steps=8").train()
    rows = [line for line in braise("status", "run").stdout.splitlines() if " |" in line]
    losses = run.series("loss")
    assert sum(row.count("*") for row in rows) == 8
    assert [float(row.split()[0]) for row in (rows[0], rows[-1])] == pytest.approx(
        [max(losses), min(losses)], rel=1e-3
    )
    assert rows[0].split("|")[1][losses.index(max(losses)) * 59 // 7] == "*"

    metrics = run.folder / "metrics.jsonl"
    metrics.write_text("damage\n" + metrics.read_text())
    result = braise("status", "run")
    assert "run is completed" in result.stdout and "no plot" in result.stderr
