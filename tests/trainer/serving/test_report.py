import json
import re
import shutil

import numpy as np
import pytest

from tests.support.jobs import read_json

NAME = '<a href="x">&amp;</a></script><img src=x onerror="window.ran=1">'
LINE = "<script>window.ran=1</script>"


@pytest.fixture(scope="module")
def run(shop, tmp_path_factory):
    """A run whose label, one slot and one rejected line all look like markup."""
    folder = tmp_path_factory.mktemp("report")
    rows = shop.draw(2000, seed=0)
    rows[5]["price"] = LINE
    slots = [
        {"name": f"{NAME}!", "kind": "label", "column": "click"},
        {"name": NAME, "kind": "sparse", "column": "city"},
        {"name": "price", "kind": "dense", "transform": "standardize"},
    ]
    settings = [f"data.train={shop.write(folder / 'rows.csv', rows)}", "data.max_bad_lines=1"]
    return shop.train(folder / "run", *settings, "eval.every_steps=8", slots=slots)


@pytest.fixture(scope="module")
def stopped(shop, tmp_path_factory):
    settings = ["eval.every_steps=8", "train.epochs=9", "train.early_stopping.patience=3"]
    return shop.train(tmp_path_factory.mktemp("stopped"), *settings, "eval.group_by=item")


def charts_of(run):
    found = re.search(r"(?m)^  (\[\[.*)\.forEach", (run / "report.html").read_text())[1]
    return {title: (traces, layout) for title, traces, layout in json.loads(found)}


def test_the_page_holds_the_runs_figures_and_no_markup_of_the_users(run, shop):
    page = (run / "report.html").read_text()
    assert f"{read_json(run / 'summary.json')['valid']['auc']:.4f}" in page
    assert "<img src=x" not in page and LINE not in page
    assert "&lt;script&gt;window.ran=1" in page

    (curve, _), _ = charts_of(run)["Calibration on the validation data"]
    scores = shop.scores(run)[:, 0]
    labels = np.array([int(row["click"]) for row in shop.rows])
    tenths = np.argsort(scores).reshape(10, -1)
    np.testing.assert_allclose(curve["x"], scores[tenths].mean(axis=1), atol=0.01)
    np.testing.assert_allclose(curve["y"], labels[tenths].mean(axis=1), atol=0.05)


def test_the_curves_include_gauc_and_mark_the_step_that_was_kept(stopped, run):
    summary, charts = read_json(stopped / "summary.json"), charts_of(stopped)
    (gauc,), kept = charts["GAUC"][0], summary["best_step"]
    assert gauc["y"][gauc["x"].index(kept)] == summary["valid"]["gauc"]
    assert kept < gauc["x"][-1] == summary["steps"]
    for title in "AUC", "GAUC", "Log loss":
        assert [(line["x0"], line["x1"]) for line in charts[title][1]["shapes"]] == [(kept, kept)]
    assert "GAUC" not in charts_of(run) and "shapes" not in charts_of(run)["AUC"][1]


def test_a_followed_run_lists_its_partitions(published):
    page = (published[0].parents[1] / "report.html").read_text()
    assert all(f"<td>{folder.name}</td>" in page for folder in published)


@pytest.mark.long
def test_a_browser_draws_it_offline_and_keeps_text_as_text(run, stopped):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs Chromium on the PATH: make browser"
    events = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(offline=True)
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("console", lambda message: events.append(message.text))
        page.on("request", lambda request: events.append(request.url))
        page.goto((run / "report.html").as_uri())

        def chart(title):
            return page.locator("section", has=page.get_by_role("heading", name=title))

        for title in "AUC", "Log loss", "Calibration", "Table growth", "Where the time went":
            chart(title).locator(".trace").first.wait_for(state="attached")
        assert chart("The largest tables").locator(".ytick").text_content() == f"embedding/{NAME}"
        assert chart("Calibration").locator(".legendtext").first.text_content() == f"{NAME}!"
        assert LINE in page.inner_text("#rejected")
        assert "trained\t1,999\nrejected\t1\n" in page.inner_text("#ledger")
        assert "Workers spent" in page.inner_text("#run")
        assert page.locator("a, img").count() == 0 and page.evaluate("window.ran") is None
        page.set_viewport_size({"width": 380, "height": 800})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 380")
        page.goto((stopped / "report.html").as_uri())
        chart("GAUC").locator(".shapelayer path").first.wait_for(state="attached")
        kept = read_json(stopped / "summary.json")["best_step"]
        assert chart("GAUC").locator(".legendtext").last.text_content() == f"kept: step {kept}"
    assert events == [(folder / "report.html").as_uri() for folder in (run, stopped)]
