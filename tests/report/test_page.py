import json
import shutil

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import longplay
from longplay.report.page import Report, scale_intervals

MARKUP = "<img src=x onerror=alert(1)>"
CHROMIUM_FLAGS = ["--no-sandbox", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
VIEWPORT = {"width": 360, "height": 740}


def test_intervals_and_zero_share_one_axis():
    bounded, unbounded = scale_intervals([{"mean": 1, "low": -1, "high": 3}, {"mean": 2, "low": None, "high": None}])
    assert bounded == {"low": 0, "mean": 50, "high": 100, "zero": 25}
    assert unbounded["high"] == 75


@pytest.mark.reported
def test_page_renders_in_browser_without_user_ids_or_injected_markup(trained, feed, tmp_path):
    """The report has the planner's verdict, and the evidence from a log with private ids and markup in its tags."""
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("needs chromium")
    events, items = feed
    events = events.with_columns(user_id=pl.format("secret-{}", "user_id"))
    items = items.with_columns(pl.col("tags") + MARKUP * 2)
    log = longplay.read_log(events, items=items)
    model = longplay.train(log, "popularity")
    model.report["verdict"] = trained("auto").report["verdict"]
    model.report["user_model"] = trained("auto").report["user_model"]
    model.save(tmp_path)
    page_path = tmp_path / "report.html"
    assert json.loads((tmp_path / "report.json").read_text()) == model.report
    for text in (page_path.read_text(), json.dumps(model.report), log._repr_html_()):
        assert "secret" not in text
    assert model._repr_html_() in Report(model.report).render_html()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport=VIEWPORT, offline=True)
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(page_path.as_uri())
        assert page.locator("h1").inner_text() == "Planner against myopic: better"
        assert page.locator("h1").bounding_box()["y"] < 100
        headings = set(page.locator("h2").all_inner_texts())
        assert headings > {"The permutation check", "Why users leave", "Held-out ranking", "What no log can rule out"}
        assert MARKUP in page.locator("body").inner_text()
        assert page.locator("img, script").count() == 0
        assert requested_urls == [page_path.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") == VIEWPORT["width"]
        assert page.pdf().count(b"/Type /Page\n") > 2
