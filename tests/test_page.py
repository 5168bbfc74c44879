"""The example study from checkpoints to its page, driven in a real browser."""

import contextlib
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, cli
from playwright.sync_api import sync_playwright

TRACES = (
    "kind => [...document.querySelectorAll('#charts > div')].flatMap(c "
    "=> c.data).filter(t => t.meta === kind)"
)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not installed")
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=chromium)) as opened,
    ):
        yield opened


@contextlib.contextmanager
def visit(browser, path, width=1280):
    page, trouble = browser.new_page(viewport={"width": width, "height": 900}, offline=True), []
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url),
    )
    page.goto(Path(path).absolute().as_uri())
    yield page
    assert not trouble
    page.close()


def test_the_example_study_ends_in_a_page_that_plays_films(browser):
    shutil.copytree(ROOT / "checkpoints", "checkpoints")
    Path("examples").mkdir()
    Path("examples/study.toml").write_text(
        "max_frames = 300\n" + (ROOT / "examples/study.toml").read_text()
    )
    cli("batch", "examples/study.toml")
    assert len(list(Path("examples/out/films").glob("*.gif"))) == 4
    with visit(browser, shutil.move("examples/out/report", "sent") + "/index.html") as page:
        assert len(page.evaluate(TRACES, "run")) == 2
        point = page.locator("#charts .point").nth(2).bounding_box()
        page.mouse.click(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2)
        page.wait_for_function("document.querySelector('#player[open] img')?.naturalWidth === 320")
        assert page.inner_text("#player-title") == "dqn_pong, 200k steps"
        page.keyboard.press("Escape")
        page.click("#runs summary >> nth=0")
        assert all(
            word in page.inner_text("#runs details >> nth=0")
            for word in ("no-ops", "axes=transposed", "frame cap")
        )


@pytest.fixture
def report():
    names = ("<script>alert(1)</script>", "b</script><b>", "%{x}")
    rows = [
        f"{name},{game},{seed},{(i * 7 % 5 + seed) * step},{step}"
        for i, name in enumerate(names)
        for game in ("pong", "boxing")
        for seed in (1, 2, 3)
        for step in (1, 10)
    ]
    Path("scores.csv").write_text("\n".join(["algorithm,game,seed,score,step", *rows]))
    cli("report", "scores.csv", "--replicates", 100)
    return "report/index.html"


def test_toggling_grouping_the_log_axis_and_sorting(browser, report):
    with visit(browser, report) as page:
        assert len(page.evaluate(TRACES, "run")) == 18
        assert page.locator(".legendtext").all_text_contents()[:3] == [
            "%{x} (n=3)",
            "<script>alert(1)</script> (n=3)",
            "b</script><b> (n=3)",
        ]
        assert page.evaluate(TRACES, "band")[0]["y"][0] == pytest.approx(6 - 2.484, abs=1e-3)
        page.uncheck("input[name=seed][value='3']")
        page.uncheck("input[name=game][value=boxing]")
        assert [trace["y"] for trace in page.evaluate(TRACES, "mean")] == [
            [5.5, 55],
            [1.5, 15],
            [3.5, 35],
        ]
        page.select_option("#group", "seed")
        assert [trace["name"] for trace in page.evaluate(TRACES, "mean")] == ["1 (n=3)", "2 (n=3)"]
        page.check("#log-x")
        assert page.evaluate("document.querySelector('#charts > div').layout.xaxis.type") == "log"
        for descending in (True, False):
            page.click("#aggregates th >> nth=1")
            values = page.eval_on_selector_all(
                "#aggregates td:nth-child(2)", "cells => cells.map(c => +c.dataset.value)"
            )
            assert values == sorted(values, reverse=descending)


def test_the_page_fits_a_phone(browser, report):
    with visit(browser, report, width=375) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
