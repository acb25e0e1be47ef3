PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-torch lint bench test-gpu bench-gpu

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[dev]'
	touch $@

$(VENV)/.peers: $(VENV)/.installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet torch==$(TORCH) --requirement benchmarks/requirements.txt
	touch $@

# Fine-tunes a small chat model on Python's documentation, on one rank per GPU or else two on the CPU.
demo: RANKS ?= $(shell $(BIN)/python -c 'import torch; print(torch.cuda.device_count() or 2)')
demo: OUTPUT ?= output/demo
demo: $(VENV)/.installed
	$(BIN)/torchrun --standalone --nproc-per-node $(RANKS) launch/finetune.py \
		--model HuggingFaceTB/SmolLM2-135M-Instruct --sequence-length 128 --hold-out 8 \
		--steps 90 --learning-rate 5e-5 --eval-every 30 --save-every 30 --keep 1 --output $(OUTPUT) $(ARGS)
	$(BIN)/python launch/ask.py $(OUTPUT)/model 'What does the "with" statement do?'

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses 2 $(ARGS)

test-slow: $(VENV)/.installed
	$(BIN)/pytest -m slow $(ARGS)

# The suite on another torch, in an environment of its own: make test-torch TORCH=2.11.0
test-torch:
	$(MAKE) test VENV=.venv-torch-$(TORCH)

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.peers
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.compare $(ARGS)

test-gpu: $(VENV)/.installed
	$(BIN)/pytest tests/gpu -m 'not gpu' $(ARGS)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 -m gpu $(ARGS)

# Each case takes under ten minutes. To run one: make bench-gpu CASES=llama-3b-accumulation
bench-gpu: DEVICE ?= cuda
bench-gpu: $(VENV)/.peers
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.compare --rounds 1 --steps 3 --device $(DEVICE) \
		$(if $(CASES),--case $(CASES),--all) $(ARGS)
