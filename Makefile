PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: run test install lab export lint docs check-docs check-package report report-uci report-beyond papers

run: install  ## train the quick preset and write results/report.html
	"$(BIN)/ngld-nb" reproduce --preset quick --out results

test: install  ## every test and every component notebook
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= "$(BIN)/pytest" -n auto --maxprocesses 4 --dist worksteal

install: .venv/.ok

.venv/.ok: pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet -e ".[dev]"
	touch $@

lab: install
	"$(BIN)/python" -m tools.lab --notebook-dir . nbs/index.ipynb

export: install  ## after editing a notebook
	"$(BIN)/python" -m tools.export
	"$(BIN)/ruff" format tests tools

lint: install  ## static checks, then an export in a scratch copy, which must change nothing
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/ruff" check --isolated --select F ngld_nb
	"$(BIN)/mypy"
	"$(BIN)/python" -m tools.export --check

docs: install  ## the site, in _docs/
	"$(BIN)/python" -m tools.site $(FLAGS)

check-docs: docs  ## the site, report.html and JupyterLab, in headless Chromium
	"$(BIN)/pytest" tests/check_site.py tests/check_report.py tests/check_lab.py

check-package: install  ## the last commit, installed outside the checkout
	"$(BIN)/pytest" tests/check_package.py

PAPER = --study $$study --out papers/$$study/results --to papers/$$study

report-uci: install
	"$(BIN)/python" -c "from ngld_nb.studies.uci.report import write_report; write_report()"

report-beyond: install
	"$(BIN)/python" -c "from ngld_nb.studies.beyond import write_report; write_report()"

report: report-uci report-beyond  ## the tables, figures and verdicts in papers/, from its committed results
	for study in eksgld bnn; do "$(BIN)/ngld-nb" report $(PAPER) || exit; done
	"$(BIN)/python" -c "from ngld_nb.studies.readmes import write_pages; write_pages()"
	"$(BIN)/python" -m tools.export

papers: install  ## run whatever papers/ lacks of the cpu preset, then report; takes FLAGS
	for study in bnn eksgld; do "$(BIN)/ngld-nb" reproduce --preset cpu $(PAPER) $(FLAGS) || exit; done
	$(if $(findstring --dry-run,$(FLAGS)),,$(MAKE) report)
