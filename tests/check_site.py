"""The built site, in headless Chromium. `make check-docs` builds it and runs these."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urldefrag

import numpy as np
import pandas as pd
import pytest
from conftest import PHONE, ROOT, WIDE, tool
from matplotlib.image import imread
from playwright.sync_api import expect
from test_layout import PUBLIC
from test_reference import PAGES as REFERENCE

from tools.links import as_page, notebooks
from tools.site import MARKDOWN

PAGES = [as_page(path) for path in [*notebooks(), *MARKDOWN]]
SURVEY = """async () => {
  await document.fonts.ready;
  const all = query => [...document.querySelectorAll(query)];
  const box = node => node.getBoundingClientRect();
  const [search] = all('.quarto-search-button');
  const prose = document.querySelector('main').cloneNode(true);
  prose.querySelectorAll('pre, code, .katex, script').forEach(node => node.remove());
  return {
    typeset: all('.math .katex').length,
    untypeset: all('.math').filter(m =>
      !m.querySelector('.katex') || m.querySelector('.katex-error')
      || m.innerHTML.includes('#cc0000')).map(m => m.textContent),
    raw: prose.textContent.match(/\\$\\S[^$]*\\$|\\]\\([^)]*\\)|#\\|/g) || [],
    loose: prose.textContent.match(/\\d ± \\d/g) || [],
    covered: all('header .breadcrumb-item').filter(crumb => box(crumb).right > box(search).left)
      .map(crumb => crumb.textContent),
    images: all('img').length,
    broken: all('img').filter(image => !image.naturalWidth).map(image => image.src),
    cut: all('.katex-display').filter(m => m.scrollWidth > m.clientWidth).map(m => m.textContent),
    tiny: all('.katex-display').filter(m => parseInt(m.style.fontSize) < 60)
      .map(m => m.textContent),
    undescribed: all('main img').filter(image => image.alt.length < 20
      || !image.closest('a.lightbox') || !image.closest('figure')?.querySelector('figcaption'))
      .map(image => image.src),
    lost: all('main section.level2').length > 0 && !box(all('#TOC-body')[0]).height,
    links: all('a[href]').map(a => a.href),
    ids: all('[id]').map(node => node.id),
    overflow: document.documentElement.scrollWidth - window.innerWidth,
  };
}"""


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def site():
    """The site's address. It lies under a folder, as it does on GitHub Pages."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=ROOT)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/_docs/"
        server.shutdown()


def visit(browser, site, faults, **options):
    """A tab that can reach only the site, and notes whatever else it is asked to fetch."""

    def refuse(route):
        faults.append(f"fetches {route.request.url}")
        route.abort()

    tab = browser.new_page(**options)
    tab.route(lambda url: not url.startswith(site), refuse)
    tab.on("response", lambda r: r.status < 400 or faults.append(f"{r.status} for {r.url}"))
    tab.on("pageerror", lambda error: faults.append(str(error)))
    return tab


@pytest.fixture(scope="module")
def surveys(browser, site):
    faults, found = [], {}
    tab = visit(browser, site, faults, viewport=PHONE)
    for page in PAGES:
        tab.goto(site + page)
        found[page] = tab.evaluate(SURVEY) | {"faults": faults.copy()}
        faults.clear()
    return found


FAULTS = "faults untypeset raw loose covered broken overflow cut tiny undescribed lost"


@pytest.mark.parametrize("kind", FAULTS.split())
def test_no_page_has(kind, surveys):
    assert {page: survey[kind] for page, survey in surveys.items() if survey[kind]} == {}


def test_equations_and_images_were_there_to_check(surveys):
    assert surveys["langevin/sde.html"]["typeset"] > 20
    assert (
        surveys["report_bnn.html"]["images"] >= 12 and surveys["report_eksgld.html"]["images"] >= 5
    )


def test_no_figure_of_a_report_runs_off_its_edge():
    figures = {path: imread(path) for path in ROOT.glob("_docs/papers/*/figures/figure*.png")}
    edges = {path: [a[0], a[-1], a[:, 0], a[:, -1]] for path, a in figures.items()}
    assert len(figures) > 30
    assert [path.name for path, sides in edges.items() if min(map(np.min, sides)) < 0.98] == []


def test_internal_links_resolve(surveys, site):
    def resolves(link):
        path, fragment = map(unquote, urldefrag(link.removeprefix(site)))
        if (page := re.sub("(^|/)$", r"\1index.html", path)) in surveys:
            return not fragment or fragment in surveys[page]["ids"]
        copy = path.startswith("notebooks/") or not path.endswith((".ipynb", ".md"))
        return copy and (ROOT / "_docs" / path).is_file()

    links = {(page, link) for page, survey in surveys.items() for link in survey["links"]}
    internal = [(page, link) for page, link in links if "//127.0.0.1" in link]
    assert len(internal) > 1000
    assert [(page, link) for page, link in internal if not resolves(link)] == []


@pytest.fixture
def opened(browser, site):
    """A function that opens a page. The test fails if the page then does anything wrong."""
    faults, tabs = [], []

    def open_page(page="", **options):
        tabs.append(visit(browser, site, faults, **{"viewport": WIDE} | options))
        tabs[-1].goto(site + page)
        return tabs[-1]

    yield open_page
    for tab in tabs:
        tab.close()
    assert not faults


def search(tab, words):
    """The addresses that a search shows, best first."""
    tab.locator("#quarto-search input").fill(words)
    links = tab.locator(f'a.search-result-link[href*="q={words}"]')
    links.first.wait_for()
    found = links.evaluate_all("links => links.map(link => link.href)")
    return [re.sub(r".*/_docs/|\?q=[^#]*", "", link) for link in found]


def test_search_finds_a_page(opened):
    tab = opened()
    search(tab, "thermostat")
    tab.locator(".search-result-link", has_text="SGHMC and SGNHT").first.click()
    tab.wait_for_url("**/optim/momentum.html*")


def test_search_finds_the_real_reports(opened):
    tab = opened()
    pages = list(dict.fromkeys(link.split("#")[0] for link in search(tab, "report")))
    assert sorted(pages[:2]) == ["report_bnn.html", "report_eksgld.html"]
    assert "papers/eksgld/index.html#table-2" in search(tab, "Table 2")[:6]


def test_search_finds_every_public_name(opened):
    tab, missed = opened(), {}
    for module, names in PUBLIC.items():
        for name in names.split():
            found = search(tab, name)[:6]
            if f"reference/{REFERENCE[module]}.html#{name.lower()}" not in found:
                missed[name] = found
    assert missed == {}
    assert search(tab, "fit")[:2] == ["reference/fit.html", "reference/fit.html#fit"]


def test_table_2_is_two_clicks_from_the_front_page(opened):
    tab = opened()
    tab.locator("main").get_by_text("beside the published values").click()
    tab.locator("#TOC").get_by_text("Table 2: accuracy").click()
    table = tab.locator("#table-2-accuracy-and-calibration table", has_text="65.30")
    ours = pd.read_csv(ROOT / "papers/eksgld/tables/table2.csv")
    ours = ours.query("method == 'EKSGLD' and variant == 'released' and accuracy_published == 65.3")
    expect(table).to_contain_text(f"{ours.accuracy.item():.2f}")
    benchmark = opened("report_bnn.html").locator("#table-2-the-best-step-size")
    expect(benchmark.locator("tr", has_text="SWAG").first).to_contain_text("[0.20]")


@pytest.mark.parametrize("study", ["eksgld", "bnn"])
def test_a_claim_has_its_evidence_and_its_verdict(study, opened):
    cards = opened(f"studies/{study}/claims.html").locator(".claim").all_inner_texts()
    cards = [" ".join(card.split()) for card in cards]
    for row in pd.read_csv(ROOT / f"papers/{study}/claims.csv").itertuples():
        parts = row.claim.split(" [")[0], row.criterion, row.evidence, row.verdict
        assert any(all(" ".join(part.split()) in card for part in parts) for card in cards), row


def test_the_front_page_says_how_to_get_the_code(opened):
    install = opened().locator("#install")
    expect(install).to_contain_text("pip install")
    assert "git clone " in install.inner_text() or install.locator("a[href$='.tar.gz']").count()


@pytest.mark.parametrize(
    "page", ["langevin/rules", "preconditioners/ekfac", "metrics/ood", "runs/progress"]
)
def test_a_page_runs_as_copied(page, opened, tmp_path):
    tab = opened(f"{page}.html", permissions=["clipboard-read", "clipboard-write"])
    tab.get_by_role("button", name="Copy all the code").click()
    tab.get_by_role("button", name="Copied", exact=True).wait_for()
    code = tab.evaluate("navigator.clipboard.readText()")
    (tmp_path / "copied.py").write_text(f"import matplotlib; matplotlib.use('agg')\n{code}")
    status, output = tool("python", "copied.py", cwd=tmp_path)
    assert status == 0 and "assert" in code, output


def test_a_reference_example_runs_as_copied(opened, tmp_path):
    entry = opened("reference/fit.html").locator("section#fit")
    expect(entry).to_contain_text("batch_size: The most rows")
    (tmp_path / "copied.py").write_text(entry.locator(".cell pre.python").inner_text())
    status, output = tool("python", "copied.py", cwd=tmp_path)
    assert status == 0 and "From " in output, output


def test_a_phone_reaches_the_chapters_and_their_sections(opened):
    tab = opened(viewport=PHONE)
    tab.locator("header .quarto-btn-toggle").first.click()
    for entry in ("The course", "1. Why a posterior", "Priors"):
        tab.locator("#quarto-sidebar").get_by_text(entry, exact=True).first.click()
    tab.locator("#TOC-body").get_by_text("Exercises").click()
    expect(tab.locator("#exercises h2")).to_be_in_viewport()


def test_equations_side_by_side_break_between_them(opened):
    parts = opened("metrics/calibration.html", viewport=PHONE).locator(
        "#the-top-class .broken .katex-base"
    )
    expect(parts).to_contain_text(["ECE=", "MCE=max", "OE="])


LIGHTNESS = """query => {
  const node = document.querySelector(query);
  const level = colour => colour.match(/[\\d.]+/g).slice(0, 3).reduce((a, b) => +a + +b) / 765;
  let behind = node;
  while (getComputedStyle(behind).backgroundColor.endsWith(', 0)')) behind = behind.parentElement;
  return [level(getComputedStyle(node).color), level(getComputedStyle(behind).backgroundColor)];
}"""


@pytest.mark.parametrize(("scheme", "sign"), [("light", -1), ("dark", 1)])
def test_text_stands_out_in_both_modes(scheme, sign, opened):
    tab = opened("course/posterior.html", color_scheme=scheme)
    for query in (
        "main p",
        "pre.python code",
        ".cell-output pre code",
        "main td",
        "figcaption",
        "summary",
        ".katex",
    ):
        ink, paper = tab.evaluate(LIGHTNESS, query)
        assert sign * (ink - paper) > 0.4, query


@pytest.mark.parametrize("page", ["report_bnn.html", "langevin/sde.html"])
def test_a_click_enlarges_a_figure(page, opened):
    tab = opened(page, viewport={"width": 1100, "height": 1000})
    figure = tab.locator("main img").first
    figure.click()
    enlarged = tab.locator(".gslide.current img")
    expect(enlarged).to_be_visible()
    tab.wait_for_timeout(1000)  # it grows
    assert enlarged.bounding_box()["width"] > 1.2 * figure.bounding_box()["width"]
