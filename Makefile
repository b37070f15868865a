# ONNX Runtime and TensorFlow have no builds for a later Python than this one yet.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# cpu or cuda. Delete .venv when you change it: the two ONNX Runtime wheels overwrite each other.
RUNTIME ?= cpu
DEMO := build/solar-cells
# Empty for the default set. For several, add --backbone options to ARGS.
BACKBONE ?=
DATA ?= $(DEMO)
OUT ?= model
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
COMMA := ,
IN_PYTORCH := timm:% transformers:%
EXPORT_EXTRAS := export$(if $(filter %.onnx $(IN_PYTORCH),$(BACKBONE)),,$(COMMA)tensorflow)
EXPORT_EXTRAS := $(EXPORT_EXTRAS)$(if $(filter $(IN_PYTORCH),$(BACKBONE) $(ARGS)),$(COMMA)torch)
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: export test test-slow lint dev bench headline paper peers pins

export: $(BIN)/uv $(if $(filter $(DEMO),$(DATA)),$(DEMO))
	@$(INSTALL) --editable '.[$(RUNTIME),$(EXPORT_EXTRAS)]'
	$(BIN)/offramp export $(if $(BACKBONE),--backbone "$(BACKBONE)") --data "$(DATA)" --out "$(OUT)" $(ARGS)
	@if [ -d "$(DATA)/train" ] && { [ -d "$(DATA)/test" ] || [ -d "$(DATA)/val" ]; }; then \
		echo; $(BIN)/offramp evaluate "$(OUT)" --data "$(DATA)"; fi
	@echo; echo 'Try: $(BIN)/offramp predict "$(OUT)"' \
		"$$([ -d "$(DATA)/test" ] && echo '"$(DATA)/test"' || echo IMAGE_OR_FOLDER)"

test: dev
	$(BIN)/pytest $(ARGS)

test-slow: dev
	$(BIN)/pytest -m slow $(ARGS)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: peers
	$(BIN)/python -m benchmarks.interfaces $(ARGS)

headline: peers
	$(BIN)/python -m benchmarks.headline $(ARGS)

paper: peers
	$(BIN)/python -m benchmarks.paper $(ARGS)

peers: dev
	@$(INSTALL) --group bench --group demo

dev: $(BIN)/uv
	@$(INSTALL) --editable '.[$(RUNTIME),export,tensorflow,serve,ray]' --group test --group lint

# Record the versions in .venv, which should have the torch extra, as the tested ones. Left out are
# PyTorch's CUDA libraries, and tokenizers, which Transformers wants older than KerasHub would get.
pins:
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable \
		| grep -Ev '^(nvidia-|cuda-|(triton|tokenizers|pip|setuptools)==)' > constraints.txt

$(DEMO): | $(BIN)/uv
	@$(INSTALL) --editable '.[$(RUNTIME),export]' --group demo
	$(BIN)/python -m benchmarks.demo $@.part && mv $@.part $@

$(BIN)/uv:
	@$(PYTHON) -V 2>&1 | grep -qF "Python $(PYTHON_VERSION)." \
		|| { echo 'Offramp needs Python $(PYTHON_VERSION). Install it, or set PYTHON to its path.' >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
