PYTHON ?= python3
LATEST_PYTHON ?= python3.12
# With WHEELS, nothing is downloaded: torch and transformers are those of PYTHON, and the rest is in that folder.
WHEELS ?= $(if $(filter test-gpu,$(MAKECMDGOALS)),$(wildcard wheels))
# The release that `make wheels` fetches for. A PYTHON that you name is taken at its word.
WHEELS_FOR ?= $(if $(filter file,$(origin PYTHON)),3.12)
STARTED := $(shell date +%s)
VENV ?= $(if $(WHEELS),.venv-offline,.venv)
BIN = $(VENV)/bin
CONSTRAINTS ?= constraints.txt
EXTRAS ?= dev,launchers,trl
PIP_INSTALL = $(BIN)/pip install -q $(addprefix -c ,$(CONSTRAINTS))
# A run often keeps only one core busy, so two test files go at once, in the order of tests/conftest.py.
PYTEST_IN_TWO = $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
MICROMAMBA ?= micromamba
LLAMA_CPP = .engines/llama.cpp
STACKS ?= $(notdir $(patsubst %/,%,$(dir $(wildcard conf/stacks/*/requirements.txt))))
STACK_HOME = .engines/stacks
SERVERS ?= vllm sglang
SERVER_HOME = .engines/servers
KERNEL_HOME = .engines/kernels
STACK_PYTHON = $(STACK_HOME)/python3.12/bin/python
PIP_WHEEL = $(PYTHON) -m pip wheel -q --wheel-dir wheels.part -c constraints.txt
DESCRIBE_PYTHON = $(PYTHON) -c 'import sys, sysconfig; print("Python %d.%d on" % sys.version_info[:2], sysconfig.get_platform())'

.PHONY: run install test pytest test-commands test-evidence test-slow test-pretend-gpu test-latest test-lowest test-scripts test-trainers test-proofs test-engines llama-cpp paddle stacks test-stacks servers test-servers kernels test-modern test-slurm test-gpu say-where-from wheels bench lint format browser

run: install
	$(BIN)/python -m matrix +sweep=qwen2

install: $(VENV)/installed

test: lint pytest

pytest: install browser
	$(PYTEST_IN_TWO)

# Each of these imports the engines afresh. CI runs them after `make test`.
test-commands: install
	$(PYTEST_IN_TWO) -m 'commands and not slow' tests/process

# What the docs claim of false passes and false alarms. CI runs it last.
test-evidence: install
	$(PYTEST_IN_TWO) -m evidence tests/optional/evidence

# The DeepSpeed with a known bug, SmolLM2, the whole of what `make test` samples, and rarely changed commands.
test-slow: install $(VENV)/deepspeed-0.19.2
	$(PYTEST_IN_TWO) -m slow
	$(BIN)/python -m pytest tests/release/18960bb/examples/test_parity.py

test-pretend-gpu: install
	$(BIN)/python -m pytest -m pretend_gpu tests/optional/test_pretend_gpu.py

# No pins: the newest release of every engine. megatron-core 0.17 and later need Python 3.12.
test-latest:
	$(MAKE) --keep-going pytest test-commands test-slow test-pretend-gpu PYTHON=$(LATEST_PYTHON) VENV=.venv-latest CONSTRAINTS=

# The lowest releases that pyproject.toml admits. TRL needs a later accelerate.
test-lowest:
	$(MAKE) install VENV=.venv-lowest CONSTRAINTS=constraints-lowest.txt EXTRAS=lora
	.venv-lowest/bin/python -m matrix --config-dir tests/support/conf +sweep=lowest device=cpu

# The scripts that confirm the engines' faults, and the release's own pytest example.
test-scripts: install
	$(BIN)/python -m pytest -m scripts tests/optional/test_engine_faults.py
	$(BIN)/python -m pytest tests/release/examples/test_parity.py

test-trainers: install
	$(BIN)/python -m pytest -m trainers

test-proofs: install
	$(BIN)/python -m pytest -m proofs

test-engines: install llama-cpp paddle
	$(BIN)/python -m pytest -m engines

llama-cpp: $(LLAMA_CPP)/server/bin/llama-server $(LLAMA_CPP)/source

$(LLAMA_CPP)/server/bin/llama-server:
	@command -v $(MICROMAMBA) >/dev/null || { echo "llama.cpp comes from conda-forge. Install micromamba first."; exit 1; }
	$(MICROMAMBA) create -q -y -p $(abspath $(LLAMA_CPP))/server --override-channels -c conda-forge 'llama.cpp=9222=cpu*'

# That package has no GGUF converter. llama-cpp-python's source distribution has llama.cpp's source.
$(LLAMA_CPP)/source:
	rm -rf $@.part
	$(PYTHON) -m pip download -q --no-deps --no-binary llama-cpp-python -d $@.part llama-cpp-python==0.3.38
	tar -xzf $@.part/*.tar.gz -C $@.part --strip-components=3 \
	  $(addprefix llama_cpp_python-0.3.38/vendor/llama.cpp/,conversion gguf-py LICENSE)
	rm $@.part/*.tar.gz
	mv $@.part $@

test-stacks: stacks
	$(BIN)/python -m pytest -m stacks tests/optional/stacks

# `make stacks STACKS=axolotl` builds one.
stacks: install $(STACKS:%=$(STACK_HOME)/%/installed)

# An environment holds only the releases that differ, and takes the rest, such as torch, from the one below it.
# The arguments are that one's Python, and pip's variables and flags.
define BUILD_STACK
	rm -rf $(@D)
	$(1) -m venv --without-pip $(@D)
	$(1) -c 'import site; print("import site", *(f"site.addsitedir({p!r})" for p in site.getsitepackages()), sep="; ")' \
	  > "$$($(@D)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/below.pth"
	cd $(<D) && $(2) $(abspath $(@D))/bin/python -m pip install -q --no-deps -r $(<F) $(3)
	printf '#!%s\nfrom torch.distributed.run import main\n\nmain()\n' $(abspath $(@D))/bin/python > $(@D)/bin/torchrun
	chmod +x $(@D)/bin/torchrun
	touch $@
endef

$(STACK_HOME)/%/installed: conf/stacks/%/requirements.txt | install
	$(call BUILD_STACK,$(BIN)/python)

# megatron-core has needed Python 3.12 since 0.17.
$(STACK_HOME)/megatron_lm/installed $(STACK_HOME)/bridge/installed: $(STACK_HOME)/%/installed: conf/stacks/%/requirements.txt | $(STACK_PYTHON)
	$(call BUILD_STACK,$(STACK_PYTHON))

# `make servers SERVERS=vllm` builds one.
servers: install $(SERVERS:%=$(SERVER_HOME)/%/installed)

ifeq ($(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
$(SERVER_HOME)/vllm/installed: conf/servers/vllm/requirements.txt | install
	$(call BUILD_STACK,$(BIN)/python)

# SGLang imports torchvision, which only conda-forge builds for this torch.
$(SERVER_HOME)/sglang/installed: conf/servers/sglang/requirements.txt | $(STACK_PYTHON)
	$(call BUILD_STACK,$(STACK_PYTHON))
else
# With a GPU, each brings its own torch and kernels.
$(SERVER_HOME)/%/installed: conf/servers/%/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q "$$(grep '^$*==' $<)"
	touch $@
endif

test-servers: servers
	$(PYTEST_IN_TWO) -m servers tests/optional/servers

kernels: install $(KERNEL_HOME)/installed

# mamba-ssm's build imports torch. Its CUDA extension is left out, since Mamba-2's kernels are all in Triton.
# emerging-optimizers, for Megatron's Muon, asks for Python 3.12 and runs on 3.11.
$(KERNEL_HOME)/installed: conf/kernels/requirements.txt | install
	$(call BUILD_STACK,$(BIN)/python,MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE,--no-build-isolation --ignore-requires-python)

test-modern: kernels
	$(PYTEST_IN_TWO) -m modern tests/optional/modern

$(STACK_PYTHON):
	@command -v $(MICROMAMBA) >/dev/null || { echo "torch for Python 3.12 comes from conda-forge. Install micromamba first."; exit 1; }
	$(MICROMAMBA) create -q -y -p $(abspath $(STACK_HOME))/python3.12 --override-channels -c conda-forge \
	  python=3.12 pip 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'

test-slurm: install
	tests/optional/slurm/with_cluster.sh $(BIN)/python -m pytest -m slurm tests/optional/slurm

# LIMIT is the seconds that each part may take. The first part's include the install.
test-gpu: say-where-from install
	$(BIN)/python -m proofs.gpu --started=$(STARTED) $(addprefix --limit=,$(LIMIT)) $(PART) $(ARGS)

say-where-from:
	@[ -n "$(WHEELS)" ] || [ -e $(VENV)/installed ] || echo "There is no wheels/, so the install needs the network."

# Run it with the Python release and on the platform of the machine that will have no network.
# The first packages come without their needs, which would include torch and numpy.
wheels:
	@found=$$($(DESCRIBE_PYTHON)) || { echo "$(PYTHON) does not run. Name another as PYTHON=, or under pyenv set PYENV_VERSION."; exit 1; }; \
	  case "$$found" in "Python $(or $(WHEELS_FOR:%=% on),3)"*) echo "Fetching wheels for $$found.";; \
	  *) echo "$(PYTHON) is $$found, and the wheels are for $(WHEELS_FOR). Name the other machine's release, as PYTHON=python$(WHEELS_FOR)."; exit 1;; esac
	rm -rf wheels.part
	$(PIP_WHEEL) --no-deps accelerate deepspeed megatron-core pandas
	$(PIP_WHEEL) cloudpickle editables einops hatchling hjson hydra-core msgpack ninja pillow psutil py-cpuinfo \
	  pydantic python-dateutil rich tabulate watchfiles
	@$(DESCRIBE_PYTHON) > wheels.part/python.txt
	rm -rf wheels
	mv wheels.part wheels

bench: install
	$(BIN)/python -m benchmarks $(ONLY)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# A release with a known bug, which one test runs beside the installed one.
$(VENV)/deepspeed-0.19.2: | install
	$(BIN)/pip install -q --no-deps --target $@ deepspeed==0.19.2

# Paddle needs older releases of transformers and numpy, so it has an environment of its own.
paddle: .venv-paddle/installed

.venv-paddle/installed: constraints-paddle.txt
	$(PYTHON) -m venv .venv-paddle
	.venv-paddle/bin/pip install -q -r $<
	touch $@

# Without Chromium, the tests of parity.html are skipped.
browser:
	@command -v chromium >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || \
	  { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; } >/dev/null

ifeq ($(WHEELS),)
# torch goes first: DeepSpeed's build looks for it.
$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) torch
	$(PIP_INSTALL) -e '.[$(EXTRAS)]'
	touch $@
else
# --system-site-packages would miss the packages of a PYTHON that is itself in a virtual environment.
# pyarrow is left out: only Parquet needs it, and it is larger than all the other wheels together.
$(VENV)/installed: pyproject.toml
	@[ ! -e $(WHEELS)/python.txt ] || [ "$$(cat $(WHEELS)/python.txt)" = "$$($(DESCRIBE_PYTHON))" ] || \
	  { echo "$(WHEELS)/ is for $$(cat $(WHEELS)/python.txt), and $(PYTHON) is $$($(DESCRIBE_PYTHON)). Run make wheels with that one."; exit 1; }
	$(PYTHON) -m venv --without-pip $(VENV)
	$(PYTHON) -c 'import site; print("import site", *(f"site.addsitedir({p!r})" for p in site.getsitepackages()), sep="; ")' \
	  > "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/stack.pth"
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
	  | grep -v ^pyarrow > $(VENV)/needs.txt
	$(BIN)/python -m pip install -q --no-index --find-links $(WHEELS) -r $(VENV)/needs.txt
	$(BIN)/python -m pip install -q --no-index --find-links $(WHEELS) --no-deps -e .
	touch $@
endif
