"""The HTML page, in headless Chromium. It needs `chromium` on the PATH, and the `browser` extra."""

import shutil
import sys

import numpy as np
import pytest
from fixtures import MODELS

import graphrt as rt
from graphrt import ops
from graphrt.drawing.boxes import Box, Fold, find_folds
from graphrt.drawing.graphviz import lay_out

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
SLY = '</script><img src=x onerror="document.title=1">&lt;$data\u2028'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a document, and fails if it raises or asks for anything else."""
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.endswith("page.html") or faults.append(request))

    def show(document):
        (tmp_path / "page.html").write_text(document, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    assert not faults


@pytest.mark.slow
def test_folding_search_details_and_the_arena(show):
    page = show(rt.inspect(rt.load(MODELS / "bert", precision="int16")).page("the cat"))
    assert page.locator(".box:has-text('soft_max')").count() == 1  # Of two layers.
    assert page.locator("select option").all_inner_texts() == ["× 2, showing 0", "× 2, showing 1"]

    page.fill("#search", "mul_mat layer.1.attention.self.key.weight")
    page.press("#search", "Enter")
    assert page.input_value("select") == "1"
    details = page.inner_text("#details")
    assert all(
        fact in details for fact in ("f32[n, 32]", "bert.py:", "q, k, v = ", "dense_1", "µs")
    )
    page.select_option("select", "0")
    assert "layer.0.attention.self.key.weight" in page.inner_text("#details")

    page.click(".box:has-text('soft_max')")
    page.click("#details a:has-text('attention_')")
    assert page.inner_text("[aria-pressed=true]") == "Kernels"
    assert "GOP/s" in page.inner_text("#details") and "fused in" in page.inner_text("#details")

    page.click("text=Memory")
    assert page.locator(".bar").count() > 10
    page.locator(".bar.attention").first.click()
    assert "attention_" in page.inner_text("#details h2")


def sly_graph():
    g = rt.Graph()
    x = g.input(SLY, ("n", 3))
    g.output(SLY, ops.relu(x * g.constant(SLY, np.ones(3))).named(f"{SLY}!"))
    return g


@pytest.mark.slow
def test_names_stay_text(show):
    page = show(rt.inspect(sly_graph()).page())
    page.fill("#search", "onerror relu")
    page.click("#results a")
    assert SLY.strip() in page.text_content("#details")
    assert page.locator("img").count() == 0 and page.title().startswith("graph, f32")


@pytest.mark.slow
def test_a_graph_shows_itself_in_a_notebook(show):
    page = show(f"<meta charset=utf-8>{sly_graph()._repr_html_()}")
    inside = page.frame_locator("iframe")
    inside.locator(".box:has-text('relu')").click()
    assert "f32[n, 3]" in inside.locator("#details").inner_text()
    assert page.locator("img").count() == inside.locator("img").count() == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_a_layout_runs_downwards_and_a_frame_holds_its_boxes(monkeypatch, frozen):
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    placed = lay_out(dict.fromkeys(range(3), (50, 20)), [(0, 1), (1, 2)], [[1]])
    first, second, third = (box[1] for box in placed["boxes"].values())
    ((_, top, _, height),) = placed["frames"]
    assert first < top < second < top + height < third
    assert [arrow["ends"] for arrow in placed["arrows"]] == [[0, 1], [1, 2]]


def test_the_largest_repeats_are_folded():
    letters = "xy" + "abcab" * 3 + "ab" + "z" + "defg" * 2 + "qqq"
    boxes = [Box(str(n), [], "", [], letter) for n, letter in enumerate(letters)]
    assert find_folds(boxes) == [Fold(2, 5, 3), Fold(20, 4, 2)]
