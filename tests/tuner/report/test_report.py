"""`report.html`, in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import tuner
from measure.cpu.device import CpuDevice
from nltsp.outcome import Outcome, Source, Status
from tests.support import steps
from tests.support.networks import model_of, saved

pytestmark = pytest.mark.usefixtures("warm_workers")

NAME = "</td><img src=x onerror=alert(1)><script>document.title = 1</script> {{ 7 * 7 }} & 層"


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
    assert page.locator("#progress circle").count() == 7
    assert page.locator("#roofline circle").count() == 1
    assert page.locator("#predictions circle").count() > 1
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
    assert page.locator("#roofline circle").count() == page.locator("#winners pre").count() == 2
    assert page.locator("#memory polyline").count() == 2
    assert "fuse" in page.locator("#summary tr", has_text="passes").inner_text()


def test_a_users_own_file_of_that_name_stays(compiler, caplog):
    Path("run").mkdir()
    Path("run/report.html").write_text("mine")
    tuner.autotune("matmul:m=4,n=4,k=4", trials=1, out="run", store=None)
    assert Path("run/report.html").read_text() == "mine" and "there is no report" in caplog.text


def test_a_fused_steps_report(shown, ascend_tools):
    model, inputs = steps.chain()
    model.__class__ = type(NAME, (type(model),), {})
    tuner.fuse_step(model, inputs, out="run", store=None, trials=1)
    page = shown("run")
    assert page.title() == f"{NAME} on ascend:910B4-1"
    assert "estimated with the host's launches" in page.inner_text("#summary")
    cells = page.locator("#intents tr").nth(1).locator("td").all_inner_texts()
    assert "gelu, tanh, sigmoid" in cells[1] and "kernel 1: " in cells[2] and cells[3] == "kept"
