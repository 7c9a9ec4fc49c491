# `make demo` and `make test` set up whatever is missing first.
PYTHON ?= python3
BIN := .venv/bin
KERAS := build/keras-venv
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
QEMU_PACKAGES := qemu-user libc6-arm64-cross libc6-armhf-cross libc6-riscv64-cross
QEMU_LIBRARIES := $(patsubst %,/usr/%/lib,aarch64-linux-gnu arm-linux-gnueabihf riscv64-linux-gnu)
PYTEST_OPTIONS ?= -q -n auto --dist loadfile
# pytest gives each core a process of its own.
export OMP_NUM_THREADS ?= 1
export OPENBLAS_NUM_THREADS ?= 1
TORCH_VERSIONS ?= 2.8.0 2.14.1

.PHONY: demo test test-slow test-avx2 test-keras test-torch-versions lint qemu

demo: .venv/installed qemu
	$(BIN)/deploykit build models/speaker/deploy.toml --target rk3588 -o build/demo

test: .venv/installed qemu
	$(BIN)/pytest $(PYTEST_OPTIONS) -m "not slow"

test-slow: .venv/installed qemu
	$(BIN)/pytest $(PYTEST_OPTIONS) -m slow

# The quantizer chooses its formats for the host's instruction set, so these tests differ from one machine to the next.
test-avx2: .venv/installed qemu
	DEPLOYKIT_MAX_ISA=avx2 $(BIN)/pytest $(PYTEST_OPTIONS) -m "not slow" tests/quantizer tests/commands \
		tests/compiler/test_fixed_point.py

test-keras: $(KERAS)/installed
	$(KERAS)/bin/pytest -q tests/frontends/test_keras_extra.py

# The oldest and the newest PyTorch that deploykit takes. On Linux, pip's default builds are several gigabytes each.
test-torch-versions: $(TORCH_VERSIONS:%=build/torch-%-venv/installed) qemu
	for version in $(TORCH_VERSIONS); do \
		build/torch-$$version-venv/bin/pytest $(PYTEST_OPTIONS) tests/frontends/pytorch || exit; \
	done

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

# TensorFlow is large, and chooses its own versions of numpy and protobuf.
$(KERAS)/installed: pyproject.toml
	$(PYTHON) -m venv $(KERAS)
	$(KERAS)/bin/pip install --quiet --no-compile --editable ".[keras]" pandas scikit-learn pytest
	touch $@

# Each torchaudio wants its own PyTorch, and these tests do not need it.
build/torch-%-venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	sed -e 's/^torch==.*/torch==$*/' -e '/^torchaudio==/d' requirements-dev.txt > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-compile --requirement $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@

qemu:
	@if ! command -v qemu-aarch64 >/dev/null || ! ls -d $(QEMU_LIBRARIES) >/dev/null 2>&1; then \
		echo "Installing $(QEMU_PACKAGES) from the system's packages, to run Arm and RISC-V code on this machine."; \
		$(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $(QEMU_PACKAGES); \
	fi
