"""`report.html`, in a real browser."""

import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import matplotlib
import pytest
from playwright.sync_api import sync_playwright

import tuner
from measure.cpu.device import CpuDevice
from nltsp.outcome import Outcome, Source, Status
from tests.support import steps
from tests.support.networks import model_of, saved
from tests.support.runs import environment
from tuner.report.chart import Chart
from tuner.report.drawing import svg
from tuner.report.page import write_page

pytestmark = pytest.mark.usefixtures("warm_workers")

NAME = "</td><img src=x onerror=alert(1)><script>document.title = 1</script> {{ 7 * 7 }} & 層"
SIDES = ("left", "right"), ("top", "bottom")


@pytest.fixture
def shown(compiler):
    """Opens a folder's report, and sees that it asks for nothing else."""
    if not (program := shutil.which("chromium")):
        pytest.skip("needs a browser: apt install chromium")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=program, args=offline)
        page, asked = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: asked.append(request.url))

        def show(folder):
            page.goto(address := Path(folder, "report.html").absolute().as_uri())
            assert asked == [address]
            assert page.evaluate("document.documentElement.scrollWidth") <= 400
            return page

        yield show


def test_an_operators_report(shown, monkeypatch):
    measure, faults = CpuDevice.measure, [Outcome(Status.CRASH, Source.MEASURED, reason="<b>boom")]

    def with_a_crash(self, programs, *others):
        for at, outcome in measure(self, programs, *others):
            yield at, faults.pop() if faults and len(programs) > 1 else outcome

    monkeypatch.setattr(CpuDevice, "measure", with_a_crash)
    tuner.autotune("matmul:m=32,n=32,k=32", trials=8, out="run", store=None)
    page = shown("run")
    assert page.locator("#progress .dots use").count() == 7
    assert page.locator("#roofline .dots use").count() == 1
    assert page.locator("#predictions .dots use").count() > 1
    assert page.locator("#failures tr").last.inner_text().split() == ["crash", "1", "<b>boom"]
    assert "vector" in page.locator("#winners pre").inner_text()


def test_a_networks_report_keeps_a_layers_name_as_text(shown):
    body = "(float[4,6] x) => (float[4,5] y) { a = MatMul(x, w) y = Softmax(a) }"
    (model := model_of(body, w=(6, 5))).graph.node[0].name = NAME
    tuner.autotune(saved(model), trials=4, out="run", store=None, objective="memory")
    page = shown("run")
    name, _, tuned, baseline, _ = page.locator("#layers tr").nth(1).locator("td").all_inner_texts()
    assert name == NAME and float(tuned) > 0 < float(baseline)
    assert page.locator("script, img").count() == 0 and page.locator("#layers tr").count() == 3
    assert page.locator("#roofline .dots use").count() == page.locator("#winners pre").count() == 2
    assert page.locator("#memory .line path, #memory .baseline path").count() == 2
    assert "fuse" in page.locator("#summary tr", has_text="passes").inner_text()


def page_of(shown, charts):
    """A report that holds only these charts."""
    page = shown(write_page(Path(), "frame.html", title="charts", rows=[]).parent)
    page.evaluate("html => document.body.innerHTML = html", "".join(map(svg, charts)))
    return page


def overlap(a, b):
    return all(max(a[low], b[low]) < min(a[high], b[high]) for low, high in SIDES)


def test_labels_neither_overlap_nor_leave_the_chart(shown):
    ends = [
        (low, low * ratio) for low in (0.00013, 110_000) for ratio in (1, 3.7, 10, 29, 290, 1e7)
    ]
    charts = [Chart("x", "y", (True, True), line=[(a, a), (b, b)]) for a, b in ends]
    charts += [Chart("x", "y", (False, False), line=[(b, b)]) for b in (0, 0.0047, 4_700_000)]
    page = page_of(shown, charts)
    boxes = "all => all.map(each => each.getBoundingClientRect().toJSON())"
    for chart, drawn in zip(charts, page.locator("svg").all(), strict=True):
        (frame,) = drawn.evaluate_all(boxes)
        labels = drawn.locator("text").evaluate_all(boxes)
        assert not any(overlap(*pair) for pair in combinations(labels, 2)), chart
        for low, high in SIDES:
            assert all(frame[low] <= box[low] and box[high] <= frame[high] for box in labels), chart
        for axis in "xy":
            assert drawn.locator(f"[class^={axis}tick] text").count() >= 2, chart


def test_a_chart_follows_the_page_and_keeps_tooltips_as_text(shown):
    tips = [NAME, r"$\nonsense$ <use x/> \1"]
    chart = Chart("x", "y", (True, True), [((1, 1), tips[0]), ((9, 9), tips[1])])
    users_own = {"text.usetex": True, "text.color": "yellow", "xtick.top": True}
    with matplotlib.rc_context(users_own):
        page = page_of(shown, [chart])
        assert matplotlib.rcParams["text.usetex"]
    assert page.locator(".dots use title").all_text_contents() == tips
    for scheme, color in ("light", "rgb(0, 0, 0)"), ("dark", "rgb(255, 255, 255)"):
        page.emulate_media(color_scheme=scheme)
        fills = page.locator("text").evaluate_all("all => all.map(x => getComputedStyle(x).fill)")
        assert set(fills) == {color}


def test_without_matplotlib_only_the_charts_are_missing(compiler, monkeypatch):
    monkeypatch.delitem(sys.modules, "tuner.report.drawing")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    tuner.autotune("matmul:m=4,n=4,k=4", trials=1, out="run", store=None)
    text = Path("run/report.html").read_text()
    assert "needs matplotlib" in text and "<svg" not in text and "<pre>" in text


def test_matplotlib_is_imported_only_to_draw():
    source = (
        "import sys; from tuner.report import page; assert 'matplotlib' not in sys.modules\n"
        "assert page.load_drawing() and 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", source], env=environment(), check=True)


def test_a_users_own_file_of_that_name_stays(compiler, caplog):
    Path("run").mkdir()
    Path("run/report.html").write_text("mine")
    tuner.autotune("matmul:m=4,n=4,k=4", trials=1, out="run", store=None)
    assert Path("run/report.html").read_text() == "mine" and "no report is written" in caplog.text


def test_a_fused_steps_report(shown, ascend_tools):
    model, inputs = steps.chain()
    model.__class__ = type(NAME, (type(model),), {})
    tuner.fuse_step(model, inputs, out="run", store=None, trials=1)
    page = shown("run")
    assert page.title() == f"{NAME} on ascend:910B4-1"
    assert "estimated with the host's launches" in page.inner_text("#summary")
    cells = page.locator("#intents tr").nth(1).locator("td").all_inner_texts()
    assert "gelu, tanh, sigmoid" in cells[1] and "kernel 1: " in cells[2] and cells[3] == "kept"
