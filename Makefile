PYTHON ?= python3
VENV ?= .venv
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/llmuxd
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TUNE_READY := $(VENV)/.tune-ready

ENGINE_VERSION := $(shell sed -n 's/^ *llama-cpp-python==//p' setup.cfg)
ENGINE_FLAGS := -DGGML_NATIVE=ON -DGGML_OPENMP=ON -DLLAVA_BUILD=OFF
# A native build runs only on the kind of CPU that made it, so the kept wheel is filed under its features.
CPU := $(shell grep -m1 -iE '^(flags|features)' /proc/cpuinfo | cksum | cut -d' ' -f1)
WHEELS := $(CACHE)/wheels/$(ENGINE_VERSION)-$(CPU)

SMALL_MODEL = "$$($(BIN)/llmuxctl pull --no-default smollm2)"

.PHONY: demo setup setup-tune test lint bench soak bundle test-board clean

demo: $(READY)
	@$(BIN)/llmuxctl pull >/dev/null
	@$(BIN)/llmuxctl pull --no-default minilm >/dev/null
	@$(BIN)/python -m llmuxd.tools.demo

setup: $(READY)

setup-tune: $(TUNE_READY)

test: $(TUNE_READY)
	$(BIN)/pytest $(ARGS)

lint: $(TUNE_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/mypy --strict tools/examples/*.py

bench: $(READY)
	$(BIN)/llmuxctl bench --model $(SMALL_MODEL) --memory 320M --threads 2 \
		--peer "$$($(BIN)/python -m llmuxd.tools.bench.peer_build)" $(ARGS)

soak: $(READY)
	$(BIN)/python -m llmuxd.tools.soak $(or $(ARGS),--model $(SMALL_MODEL) --memory 320M --seconds 1200)

bundle: $(READY)
	$(BIN)/python -m llmuxd.tools.bundle $(TARGET) $(if $(TOOLCHAIN),--toolchain $(TOOLCHAIN))

test-board: $(READY)
	$(BIN)/pytest -m board -v tests/emulated $(ARGS)

clean:
	rm -rf $(VENV) build dist src/*.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || \
		{ echo "llmuxd needs Python 3.15 or later; name it with PYTHON=..." >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
		{ echo "llmuxd needs Python's venv module (Debian: python3-venv)" >&2; exit 1; }
	@echo "Creating a virtual environment in $(VENV) (a few seconds)"
	@$(PYTHON) -m venv $(VENV)

$(READY): setup.cfg | $(BIN)/pip
	@if ! ls "$(WHEELS)"/*.whl >/dev/null 2>&1; then \
		command -v $(or $(CXX),c++) >/dev/null || command -v c++ >/dev/null || \
			{ echo "building the engine needs a C++ compiler (Debian: g++)" >&2; exit 1; }; \
		echo "Compiling the engine for this CPU (about 7 minutes on 2 cores; kept in $(WHEELS))"; \
		CMAKE_ARGS="$(ENGINE_FLAGS)" CMAKE_BUILD_PARALLEL_LEVEL=$$(nproc) \
			$(BIN)/pip wheel --quiet --no-deps --no-cache-dir --no-binary llama-cpp-python \
			--wheel-dir "$(WHEELS)" llama-cpp-python==$(ENGINE_VERSION); \
	fi
	@echo "Installing llmuxd and its Python packages (about a minute)"
	@$(BIN)/pip install --quiet "$(WHEELS)"/*.whl --editable '.[dev]'
	@touch $@

# Apart from the rest, since the demo should not wait for it.
$(TUNE_READY): $(READY)
	@echo "Installing PyTorch and PEFT for llmuxctl tune (a download of about 3 GB)"
	@$(BIN)/pip install --quiet --editable '.[tune,reference]'
	@touch $@
