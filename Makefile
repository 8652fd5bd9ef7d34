PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# TorchRec requires FBGEMM's CUDA build, which cannot even be imported without an NVIDIA driver.
FBGEMM := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),fbgemm-gpu,fbgemm-gpu-cpu)
INSTALLED := .venv/.installed
OLDEST ?= .venv-oldest

.PHONY: install demo test test-oldest test-system test-gpu lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements/pinned.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet -r requirements/pinned.txt
	"$(BIN)/pip" install --quiet --no-deps torchrec==1.8.0 $(FBGEMM)==1.8.0 --editable .
	touch $@

demo: $(INSTALLED)
	rm -rf runs/demo
	"$(BIN)/shardrec" generate runs/demo/clicks --rows 400000
	"$(BIN)/torchx" run -s local_cwd shardrec.train -j 1x2 -- examples/demo.yaml data.test=runs/demo/clicks/test
	@cat runs/demo/run/metrics.json

test: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= "$(BIN)/pytest" -q -n 2 --dist worksteal

# The oldest matched set, with every other package as pinned. It brings Triton, whose interpreter runs our kernels.
$(OLDEST)/.installed: pyproject.toml requirements/pinned.txt
	$(PYTHON) -m venv "$(OLDEST)"
	sed 's/^torch==.*/torch==2.11.0/' requirements/pinned.txt >"$(OLDEST)/requirements.txt"
	"$(OLDEST)/bin/pip" install --quiet --no-compile -r "$(OLDEST)/requirements.txt"
	"$(OLDEST)/bin/pip" install --quiet --no-deps torchrec==1.6.1 fbgemm-gpu-cpu==1.6.0 --editable .
	touch $@

test-oldest: $(OLDEST)/.installed
	CUDA_VISIBLE_DEVICES= "$(OLDEST)/bin/pytest" -q -n 2 --dist worksteal -m 'not system' tests/sharding tests/gpu/test_layers.py

test-system: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= "$(BIN)/pytest" -q -m system

# A GPU host may be offline. Where there is no .venv and shardrec is installed already, that installation is tested.
ELSEWHERE := $(if $(wildcard .venv),,$(shell command -v shardrec))

test-gpu: $(if $(ELSEWHERE),,$(INSTALLED))
	@nvidia-smi -L 2>/dev/null || echo "There is no GPU, so these tests run on the CPU."
	$(if $(ELSEWHERE),$(PYTHON),"$(BIN)/python") -m pytest -q -rfEs -m gpu -n logical --maxprocesses 16 tests/gpu

# mypy checks types across the four folders only if it finds them under one package.
lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	mkdir -p .types/shardrec
	for folder in models sharding trainer launch; do ln -sfn ../../$$folder .types/shardrec/$$folder; done
	"$(BIN)/mypy" -p shardrec
