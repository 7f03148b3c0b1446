import base64
import dataclasses
import json
import os
import re
import shutil
from html import unescape
from pathlib import Path

import pytest
from rows import final, results, row, save

from photofinish.cli.commands import main
from photofinish.report.charts import group_charts, pareto_front
from photofinish.report.markdown import report
from photofinish.report.order import RankedSection
from photofinish.report.page import page as page_of
from photofinish.report.page_tables import row_tables
from photofinish.report.sections import sections
from photofinish.report.terms import terms
from photofinish.results.schema import (
    Interval,
    Latency,
    Limits,
    Memory,
    Quality,
    Reading,
    read_results,
)

webdriver = pytest.importorskip("selenium.webdriver")
waiting = pytest.importorskip("selenium.webdriver.support.wait")
RESULTS = Path(__file__).parents[1] / "results"
DRIFTED = RESULTS.parent / "tests/results/inference-drift.json"
FROZEN = Path(__file__).parent / "formats/1"
COUNTS = ("largest batch", "ranks", "slowest rank")
FROZEN_BRANCH = "The trace froze the branch at net.py, line 7."
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
UNDRAWN = """
return [...document.querySelectorAll('.chart')]
    .filter(chart => chart.offsetParent && !chart.querySelector('.point, .box')).length
"""
# How far each table's first column of figures reaches, as a share of the width that is in view.
REACH = """
return [...document.querySelectorAll('.scrolls')].map(each => {
    const view = each.getBoundingClientRect(), column = each.querySelector('th + th');
    return (column.getBoundingClientRect().right - view.left) / view.width;
})
"""
# The text of each part that ends to the right of what holds it.
CLIPPED = """
const right = each => each.getBoundingClientRect().right;
return [['svg.main-svg, svg.main-svg text', 'figure'], [arguments[0], 'body']]
    .flatMap(([part, holder]) => [...document.querySelectorAll(part)].filter(each =>
        each.closest(holder) && right(each) > right(each.closest(holder)) + 1))
    .map(each => each.textContent.slice(0, 80))
"""


def troubled_group(size, baseline_ms):
    """Rows of every state at one batch size. The fastest and lightest of them is not sound."""
    shared = {"batch_size": size, "baseline_id": f"eager-fp32 {size}"}
    shared["params"] = {"dataset": "photos", "threads": 2}

    def timed(name, gain, mb, loss=0, unchecked=None, **fields):
        ms, change = baseline_ms / gain, Interval(value=-loss, low=-loss - 0.02, high=0.02 - loss)
        scores = {"f1": 0.9 - loss, "f1_change": change, "agreement": 1 - 3 * loss}
        figures = {
            "latency_ms": Latency(median=ms, rounds=[[ms * 0.97, ms, ms * 1.04]] * 3),
            "throughput": size * 1e3 / ms,
            "ran": {"precision": name.partition("-")[2]},
            "memory_mb": Memory(process_peak=mb + 4 * size),
            "quality": Quality(examples=450, output_error=loss, unchecked=unchecked, **scores),
        }
        return row(name, gain, id=f"{name} {size}", **shared, **figures, **fields)

    def untimed(name, status, reason, **fields):
        empty = dict.fromkeys(["latency_ms", "throughput", "speedup", "memory_mb", "quality"])
        planned = row(name, id=f"{name} {size}", status=status, reason=reason, **shared, **fields)
        return dataclasses.replace(planned, **empty)

    late = {"status": "timeout", "reason": "it did not fit in 60 s", "left_out": True}
    return [
        timed("eager-fp32", 1, 110),
        timed("eager-bf16", 1.4, 80, 0.3, status="wrong", reason="its outputs are not finite"),
        untimed("compile-fp32", "failed", "the C++ compiler ended with an error"),
        timed("torchscript-fp32", 1.2, 120)
        if size == 1
        else untimed("torchscript-fp32", "oom", "the system killed it at 7.9 GB"),
        timed("onnx-fp32", 1.9, 95, unchecked="it draws random numbers"),
        timed("onnx-int8", 3.6, 45, 0.002, warnings=[FROZEN_BRANCH]),
        timed("openvino-fp32", 3.5, 130) if size == 1 else untimed("openvino-fp32", **late),
        timed("openvino-int8", 4.8, 30, 0.06),
        *(untimed(name, **late) for name in ("aot-fp32", "aot-int8") if size == 16),
    ]


def save_troubled(path):
    finals = [final("onnx-int8 1", "openvino-fp32 1", "onnx-int8 1")]
    found = results(*troubled_group(1, 52), *troubled_group(16, 780), finals=finals)
    path.write_text(json.dumps(dataclasses.asdict(found)))
    return path


@pytest.fixture
def troubled(tmp_path):
    return save_troubled(tmp_path / "troubled.json")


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
    """Returns the text of each element that is shown, with single spaces."""
    script = """
    return [...document.querySelectorAll(arguments[0])]
        .filter(each => each.checkVisibility()).map(each => each.textContent)
    """
    return [" ".join(each.split()) for each in browser.execute_script(script, selector)]


def words(html):
    """Returns the words of a page, folded or not."""
    text = re.sub(r"(?s)<(script|style)\b.*?</\1>|<[^>]*>", " ", html)
    return " ".join(unescape(text).split())


def section_of(*rows, finals=()):
    return RankedSection.of(*sections(results(*rows, finals=finals)))


def page_for(*paths):
    return page_of([each for path in paths for each in sections(read_results(path))])


def main_table(browser, part=".name"):
    return texts(browser, f"#model-1 > .table:nth-child(1 of .table) tbody {part}")


def chart_rows(browser, title):
    """Returns the names along a chart's vertical axis, from the top down."""
    titled = f"starts-with(figcaption, '{title}')"
    figure = browser.find_element("xpath", f"//div[not(@hidden)]/div/figure[{titled}]")
    ticks = sorted(figure.find_elements("css selector", ".ytick text"), key=lambda t: t.rect["y"])
    return [tick.get_attribute("textContent").removesuffix(" †") for tick in ticks]


def scroll_through(browser):
    """Scrolls to each chart that is not drawn yet, and waits for it."""
    for chart in browser.find_elements("css selector", ".chart:empty:not([hidden] *)"):
        browser.execute_script("arguments[0].scrollIntoView()", chart)
        waiting.WebDriverWait(chart, 30, 0.05).until(lambda c: c.find_elements("tag name", "svg"))


def click(browser, xpath):
    element = browser.find_element("xpath", xpath)
    browser.execute_script("arguments[0].scrollIntoView({block: 'center', inline: 'end'})", element)
    element.click()


@pytest.mark.parametrize("width", [1280, 390])
def test_a_troubled_run_leads_with_its_answer_and_keeps_states_in_view(
    browser, show, troubled, width
):
    show(troubled, width=width)
    assert texts(browser, ".headline") == ["Ship onnx-int8."]
    choices = browser.find_element("css selector", ".choices").rect
    assert choices["y"] + choices["height"] < 600
    assert "Faster, but not sound: openvino-int8." in texts(browser, ".verdict p")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script(UNDRAWN) == 0
    assert browser.execute_script(CLIPPED, "figure") == []
    click(browser, "//option[.='batch 16']")
    assert main_table(browser, "td:first-child") == [
        "onnx-int8 batch 16 · sound",
        "onnx-fp32 batch 16 · not checked",
        "eager-fp32 batch 16, baseline · sound",
        "openvino-int8 batch 16 · not sound",
        "eager-bf16 batch 16 · wrong answers",
        "compile-fp32 batch 16 · failed",
        "torchscript-fp32 batch 16 · out of memory",
    ]
    reasons = " ".join(texts(browser, ".reasons li"))
    for reason in ("killed it at 7.9 GB", "C++ compiler", "loses 0.0600", "draws random numbers"):
        assert reasons.count(reason) == 1
    assert texts(browser, ".left-out") == [
        "3 rows at batch 16 did not fit in the time budget: openvino-fp32, aot-fp32 and aot-int8."
    ]
    # Sorted by memory, the first line must still show its batch size and its state.
    click(browser, "//option[@value='']")
    click(browser, "//button[.='peak memory']")
    assert main_table(browser, "td:first-child")[0] == "openvino-int8 batch 1 · not sound"
    place = browser.find_element("css selector", "tbody td:first-child small").rect
    heading = browser.find_element("xpath", "//th[button='peak memory']").rect
    assert 0 <= place["x"] < place["x"] + place["width"] <= heading["x"] < width


def test_a_phone_shows_figures_beside_every_pinned_column(browser, show):
    show(RESULTS / "copyout-gpu.json", RESULTS / "estimates-h100.json", width=390)
    reach = browser.execute_script(REACH)
    assert len(reach) > 10
    assert max(reach) <= 1.01
    assert "eager-fp32, 3×224×224, adamw batch 128" in texts(browser, "td:first-child")
    assert browser.execute_script("return document.documentElement.scrollWidth") == 390
    plots = browser.find_elements("css selector", ".nsewdrag")
    assert min(each.rect["width"] for each in plots) > 120


def test_the_selector_agrees_with_the_charts_and_tables_even_after_back(browser, show, troubled):
    def batch_sizes():
        (chosen,) = browser.find_elements("css selector", "option:checked")
        lines = {
            each.split(" · ")[0].split(",")[0] for each in texts(browser, "td:first-child small")
        }
        ms = "return document.querySelectorAll('[data-charts]:not([hidden]) .chart')[2]"
        return chosen.text, lines, browser.execute_script(f"{ms}.data[0].median[0]")

    views = [(f"batch {n}", {f"batch {n}"}, ms / 3.6) for n, ms in ((1, 52), (16, 780))]
    show(troubled)
    assert batch_sizes() == views[0]
    click(browser, "//option[.='batch 16']")
    assert batch_sizes() == views[1]
    # A page that listens for this is loaded afresh, and the browser then restores its forms.
    browser.execute_script("addEventListener('unload', () => {})")
    browser.get("data:,")
    browser.back()
    assert batch_sizes() in views


def test_charts_and_tables_rank_graphs_as_the_verdict_does_and_lead_with_ms(browser, show):
    # In this older file, drift gives compile-fp8 the higher speed-up and the longer time.
    show(RESULTS.parent / "tests/results/generation-drift.json")
    order = ["compile-int8", "compile-fp8", "compile-bf16", "eager-bf16"]
    assert order[0] in texts(browser, ".headline")[0]
    assert main_table(browser) == order
    assert chart_rows(browser, "Time of a call") == chart_rows(browser, "Latency of") == order
    assert texts(browser, ".textpoint")[:2] == ["325 ms, 14.8×‡", "343 ms, 18.2×‡"]
    assert [each[:6] for each in main_table(browser, "tr:first-child td")[1:3]] == ["325", "14.8×‡"]
    assert not any("Speed-up" in each for each in texts(browser, "figcaption"))


def test_a_final_and_the_limits_outrank_a_longer_bar():
    rows = [row("base"), row("beaten", 2.1), row("damaged", 5, f1=0.5), row("winner", 2)]
    section = section_of(*rows, finals=[final("beaten", "winner", "winner")])
    speedups = group_charts(section, section.groups[0])[0]
    assert speedups["layout"]["yaxis"]["tickvals"] == ["winner", "beaten", "base", "damaged †"]
    assert speedups["data"][0]["x"] == [2, 2.1, 1, 5]
    lines = row_tables(section)[0].lines
    assert [line.name for line in lines] == ["winner", "beaten", "base", "damaged"]
    text = words(page_of([section]))
    assert "a final outranks a speed-up" in text
    assert "‡" not in text


def test_drift_does_not_reorder_the_rows_below_the_leaders():
    def drifted(name, gain, ms):
        return row(name, gain, latency_ms=Latency(median=ms))

    rows = [row("base"), drifted("third", 2, 4), drifted("second", 3, 5), row("first", 9)]
    section = section_of(*rows)
    order = [each.name for each in section.ranked(section.groups[0])]
    assert order == ["first", "second", "third", "base"]


def test_rows_with_no_speed_up_are_charted_by_their_times():
    gone = row("base", status="oom", reason="too large", latency_ms=None)
    rows = (dataclasses.replace(each, speedup=None) for each in (gone, row("a", 2), row("b", 4)))
    section = section_of(*rows)
    bars = group_charts(section, section.groups[0])[0]["data"][0]
    assert (bars["y"], bars["x"]) == (["b", "a"], [3, 6])


def test_the_verdicts_terms_are_explained(troubled, capsys):
    limits = ["--max-f1-drop=0.02", "--min-agreement=0.95"]
    assert main(["report", str(troubled), "--format=html", *limits]) == 0
    explained = dict(re.findall(r"<dt>(.*?)\.</dt> <dd>(.*?)</dd>", capsys.readouterr().out))
    assert "eager PyTorch in FP32" in explained["The baseline"]
    assert "F1 may fall by at most 0.02 and at least 95% of" in explained["The limits"]
    assert "within the limits" in explained["Sound"]
    assert "tie-break" in explained["The final"]


@pytest.mark.parametrize(
    ("quality", "params", "typed", "limits"),
    [
        ({"agreement": 1}, {}, {}, "at least 99% of predictions must agree with the baseline's"),
        (
            {"cosine": 1, "output_error": 0},
            {},
            {},
            "the cosine similarity must be at least 0.99 and the output error must be at most 0.1",
        ),
        (
            {"perplexity": 9, "perplexity_ratio": Interval(value=1, low=1, high=1), "agreement": 1},
            {},
            {},
            "perplexity may rise by at most 2%",
        ),
        (
            {"f1": 1, "f1_change": Interval(value=0, low=0, high=0), "agreement": 1},
            {},
            {"max_metric_drop": 0.05},
            "F1 may fall by at most 0.05",
        ),
        (
            {"agreement": 1},
            {"random_weights": True},
            {},
            "none applies, since no score can show a loss",
        ),
    ],
)
def test_only_the_limits_that_apply_are_named(quality, params, typed, limits):
    found = results(row("base", quality=Quality(examples=9, **quality), params=params))
    found = dataclasses.replace(found, limits=Limits().with_options(typed))
    assert terms(sections(found))["The limits"][1:] == [f"Here {limits}."]


def test_each_doubt_appears_once_and_many_are_folded(troubled):
    html = page_for(troubled, DRIFTED, RESULTS / "gpu-cnns.json", RESULTS / "gpu-distilbert.json")
    (folded,) = re.findall(r'(?s)<details class="doubts">.*?</details>', html)
    doubts, text = words(folded), words(html)
    assert doubts.count("resnet18 on AMD EPYC: The machine drifted") == 1
    assert doubts.count("net on A CPU: 450 examples are too few") == 1
    assert text.count("The machine drifted") == doubts.count("The machine drifted")
    # The verdict says these itself, and a warning about the winner is never folded.
    assert "weights are random" not in doubts
    assert (text.count(FROZEN_BRANCH), doubts.count(FROZEN_BRANCH)) == (1, 0)
    assert text.count("‡ The baseline waits") == 1


def test_a_row_that_only_real_data_could_confirm_is_not_called_unsound():
    unlabelled = {"f1": None, "params": {"dataset": "generated reviews"}}
    section = section_of(row("base", **unlabelled), row("int8", 5, agreement=0.9, **unlabelled))
    text = words(page_of([section]))
    assert "int8 batch 4 · needs real data" in text
    assert "photofinish run net --data YOUR_DATA --backends int8" in text
    assert "not sound" not in text.lower()


def test_an_older_log_shows_its_mean_times_and_its_memory(tmp_path):
    entries = [
        {"benchmark_name": name, "batch_size": 1, "max_memory_usage": 700}
        | {"mean_inference_time_per_batch": ms}
        for name, ms in (("BenchmarkCUDA", 8), ("BenchmarkTensorRT", 2))
    ]
    (path := tmp_path / "benchmark_log.json").write_text(json.dumps({"resnet": entries}))
    (section,) = map(RankedSection.of, sections(read_results(path)))
    (table,) = row_tables(section)
    assert [line.cells[0].number for line in table.lines] == [2, 8]
    assert (table.headings[1][0], table.headings[-1][0]) == ("mean time", "allocated by PyTorch")
    assert words(page_for(path)).count("not checked: it comes from an older log") == 1


def test_rows_that_a_budget_left_out_are_summed_up(troubled):
    text = words(page_for(troubled))
    assert "time budget left out 3 of 18 rows" in text
    assert (text.count("aot-fp32"), text.count("timeout"), text.count("60 s")) == (1, 0, 0)


@pytest.mark.parametrize(
    "path", [*sorted(FROZEN.glob("*.json")), RESULTS / "gpu-digits.json"], ids=lambda p: p.stem
)
def test_every_column_of_figures_names_its_unit(path):
    html = page_of(sections(read_results(path), prices={"": 1}))
    unit = re.compile(r"<small>|\bms\b|MB|/s|FLOP|\bW\b|°C|MHz")
    for title, head, body in re.findall(
        r'(?s)<table aria-label="(.*?)">(.*?)<tbody>(.*?)</tbody>', html
    ):
        headings = re.findall(r"<th .*?</th>", head)
        for line in body.split("<tr ")[1:]:
            for heading, cell in zip(headings, line.split("<td")[1:], strict=True):
                if re.match(r' data-number="[^"]*">[\d,.]+\s*<', cell):
                    assert unit.search(heading + title) or words(heading) in COUNTS


@pytest.mark.parametrize(
    "path",
    [
        *(RESULTS / f"{name}.json" for name in ("training-gpu-resnet50", "generation-gpu-llama")),
        RESULTS / "capacity-gpu.json",
        *(FROZEN / f"{name}.json" for name in ("inference", "training", "estimate", "copyout")),
    ],
    ids=lambda path: path.stem,
)
def test_the_page_holds_the_diagnosis_roofline_estimates_and_energy_of_the_full_report(path):
    found = sections(read_results(path))
    markdown, text = report(found), words(page_of(found))
    titles = "Energy|What holds|The GPU under|Estimated against|Peak memory in|By module|GB/s"
    tables = re.findall(rf"(?s)\*\*(?:{titles}).*?\n\n(.*?)(?:\n\n|$)", markdown)
    assert tables
    figures = {each for table in tables for each in re.findall(r"\d[\d,.]*\d", table)}
    assert figures <= set(re.findall(r"\d[\d,.]*\d", text))
    for diagnosis in re.findall(r"(?m)^- Diagnosis. (.*)", markdown):
        assert diagnosis.replace("\\", "") in text


def test_machines_are_compared_by_cost_and_every_chart_is_drawn(browser, show):
    files = DRIFTED, RESULTS / "gpu-cnns.json"
    show(*files, "--price-per-hour=cpu=0.1,H200=4")
    assert texts(browser, "h2")[:2] == ["Verdict", "Across machines"]
    assert texts(browser, "#machines figcaption") == ["Throughput", "Cost of a million inferences"]
    # A batch of 64 takes 0.8399 ms, so a million samples take 13.1 s of an hour that costs 4.
    assert texts(browser, "#machines tbody tr:first-child td")[:2] == [
        "NVIDIA H200 compile-fp16, batch 64 · not checked",
        "0.0146",
    ]
    assert (
        "cost 0.476 at batch 1 and 0.394 at batch 16, in the price's currency"
        in texts(browser, ".verdict")[0]
    )
    assert {"Latency against F1", "Peak memory against batch size"} < set(
        texts(browser, "figcaption")
    )
    click(browser, "//option[.='batch 16']")
    scroll_through(browser)
    assert browser.execute_script(UNDRAWN) == 0
    assert "cost on AMD EPYC and NVIDIA H200, give --price-per-hour" in words(page_for(*files))


def test_the_contents_reach_every_section_from_the_end_of_a_long_page(browser, show):
    names = ("cpu-resnet18", "gpu-cnns", "estimates-h100")
    show(*(RESULTS / f"{name}.json" for name in names), width=390)
    browser.execute_script("scrollTo(0, document.body.scrollHeight)")
    browser.find_element("xpath", "//summary[.='Contents']").click()
    assert texts(browser, "nav a:not(.part)") == texts(browser, "h2")
    broken = "return [...document.links].filter(link => !document.querySelector(link.hash)).length"
    assert browser.execute_script(broken) == 0
    browser.find_element("link text", "Across machines").click()
    top = "return document.querySelector('#machines h2').getBoundingClientRect().top"
    assert 40 <= browser.execute_script(top) < 200
    assert texts(browser, "nav a") == []


def test_printing_draws_every_chart_within_the_paper(browser, show, troubled):
    show(troubled, FROZEN / "generation.json", FROZEN / "estimate.json", width=390)
    record = """
    addEventListener('beforeprint', () => window.widths = [...document.querySelectorAll('.chart')]
        .filter(chart => !chart.closest('[hidden]')).map(chart => chart.layout?.width))
    """
    browser.execute_script(record)
    assert base64.b64decode(browser.print_page()).startswith(b"%PDF")
    assert set(browser.execute_script("return window.widths")) == {340, 680}
    assert browser.execute_script(CLIPPED, "figure") == []
    # A4 paper has 703 pixels between its margins.
    paper = {"width": 703, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_script("dispatchEvent(new Event('beforeprint'))")
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    try:
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", paper)
        assert browser.execute_script(CLIPPED, "figure, table") == []
        assert len(main_table(browser)) == 15
        assert texts(browser, ".doubts li")
    finally:
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})


def test_training_and_estimates_get_their_charts(browser, show, measure, tmp_path):
    (step,) = measure(":residual", scenario="training", preflight=True).rows
    state = [Reading(time_s=at, power_w=300, throttle=["thermal"]) for at in (0, 1)]
    watched = dataclasses.replace(step, telemetry=state)
    show(save(tmp_path / "a.json", watched), FROZEN / "estimate.json")
    assert {
        *("The step's phases", "Roofline, under the measured ceilings", "Power"),
        "Estimated memory at the peak, by category",
        "Estimated memory at the peak, by category, and what the device holds",
    } < set(texts(browser, "figcaption"))
    scroll_through(browser)
    assert browser.execute_script(UNDRAWN) == 0


def test_every_row_has_its_box_with_or_without_outliers(browser, show, tmp_path):
    calls = {"base": [4, 5, 6, 7], "same": [5, 5], "once": [5], "spiky": [4, 5, 5, 6, 90]}
    rows = [row(name, latency_ms=Latency(median=5, rounds=[ms])) for name, ms in calls.items()]
    show(save(tmp_path / "a.json", *rows))
    boxes = waiting.WebDriverWait(browser, 30, 0.05).until(lambda b: texts(b, ".boxlayer .box"))
    assert len(boxes) == len(calls)
    assert len(texts(browser, ".boxlayer .point")) == 1


def test_tables_show_that_they_sort_and_put_empty_cells_last(browser, show, tmp_path):
    gone = row("gone", status="oom", reason="too large", latency_ms=None)
    rows = gone, row("base"), row("a", 6, f1=0.5), row("b", 0.01)
    show(save(tmp_path / "a.json", *rows), FROZEN / "estimate.json")
    marks = """
    return [...document.querySelectorAll('th')]
        .map(each => getComputedStyle(each.querySelector('button'), '::after').content.at(-2))
    """
    assert set(browser.execute_script(marks)) == {"↕"}
    for mark, order in zip("▲▼↕", ("a base b", "b base a", "base b a"), strict=True):
        click(browser, "//button[.='median time']")
        assert main_table(browser) == [*order.split(), "gone"]
        assert browser.execute_script(marks)[1] == mark
    assert "gone at batch 4, oom: too large" in texts(browser, "li")
    click(browser, "//button[.='total']")
    totals = texts(browser, "#tables-1 .table:nth-child(1 of .table) td:nth-child(2)")
    assert len(set(totals)) > 1
    assert totals == sorted(totals, key=float)


def test_users_text_stays_text(browser, show, tmp_path):
    names = ["<script>", "</script><script>window.ran=1</script>", "a|b", "=1+1", "<b>x</b>&lt;"]
    fields = {"model": names[1], "params": {"dataset": names[1]}, "ran": {names[1]: names[1]}}
    show(save(tmp_path / "a.json", *(row(name, 1 + i, **fields) for i, name in enumerate(names))))
    assert browser.execute_script("return window.ran") is None
    assert main_table(browser) == names[::-1]
    assert set(names) < set(texts(browser, ".legendtext"))
    assert texts(browser, "h3")[0] == f"{names[1]} on A CPU"


def test_the_pareto_front_drops_what_is_slower_and_no_better():
    points = [(1, 0.7), (2, 0.9), (2, 0.8), (3, 0.9), (4, 0.85), (5, 0.91)]
    assert pareto_front(points) == [(1, 0.7), (2, 0.9), (5, 0.91)]
