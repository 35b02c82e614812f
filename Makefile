# Each target builds the environment that it needs. `make test TORCH=2.11.0` picks another torch.
PYTHON ?= python3
TORCH ?= 2.13.0
RANKS ?= 2
VENV ?= .venv$(if $(filter-out 2.13.0,$(TORCH)),-$(TORCH))
BIN := $(VENV)/bin

# Each FBGEMM release works with one torch release. Without one, the exact passes still run.
FBGEMM_2.11 := 1.6.0
FBGEMM_2.12 := 1.7.0
FBGEMM_2.13 := 1.8.0
FBGEMM_2.14 := 1.9.0
FBGEMM := $(FBGEMM_$(basename $(TORCH)))
FBGEMM_PACKAGE ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),fbgemm-gpu,fbgemm-gpu-cpu)
# torchvision, which timm needs, loads only beside PyPI's own build of one torch release.
VISION_2.14.1 := torchvision==0.29.1 timm

.PHONY: demo quick test test-gpu lint compat bench bench-gpu measure convergence

demo: $(VENV)/.base
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node $(RANKS) launch/train.py $(ARGS)

quick: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" tests/comms tests/disthooks tests/test_layout.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-gpu: $(VENV)/.test
	$(BIN)/pytest --require-gpu -n 2 $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

compat: $(VENV)/.compat
	$(BIN)/python -m tests.compat $(ARGS)

bench: $(VENV)/.bench
	PYTHONPATH=launch $(BIN)/python -m bench $(ARGS)

bench-gpu: $(VENV)/.bench $(VENV)/.test
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'there is no GPU'"
	$(BIN)/python -m tests.measure.codecs
	PYTHONPATH=launch $(BIN)/python -m bench --cuda $(ARGS)

measure: $(VENV)/.test
	for name in adam agreement codecs compile_time endurance many_weights programs saved store_load; do \
		OMP_NUM_THREADS=1 $(BIN)/python -m tests.measure.$$name || exit; done

# Huge pages spare each step the page faults of its fresh gradients.
convergence: $(VENV)/.bench
	OMP_NUM_THREADS=1 THP_MEM_ALLOC_ENABLE=1 \
		$(BIN)/torchrun --standalone --nproc-per-node 3 launch/convergence.py $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH) $(if $(FBGEMM),$(FBGEMM_PACKAGE)==$(FBGEMM)) -e .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/pip install -q -e '.[test]'
# TorchRec has FBGEMM's version numbers. It asks for the CUDA build, which would overwrite ours.
	$(if $(FBGEMM),$(BIN)/pip install -q --no-deps 'torchrec==$(basename $(FBGEMM)).*')
	touch $@

$(VENV)/.compat: $(VENV)/.base
	$(BIN)/pip install -q -e '.[compat]' $(VISION_$(TORCH))
	touch $@

$(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
