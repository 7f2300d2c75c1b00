PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
TORCH := torch==2.13.0
# Three workers keep two cores busy, since many tests wait for a disk, a lease or a timeout. The plug-ins are named,
# because pytest would otherwise compile every library that has one again, in each worker.
PYTEST := $(BIN)/pytest --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest \
	--numprocesses 3 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test lint soak fuzz bench gpu bytecode

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: lint .tools/.ready bytecode
	$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The checks that need gigabytes, real models or other Pythons.
soak: .venv/.soak .tools/.ready .tools/frameworks/.ready .tools/.stand-ins bytecode
	$(PYTEST) -m slow

fuzz: .venv/.dev
	$(BIN)/python fuzz/fuzz.py $(ARGS)

bench: .venv/.bench .tools/.ready .tools/frameworks/.ready .tools/recovery/.ready
	command -v fio >/dev/null || scripts/install-tools fio
	$(BIN)/python benchmarks/run.py $(ARGS)

# A GPU's machine has a torch of its own, so this installs nothing, and uses $(PYTHON) as it is.
gpu:
	$(PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH="$(CURDIR)/src:$$PYTHONPATH" $(PYTHON) benchmarks/on_gpu.py

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q src tests/support

.venv/.demo: pyproject.toml setup.py $(wildcard src/warmstart/memory/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) $(TORCH) --editable .
	touch $@

.venv/.dev: .venv/.demo requirements/test.txt
	$(PIP) $(TORCH) --requirement requirements/test.txt
	touch $@

.venv/.soak: .venv/.dev requirements/soak.txt
	$(PIP) $(TORCH) --requirement requirements/soak.txt
	$(PIP) $(TORCH) --no-deps timm==1.0.32 litdata==0.2.78  # what the tests use of them needs no torchvision
	touch $@

.venv/.bench: .venv/.dev requirements/bench.txt
	$(PIP) $(TORCH) --requirement requirements/bench.txt
	touch $@

# Some libraries change how others behave, so they have environments of their own, on top of .venv: DeepSpeed and
# TensorFlow, and DLRover and torchft. DLRover brings pynvml, which torch imports if it is there.
.tools/frameworks/.ready .tools/recovery/.ready: .tools/%/.ready: .venv/.dev requirements/%.txt
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
	$(@D)/bin/pip install --quiet --disable-pip-version-check $(TORCH) --requirement requirements/$*.txt
	touch $@

.tools/.ready: .venv/.dev scripts/install-tools
	scripts/install-tools
	touch $@

.tools/.stand-ins: .tools/.ready scripts/install-stand-ins
	scripts/install-stand-ins
	touch $@
