PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
LOCKED := --quiet --constraint requirements.lock --find-links .venv/wheels
# PyPI's torch for Linux brings 4 GB of CUDA, which nothing here uses. A pip that is configured with an index uses only that.
TORCH_INDEX ?= $(if $(shell $(BIN)/pip config list | grep index-url),,https://download.pytorch.org/whl/cpu)
OFFLINE ?= dist/offline
PRESET ?= fast
DRONE_PREFIX ?= .venv-drone

.PHONY: demo install install-drone offline test lint api-reference lock system-packages

demo: install
	$(BIN)/skymend demo --out out/demo

install: .venv/.installed

# For a companion computer: under 1 GB, without torch. It prints what that leaves out.
install-drone:
	$(PYTHON) -m venv "$(DRONE_PREFIX)"
	"$(DRONE_PREFIX)/bin/python" deploy/install_drone.py

offline: install
	rm -f "$(OFFLINE)"/wheels/*.whl
	$(BIN)/pip wheel $(LOCKED) --wheel-dir "$(OFFLINE)/wheels" '.$(if $(EXTRAS),[$(EXTRAS)])'
	SKYMEND_CACHE="$(OFFLINE)/cache" $(BIN)/python -c \
		'import skymend, sys; sys.exit(next((check.detail for check in skymend.doctor(fetch=True, preset="$(PRESET)").failed), 0))'

test: .venv/.developing system-packages
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Records additions to the public API in its snapshot, and regenerates docs/api-reference.md.
api-reference: .venv/.developing
	$(BIN)/python -m tests.support.public_api
	$(BIN)/python -m tests.support.api_reference

# Keeps each pin that is still compatible. `make lock UPGRADE=--upgrade` upgrades them all.
lock:
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --system-certs \
		--quiet --no-annotate --custom-compile-command 'make lock' --output-file requirements.lock $(UPGRADE)

.venv/.prepared: requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	rm -rf .venv/wheels && mkdir .venv/wheels
	touch $@

.venv/.installed: .venv/.prepared pyproject.toml
	@echo "Installing into .venv, which takes a few minutes the first time."
	@index='$(TORCH_INDEX)'; [ -z "$$index" ] \
		|| $(BIN)/pip download $(LOCKED) --no-deps --retries 1 --index-url "$$index" --dest .venv/wheels torch torchvision 2>/dev/null \
		|| echo "$$index gave no torch for the CPU alone, so the larger one is installed."
	$(BIN)/pip install $(LOCKED) --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/pip install $(LOCKED) --editable '.[dev,map]'
	touch $@

# The tests drive a real browser, RTSP server and fake clock. Where these are absent, those tests skip and say so.
SYSTEM_PACKAGES := chromium faketime iproute2 python3-gi gir1.2-gst-rtsp-server-1.0 \
	gstreamer1.0-plugins-good gstreamer1.0-plugins-bad
system-packages:
	@! command -v apt-get >/dev/null || dpkg -s $(SYSTEM_PACKAGES) >/dev/null 2>&1 || { \
		$(SUDO) apt-get update -qq && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(SYSTEM_PACKAGES) >/dev/null; } \
		|| echo "These could not be installed, so their tests will skip: $(SYSTEM_PACKAGES)"
