# Every target does its own set-up, under .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
RELEASES := 4.57.6 4.48.0
OVERLAYS := $(RELEASES:%=.venv/releases/%/ready)
ON_4_57 := PYTHONPATH=$(CURDIR)/.venv/releases/4.57.6
export OMP_NUM_THREADS ?= 1
# The tests start many processes, each of which would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --jobs=2

.PHONY: setup demo lint test test-all test-latest test-checkpoints $(RELEASES:%=test-%)

setup: $(READY) $(OVERLAYS)

$(READY): requirements/dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -r requirements/dev.txt -e .
	touch $@

# An older transformers is laid over the main environment through PYTHONPATH, so that all share one torch.
.venv/releases/%/ready: requirements/transformers-%.txt | $(READY)
	$(BIN)/pip install -q --no-compile --no-deps --upgrade --target $(@D) -r $<
	touch $@

demo: .venv/releases/4.57.6/ready
	$(ON_4_57) $(BIN)/python benchmarks/demo.py

# mypy and import-linter follow imports of `rewriter.transforms` only where the folders lie as they are installed.
INSTALLED := .venv/installed
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(INSTALLED)/rewriter && mkdir -p $(INSTALLED)
	cp -Rp rewriter pyproject.toml $(INSTALLED) && cp -Rp transforms $(INSTALLED)/rewriter
	cd $(INSTALLED) && $(CURDIR)/$(BIN)/mypy rewriter
	cd $(INSTALLED) && $(CURDIR)/$(BIN)/lint-imports --no-cache --no-logo

# What CI runs. The last two run beside the latest release, so that no core idles.
test: lint test-latest test-4.57.6 test-jax-source

test-all: test test-slow test-4.48.0 test-checkpoints test-trax test-deliveries test-examples test-operators
test-all: test-training test-serving test-guides

QUICK := not slow and not download and not training and not serving and not guides
test-latest: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "$(QUICK)" --ignore tests/jax_source

# Once jax runs in a process, the checker cannot fork there, and has to import torch anew for each tracer.
.PHONY: test-jax-source test-slow
test-jax-source: $(READY)
	$(BIN)/pytest -q -p no:cacheprovider -m "$(QUICK)" tests/jax_source

test-slow: setup
	$(BIN)/pytest -q -m slow
	$(ON_4_57) $(BIN)/pytest -q -p no:cacheprovider -m "releases and slow"

# These need a C++ compiler, and the last two download pretrained models.
.PHONY: test-training test-serving test-guides
test-training test-serving test-guides: test-%: $(READY)
	$(BIN)/pytest -q -m $*

$(RELEASES:%=test-%): test-%: .venv/releases/%/ready
	PYTHONPATH=$(CURDIR)/.venv/releases/$* $(BIN)/pytest -q -p no:cacheprovider -m "releases and $(QUICK)"

# These download pretrained models from the Hugging Face Hub.
test-checkpoints: .venv/releases/4.57.6/ready
	$(BIN)/pytest -q -m download
	$(ON_4_57) $(BIN)/pytest -q -p no:cacheprovider -m "releases and download"

# Each of these fails if a row is worse than in benchmarks/pinned. The whole zoo takes hours.
# For a few rows, or an older transformers: make zoo ARGS="llama t5" RELEASE=4.57.6
.PHONY: zoo cases files patches
MEASURE = $(if $(RELEASE),PYTHONPATH=$(CURDIR)/.venv/releases/$(RELEASE)) $(BIN)/python
zoo patches: $(READY) $(RELEASE:%=.venv/releases/%/ready)
	$(MEASURE) benchmarks/$@.py $(ARGS) $(ZOO)
.PHONY: zoo-inductor zoo-saved
zoo-inductor:
	$(MAKE) zoo ZOO="--stock-fails compile --tracers inductor"
zoo-saved:
	$(MAKE) zoo ZOO="--stock-fails export --resize --tracers saved,onnx"
cases: $(READY)
	$(BIN)/python benchmarks/cases.py $(ARGS)
files: $(READY)
	$(BIN)/python benchmarks/cases.py --files export $(ARGS)

# Other libraries than transformers, in a folder of their own. torchaudio's binaries need CUDA, and it runs without them.
.PHONY: corpus
corpus: .venv/corpus/ready
	PYTHONPATH=$(CURDIR)/.venv/corpus $(BIN)/python benchmarks/corpus.py $(ARGS)

.venv/corpus/ready: requirements/corpus.txt | $(READY)
	$(BIN)/pip install -q --no-compile --no-deps --upgrade --target $(@D) -r $<
	rm -f $(@D)/torchaudio/lib/*.so
	touch $@

# The rules' examples and a short zoo, on the oldest torch and on the newest. The first needs micromamba.
TORCHES := 2.8 2.14
SHORT_ZOO := llama+dynamic_rope phi3+longrope llava mixtral bart+train bamba
.PHONY: torches $(TORCHES:%=torch-%)
torches: $(TORCHES:%=torch-%)
$(TORCHES:%=torch-%): torch-%: .venv/torch-%/ready
	$(<D)/bin/python benchmarks/examples.py --jobs 1 --pinned benchmarks/pinned/$@ --results generated/$@ $(ARGS)
	$(<D)/bin/python benchmarks/zoo.py $(SHORT_ZOO) --jobs 1 --tracers eager,compile,export \
		--pinned benchmarks/pinned/$@ --results generated/$@ $(ARGS)

.venv/torch-2.8/ready:
	test -x $(@D)/bin/python || micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge \
		python=3.11 'pytorch=2.8.0=cpu_mkl*' numpy pip
	$(@D)/bin/pip install -q transformers==4.57.6 -e .
	touch $@

.venv/torch-2.14/ready:
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==2.14.1 transformers==4.57.6 -e .
	touch $@

# Takes about an hour, and needs a C++ compiler. Keep the machine quiet.
.PHONY: bench
SPEED := $(BIN)/python benchmarks/speed.py
bench: setup
	$(SPEED) eager llama longformer llava
	$(ON_4_57) $(SPEED) eager phi3 mixtral
	$(SPEED) compiled llama longformer llava
	$(ON_4_57) $(SPEED) compiled phi3 mixtral
	$(ON_4_57) $(SPEED) compiled mixtral --fullgraph
	PYTHONPATH=$(CURDIR)/.venv/releases/4.48.0 $(SPEED) hand-edit
	$(ON_4_57) $(BIN)/python benchmarks/first_compile.py llama+dynamic_rope llava mixtral deepseek_v3 mixtral+many_experts
	$(BIN)/python benchmarks/first_compile.py longformer qwen3_vl
	$(SPEED) generate llama
	$(ON_4_57) $(SPEED) generate phi3 mixtral
	for count in 8 64; do for dtype in float32 bfloat16; do \
		$(ON_4_57) $(SPEED) experts --experts $$count --dtype $$dtype || exit; done; done
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/compared onnx-diagnostic==0.9.3 optree
	$(ON_4_57):$(CURDIR)/.venv/compared $(BIN)/python benchmarks/compare.py

# Trax needs an old jax, so it has an environment of its own. Only the rewriter's output runs there.
TRAX := .venv/trax
.PHONY: test-trax
test-trax: $(READY) $(TRAX)/ready
	REWRITER=$(CURDIR)/$(BIN)/rewriter TF_CPP_MIN_LOG_LEVEL=2 $(TRAX)/bin/pytest -q tests_trax

$(TRAX)/ready: requirements/trax.txt requirements/trax-no-deps.txt
	test -x $(TRAX)/bin/python || $(PYTHON) -m venv $(TRAX)
	$(TRAX)/bin/pip install -q --no-compile -r requirements/trax.txt
	$(TRAX)/bin/pip install -q --no-compile --no-deps -r requirements/trax-no-deps.txt
	touch $@

# The first takes a quarter of an hour, and is needed after a change of torch. The second takes half an hour.
.PHONY: operators test-operators test-deliveries
operators: $(READY)
	$(BIN)/python benchmarks/operator_table.py
test-operators: $(READY)
	ALL_OPERATORS=1 $(BIN)/pytest -q -n 2 tests/analysis/test_operators.py

test-deliveries: $(READY)
	ALL_CASES=1 $(BIN)/pytest -q tests/delivery/test_same_numbers.py

# The rules' examples under ONNX and jax too.
.PHONY: test-examples
test-examples: $(READY)
	ALL_EXAMPLES=1 $(BIN)/pytest -q -n 2 tests/transforms/test_rule_examples.py -k "under_onnx or under_jax"

.PHONY: docs fuzz
docs: $(READY)
	$(BIN)/python benchmarks/pages.py

# Takes hours. For fewer programs, or others: make fuzz FUZZ_PROGRAMS=200 FUZZ_SEED=7
FUZZ_PROGRAMS ?= 2000
FUZZ_SEED ?= 1
fuzz: $(READY)
	FUZZ_PROGRAMS=$(FUZZ_PROGRAMS) FUZZ_SEED=$(FUZZ_SEED) $(BIN)/pytest -q -s tests/end_to_end/test_fuzz.py
