import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest
from rows import row, save

from photofinish.cli.commands import main
from photofinish.report.charts import pareto_front
from photofinish.results.schema import Latency, Reading

webdriver = pytest.importorskip("selenium.webdriver")
RESULTS = Path(__file__).parents[1] / "results"
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
UNDRAWN = """
return [...document.querySelectorAll('.chart')]
    .filter(chart => chart.offsetParent && !chart.querySelector('.point, .box')).length
"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not (program and (driver := shutil.which("chromedriver"))):
        pytest.skip("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["headless", "no-first-run", *(f"disable-{each}" for each in QUIET)]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def show(browser, tmp_path):
    def show(*arguments, width=1280):
        page = tmp_path / "report.html"
        assert main(["report", *map(str, arguments), f"--out={page}"]) == 0
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 500}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get_log("performance")
        browser.get(page.as_uri())

    yield show
    events = (json.loads(each["message"])["message"] for each in browser.get_log("performance"))
    asked = {
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in asked if not url.startswith("data:")} == {
        (tmp_path / "report.html").as_uri()
    }
    assert [each for each in browser.get_log("browser") if each["level"] == "SEVERE"] == []


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def test_two_machines_merge_and_every_chart_is_drawn(browser, show):
    show(
        RESULTS / "cpu-resnet18.json", RESULTS / "gpu-cnns.json", "--price-per-hour=cpu=0.1,H200=4"
    )
    assert texts(browser, "h2")[:2] == ["Verdict", "Across machines"]
    assert "A million inferences cost" in texts(browser, ".verdict")[0]
    assert {"Latency against F1", "Peak memory against batch size"} < set(
        texts(browser, "figcaption")
    )
    drawn = len(texts(browser, ".js-plotly-plot"))
    browser.find_elements("tag name", "option")[1].click()
    assert len(texts(browser, ".js-plotly-plot")) == drawn + 3
    assert browser.execute_script(UNDRAWN) == 0


def test_training_and_estimates_get_their_charts(browser, show, measure, tmp_path):
    (step,) = measure(":residual", scenario="training", preflight=True).rows
    state = [Reading(time_s=at, power_w=300, throttle=["thermal"]) for at in (0, 1)]
    watched = dataclasses.replace(step, telemetry=state)
    show(save(tmp_path / "a.json", watched), RESULTS / "estimates-h100.json")
    assert {
        *("The step's phases", "Roofline, under the measured ceilings", "Power"),
        "Estimated memory at the peak, by category",
        "Estimated memory at the peak, by category, and what the device holds",
    } < set(texts(browser, "figcaption"))
    assert browser.execute_script(UNDRAWN) == 0


def test_every_row_has_its_box_with_or_without_outliers(browser, show, tmp_path):
    calls = {"base": [4, 5, 6, 7], "same": [5, 5], "once": [5], "spiky": [4, 5, 5, 6, 90]}
    rows = [row(name, latency_ms=Latency(median=5, rounds=[ms])) for name, ms in calls.items()]
    show(save(tmp_path / "a.json", *rows))
    assert len(texts(browser, ".boxlayer .box")) == len(calls)
    assert len(texts(browser, ".boxlayer .point")) == 1


def test_tables_sort_by_value_with_empty_cells_last(browser, show, tmp_path):
    gone = row("gone", status="oom", reason="too large", latency_ms=None)
    show(save(tmp_path / "a.json", gone, row("base"), row("a", 6), row("b", 0.01)))
    heading = browser.find_element("xpath", "//button[.='median ms']")
    for order in (["a", "base", "b"], ["b", "base", "a"]):
        heading.click()
        assert texts(browser, "td:first-child") == [*order, "gone"]
    assert "gone at batch 4, oom: too large" in texts(browser, "li")


def test_a_phone_needs_no_sideways_scrolling(browser, show):
    show(RESULTS / "cpu-distilbert.json", width=360)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    assert browser.execute_script(UNDRAWN) == 0


def test_users_text_stays_text(browser, show, tmp_path):
    names = ["<script>", "</script><script>window.ran=1</script>", "a|b", "=1+1", "<b>x</b>&lt;"]
    fields = {"model": names[1], "params": {"dataset": names[1]}, "ran": {names[1]: names[1]}}
    show(save(tmp_path / "a.json", *(row(name, 1 + i, **fields) for i, name in enumerate(names))))
    assert browser.execute_script("return window.ran") is None
    assert texts(browser, "td:first-child") == names
    assert set(names) < set(texts(browser, ".legendtext"))
    assert texts(browser, "h3")[0] == f"{names[1]} on A CPU"


def test_the_pareto_front_drops_what_is_slower_and_no_better():
    points = [(1, 0.7), (2, 0.9), (2, 0.8), (3, 0.9), (4, 0.85), (5, 0.91)]
    assert pareto_front(points) == [(1, 0.7), (2, 0.9), (5, 0.91)]
