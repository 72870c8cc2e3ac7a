"""The built site, in headless Chromium. `make check-docs` builds it and runs these."""

import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urldefrag

import pytest
from conftest import ROOT
from playwright.sync_api import sync_playwright

from tools.links import as_page, notebooks
from tools.site import MARKDOWN

PHONE = {"width": 390, "height": 844}
PAGES = [as_page(path) for path in [*notebooks(), *MARKDOWN, "nbs/reference.md"]]
SURVEY = """() => {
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


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    assert found, "These checks need chromium or google-chrome on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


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


@pytest.mark.parametrize(
    "kind", ["faults", "untypeset", "raw", "loose", "covered", "broken", "overflow"]
)
def test_no_page_has(kind, surveys):
    assert {page: survey[kind] for page, survey in surveys.items() if survey[kind]} == {}


def test_equations_and_images_were_there_to_check(surveys):
    assert surveys["langevin/sde.html"]["typeset"] > 20
    assert surveys["papers/bnn/index.html"]["images"] >= 12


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


def test_search_finds_a_page(browser, site):
    faults = []
    tab = visit(browser, site, faults)
    tab.goto(site)
    tab.locator("#quarto-search input").press_sequentially("thermostat")
    tab.locator(".search-result-link", has_text="SGHMC and SGNHT").first.click()
    tab.wait_for_url("**/optim/momentum.html*")
    assert not faults
