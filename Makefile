# make demo        set up, then read GPT-2's weights into memory and write them back
# make test        set up, then check format, lint and types, and run every test
# make sanitize    the core's tests under ASan with UBSan, and under TSan; a part of make test
# make test-vllm   load models and offload blocks by the real vLLM, in an environment of its own
# make test-torch-cuda  run PyTorch's CUDA build on the simulated GPU
# make test-oldest run the tests of other libraries on their oldest releases; a part of make test
# make test-servers  run S3's tests on MinIO and on Garage, which micromamba installs
# make gpu-wheels  gather what a machine with PyTorch and a GPU, but no network, lacks
# make gpu-report  race and test on a GPU, in STAGES, into a folder; see docs/gpu-report.md
# make bench       compare with other libraries
# make campaign    the long run of tests/campaign
# make wheel       build a manylinux wheel for PYTHON, and an sdist, into dist/
# make installs    try the wheel, the sdist and the git URL in clean environments, on PYTHONS
# make docs        build the manual as a site, into build/docs

PYTHON ?= python3
PYTHONS ?= $(PYTHON)
VENV ?= .venv

# For gpu-wheels: the Python, CUDA and processor of the machine with the GPU.
GPU_PYTHON ?= 3.12
GPU_CUDA ?= 13
GPU_MACHINE ?= x86_64
WHEELS ?= gpu-wheels
# For gpu-report.
STAGES ?= races tests models chunks sweep
STAGE_SECONDS ?= 450
REPORT ?= gpu-report
DISK ?= .
SCRATCH ?= build/gpu-report

BIN := $(abspath $(VENV))/bin
VLLM := $(abspath $(VENV))/vllm/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
JOBS := $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))
SEAWEEDFS := $(HOME)/.cache/gds-store/seaweedfs
SERVERS := $(HOME)/.cache/gds-store/servers
NATIVE := $(wildcard native/*)
CXX_FILES := $(filter %.cpp %.h,$(NATIVE))
SANITIZERS := address,undefined thread
BENCHMARKS := local remote adapters file_clients loading models pretrained data saving sync chunks \
	zarr_chunks cache tensor_cache tensor_cache_scale flows scheduling experiments pool \
	encryption xarray_cube
export HF_HUB_DISABLE_TELEMETRY := 1
# pip compiles nothing, so what gets imported must be compiled once, and not in every subprocess.
IN_VENV := env -u MAKEFLAGS -u PYTHONDONTWRITEBYTECODE \
	PYTHONPYCACHEPREFIX="$(abspath $(VENV))/bytecode" PATH="$(BIN):$$PATH"

# "cuda12" or "cuda13", by the driver; empty without a GPU.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && \
	{ nvidia-smi | grep -q 'Version: 12\.' && echo cuda12 || echo cuda13; })
NVCOMP := ,nvcomp$(patsubst %,-%,$(filter cuda12,$(GPU)))
SIMULATOR := $(if $(GPU),,tests/simgpu/run --gds)
# The simulated GPU is small and slow, so a report on it divides its sizes.
SHRINK ?= $(if $(GPU),1,256)
CORE := $(VENV)/.core$(GPU)

.PHONY: demo test test-suite test-real-cufile test-oldest test-servers test-torch-cuda test-vllm \
	vllm-env check sanitize seaweedfs gpu-wheels gpu-report bench campaign wheel installs docs

demo: $(VENV)/.demo$(GPU)
	$(BIN)/python examples/round_trip.py

# Two at a time, the longest first. The oldest libraries are tested while the rest is installed.
test:
	$(MAKE) --jobs=2 --keep-going --output-sync=target --no-print-directory \
		test-suite test-oldest sanitize check docs test-real-cufile

test-suite: $(CORE) seaweedfs
	$(BIN)/python tests/models.py
	$(IN_VENV) python -m tests.s3 $(SIMULATOR) python -m pytest -q -n $(JOBS)

# On a GPU the suite itself meets NVIDIA's cuFile.
test-real-cufile: $(CORE)
	$(if $(GPU),,$(IN_VENV) $(SIMULATOR) --real-cufile --claim-dma python -m pytest -q -n $(JOBS) \
		-k cufile tests/behaviour tests/routes tests/services/fs tests/simgpu/test_cufile.py)

test-oldest: seaweedfs
	$(IN_VENV) tests/oldest/run

test-servers: $(CORE)
	test -x "$(SERVERS)/bin/minio" -a -x "$(SERVERS)/bin/garage" || \
		micromamba create --quiet -y -p "$(SERVERS)" -c conda-forge minio-server garage
	for server in MinIO Garage; do S3_SERVER=$$server $(IN_VENV) $(SIMULATOR) python -m pytest -q \
		-k 's3- or test_server' tests/behaviour tests/services/s3 || exit; done

test-torch-cuda: $(CORE)
	$(IN_VENV) tests/simgpu/run-with-torch python -m pytest -q -n $(JOBS) -k 'not cpu' \
		--ignore tests/gpu/test_report.py tests/gpu tests/memory/test_pytorch_on_a_gpu.py \
		tests/memory/test_allocators.py tests/formats/test_groups.py

vllm-env:
	$(PYTHON) -m venv $(VLLM)/..
	$(VLLM)/python -m pip install --quiet -r tests/vllm/requirements.txt .
	$(VLLM)/python -m pip install --quiet --no-deps vllm==0.36.0 xgrammar==0.2.9 compressed-tensors==0.20.1

# The package there is an installed one, which this folder must not hide.
test-vllm: vllm-env
	$(VLLM)/pytest -q -o pythonpath= --confcutdir tests/vllm tests/vllm
	$(VLLM)/python tests/vllm/compare.py

check: $(CORE)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/clang-tidy --quiet --config-file .clang-tidy -p build/core \
		build/core/CMakeFiles/_core.dir/Unity/*.cxx

# A real driver does not run under the sanitizers, so they always get the simulated one.
sanitize: $(CORE)
	for kind in $(SANITIZERS); do $(IN_VENV) tests/core/sanitized $$kind || exit; done

campaign: $(CORE) seaweedfs
	$(PIP) --no-deps torchao
	$(IN_VENV) $(SIMULATOR) python -m pytest -q -n $(JOBS) --long tests/campaign

# The wheel is built from the sdist, which proves that one complete.
wheel:
	@tools=$$(mktemp -d) && trap 'rm -rf "$$tools"' EXIT && $(PYTHON) -m venv "$$tools" && \
	export PATH="$$tools/bin:$$PATH" && pip install --quiet auditwheel build patchelf && \
	python -m build --quiet -Ccmake.define.PORTABLE=ON --outdir "$$tools/out" && \
	auditwheel repair --strip --wheel-dir dist "$$tools"/out/*.whl && cp "$$tools"/out/*.tar.gz dist/

installs:
	for python in $(PYTHONS); do tests/installs $$python || exit; done

docs: $(CORE)
	$(IN_VENV) sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

# The S3 server of tests/s3.py, which takes moto's where this one is missing.
seaweedfs:
	@command -v "$${WEED:-weed}" >/dev/null || test -x "$(SEAWEEDFS)/bin/weed" || \
		{ command -v micromamba >/dev/null && \
		micromamba create --quiet -y -p "$(SEAWEEDFS)" -c conda-forge seaweedfs; } || \
		echo "SeaweedFS cannot be installed with micromamba, so moto will serve S3."

bench: $(CORE) seaweedfs vllm-env
	$(PIP) -r bench/requirements.txt
	for name in $(BENCHMARKS); do $(IN_VENV) python -m bench.$$name || exit; done
	$(VLLM)/python -P -c 'import runpy, sys; sys.path.append("."); runpy.run_module("bench.vllm_prefix", run_name="__main__")'
	$(IN_VENV) $(SIMULATOR) python -m bench.bucket
	$(IN_VENV) $(SIMULATOR) python -m bench.device
	$(IN_VENV) $(SIMULATOR) python -m bench.attention_blocks
	$(IN_VENV) $(SIMULATOR) python -m bench.gpu_chunks $(if $(GPU),,share)
	$(if $(GPU),$(BIN)/python -m bench.weights)
	$(if $(GPU),,$(IN_VENV) tests/simgpu/run python -m bench.data tables hdf5 shards)

gpu-wheels:
	$(PYTHON) -m bench.report.wheels "$(WHEELS)" --python $(GPU_PYTHON) --cuda $(GPU_CUDA) \
		--machine $(GPU_MACHINE)

# It runs on PYTHON as that is, and not in VENV, since a rented machine has a PyTorch of its own.
gpu-report:
	@PYTHONDONTWRITEBYTECODE=1 $(if $(SIMULATOR),$(PYTHON) $(SIMULATOR)) $(PYTHON) -m bench.report \
		$(STAGES) --folder "$(REPORT)" --wheels "$(WHEELS)" --scratch "$(SCRATCH)" \
		--disk "$(DISK)" --seconds $(STAGE_SECONDS) --jobs $(JOBS) --shrink $(SHRINK)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo$(GPU): pyproject.toml $(NATIVE) | $(BIN)/python
	$(PIP) --editable ".$(if $(GPU),[$(GPU)])" huggingface_hub
	touch $@

$(VENV)/.dev$(GPU): pyproject.toml tests/simgpu/requirements.txt | $(BIN)/python
	$(PIP) -Cwheel.cmake=false --editable ".[dev$(GPU:%=,%)$(if $(GPU),$(NVCOMP))]" \
		$(if $(GPU),,-r tests/simgpu/requirements.txt)
	@# Plain "torch" would be a CUDA build of several gigabytes.
	@$(BIN)/python -c 'import torch' 2>/dev/null || $(PIP) 'torch==2.13.0+cpu' 2>/dev/null || \
		echo "pip finds no CPU build of PyTorch, so the tests that need PyTorch will skip."
	$(PIP) --no-deps torchdata
	@# Where there is no PyTorch, these would bring that CUDA build.
	if $(BIN)/python -c 'import torch' 2>/dev/null; then \
		$(PIP) accelerate diffusers lightning peft sentence-transformers webdataset; fi
	touch $@

# Its folder is kept, for clang-tidy and so that a change compiles only what it touches.
$(CORE): $(VENV)/.dev$(GPU) $(NATIVE)
	$(IN_VENV) $(PIP) --no-deps --no-build-isolation -Cbuild-dir=build/core --editable .
	touch $@
