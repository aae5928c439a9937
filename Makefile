# The Python version of .venv. `make PYTHON=path/to/python` selects another interpreter.
PYTHON_VERSION := $(shell cat .python-version)
PRINT_VERSION := -c 'import sys; print(*sys.version_info[:2], sep=".")'
BIN := .venv/bin

# The limits make glibc keep freed memory. Page faults otherwise cost minutes in a virtual machine.
PYTEST := MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=8000000000 OMP_NUM_THREADS=1 \
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all lint check-venv

demo: .venv/installed
	$(BIN)/libre-plug demo

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every PATH entry is tried, because a pyenv shim exists even where it cannot run. A partly created
# .venv is removed, so that the next run does not accept it.
.venv:
	@if [ -e .venv ]; then exit 0; fi; \
	create_venv() { echo "$$*"; "$$@" || { rm -rf .venv; return 1; }; }; \
	if [ -n "$(PYTHON)" ]; then create_venv $(PYTHON) -m venv .venv; exit; fi; \
	if command -v uv >/dev/null; then \
		create_venv uv venv --seed --python $(PYTHON_VERSION) .venv && exit; \
	fi; \
	IFS=:; set -- $$PATH; unset IFS; \
	for directory; do \
		interpreter="$$directory/python$(PYTHON_VERSION)"; \
		if [ "$$("$$interpreter" $(PRINT_VERSION) 2>/dev/null)" = $(PYTHON_VERSION) ]; then \
			create_venv "$$interpreter" -m venv .venv && exit; \
		fi; \
	done; \
	echo "Cannot create .venv with Python $(PYTHON_VERSION): no working uv or python$(PYTHON_VERSION) is on PATH." \
		"Install one of them, or run: make PYTHON=path/to/python" >&2; \
	exit 1

check-venv: | .venv
	@expected=$(if $(PYTHON),$$($(PYTHON) $(PRINT_VERSION)),$(PYTHON_VERSION)) || exit; \
	actual=$$($(BIN)/python $(PRINT_VERSION) 2>/dev/null); \
	if [ "$$actual" != "$$expected" ]; then \
		echo ".venv must have Python $$expected, got $${actual:-no working interpreter}." \
			"Delete .venv to recreate it$${actual:+, or keep it with: make PYTHON=$(BIN)/python}" >&2; \
		exit 1; \
	fi

.venv/installed: setup.cfg | check-venv
	$(BIN)/python -m pip install -e .
	touch $@

# Few of the packages' modules are ever imported, so the tests compile those that they use.
.venv/installed-dev: setup.cfg | check-venv
	$(BIN)/python -m pip install --no-compile -e ".[dev]"
	# A cross-check for the attacks. Its own requirements pin an old `requests` that it does not use.
	$(BIN)/python -m pip install --no-deps torchattacks==3.5.1
	touch $@ .venv/installed
