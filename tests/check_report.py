"""`report.html`, in headless Chromium. `make check-docs` runs these."""

import re

import pytest
from conftest import PHONE, WIDE, tool
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "mine.ini").write_text(
        "[tiny]\ndescription = Only a test.\n"
        "[tiny.runs]\ndataset = digits\nepochs = 2\nmethod = sgd, eksgld\n"
        "[tiny.fits]\nstudy = bnn\nmethod = la-kfac\nmap_epochs = 100\nsamples = 10"
    )
    flags = "--settings", "mine.ini", "--preset", "tiny", "--out", "store"
    status, output = tool("ngld-nb", "reproduce", *flags, cwd=folder)
    assert status == 0, output
    return (folder / "store/report.html").as_uri()


@pytest.fixture(params=[PHONE, WIDE], ids=["phone", "wide"])
def tab(request, browser, report):
    tab = browser.new_page(viewport=request.param)
    tab.goto(report)
    return tab


def test_it_opens_with_what_was_run_and_found(tab):
    for text in ("Only a test.", "Runs: 2", "The most accurate is released", "Configurations: 1"):
        expect(tab.locator("header").get_by_text(text)).to_be_in_viewport()
    assert tab.evaluate("document.documentElement.scrollWidth - innerWidth") == 0


def test_the_contents_lead_to_each_studys_sections(tab):
    tab.locator("nav").get_by_text("Verdicts").last.click()
    expect(tab.locator("article").last.get_by_role("heading", name="Verdicts")).to_be_in_viewport()
    assert tab.locator("nav a").count() == tab.locator("article :is(h1, h2)").count()


def test_no_column_has_a_raw_name(tab):
    names = tab.locator("th").all_inner_texts()
    assert len(names) > 50 and [n for n in names if re.search(r"_|^[a-z]+$", n)] == []


def test_a_figure_names_what_it_lacks_and_can_be_enlarged(tab):
    figure = tab.locator("img[data-file='figure12.png']")
    assert "No results for: AF#2, AF#3, AF#4." in figure.get_attribute("alt")
    before = figure.bounding_box()["width"]
    figure.click()
    assert figure.bounding_box()["width"] > 1.2 * before
