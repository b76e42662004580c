PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install programs azurite libfuse demo dist test test-long test-snakemake-versions test-switches test-cluster test-cromwell test-live lint generate kind-up chaos bench bench-long-lists bench-pods bench-tes bench-cost

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "poolkeeper needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Fetched ahead, because tests may not reach beyond loopback. Compiled ahead, because they start many interpreters.
programs: install
	$(BIN)/python -m tools.fetch_programs
	$(BIN)/python -m compileall -q operator

azurite: install
	$(BIN)/python -m tools.azurite

demo: install
	$(BIN)/python -m poolkeeper.cli.demo examples/

# The wheel is built from the source package, which shows that the latter is whole.
dist: install
	rm -rf dist
	$(BIN)/python -m build --quiet --outdir dist
	$(BIN)/python -m tools.package_chart dist

test: programs azurite
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m "not long" $(ARGS)

# The tests of bucket mounts are skipped without it.
libfuse:
	@[ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || ldconfig -p | grep -q libfuse3 || \
		{ apt-get update --quiet=2 && apt-get install --quiet=2 --no-install-recommends libfuse3-3; }

# py-tes declares a theme for its own manual as a dependency, which would bring Sphinx. What it imports is in .venv.
.venv/py-tes/.installed: tools/py-tes.txt $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

# By default the files with the fewest tests go last, and here those are the slowest.
test-long: programs azurite libfuse dist .venv/py-tes/.installed
	$(BIN)/python -m tools.promtool
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m long $(ARGS)

# Each end of the range has a virtual environment with its own Snakemake. Other packages come from .venv.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/snakemake-%/.installed: tools/snakemake-%.txt $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-deps --requirement $<
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" >"$$($(@D)/bin/python $(SITE_PACKAGES))/dev.pth"
	$(BIN)/pip --python $(@D)/bin/python check
	touch $@

SNAKEMAKE_TESTS := -m pytest --numprocesses 2 tests/snakemake
# test-long runs all of them on the lowest Snakemake, but with later interface packages.
AT_LOWEST := not long or (test_differential and (variables or threads or comma or groups))
AT_HIGHEST := not test_restarts or a_restart_cancels
test-snakemake-versions: programs .venv/snakemake-lowest/.installed .venv/snakemake-highest/.installed
	SNAKEMAKE_END=lowest .venv/snakemake-lowest/bin/python $(SNAKEMAKE_TESTS) -k "$(AT_LOWEST)" $(ARGS)
	SNAKEMAKE_END=highest .venv/snakemake-highest/bin/python $(SNAKEMAKE_TESTS) -k "$(AT_HIGHEST)" $(ARGS)

test-switches: programs
	FLIP_EACH=1 $(BIN)/pytest --numprocesses 5 tests/integration/test_unverified.py $(ARGS)

# A kubelet and containers never run as root. CONTEXT names a cluster of your own instead. See docs/testing.md.
ifeq ($(shell id -u)$(CONTEXT),0)
test-cluster:
	tools/as-test-user.sh make test-cluster
else
test-cluster: install .venv/py-tes/.installed
	$(BIN)/python -m tests.cluster --context='$(CONTEXT)' --address='$(ADDRESS)' --image='$(IMAGE)' $(ARGS)
endif

# Cromwell and its Java are a large download, so CI leaves them out.
test-cromwell:
	$(MAKE) test-cluster ARGS="--cromwell tests/cluster/test_workflow_engines.py -k cromwell $(ARGS)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.lint_workflows

generate: install
	$(BIN)/python -m tools.generate

# Spends money on your own cloud account. See docs/testing.md.
test-live: programs
	$(BIN)/python -m tests.live $(ARGS)

kind-up:
	tools/kind-up.sh

chaos: programs
	CHAOS_KILLS=$(or $(KILLS),200) $(BIN)/pytest tests/integration/test_chaos.py --timeout 0 -s

bench: programs
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-long-lists: programs
	$(BIN)/python -m benchmarks.long_lists $(ARGS)

bench-tes: programs
	$(BIN)/python -m benchmarks.tes $(ARGS)

bench-pods:
	$(MAKE) test-cluster ARGS="tests/cluster/pods/bench_speed.py -s"

# DATA is a folder of third-party traces, which docs/benchmarks.md describes. Without it, only synthetic ones run.
DATA ?= $(wildcard ../shared/data)
bench-cost: install
	$(BIN)/python -m benchmarks.cost $(if $(DATA),--data $(DATA)) $(ARGS)
