# Every target sets up what it needs. ARGS goes to the command or to pytest.
export TPU := $(shell python3 optimum_tpu/runtimes/hardware.py)
EXTRA := $(if $(TPU),tpu,$(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),cuda))
BIN := .venv/bin
PYTEST := -m pytest -q -n 2 --dist worksteal
# With small models, half of a test's time would go to optimizing machine code.
QUICK_COMPILER := XLA_FLAGS='--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes --xla_cpu_use_fusion_emitters=false'
# It pins a huggingface_hub that is long gone, and works with today's.
TGI_CLIENT = .uv/bin/uv pip install --quiet --python $(1) --no-deps text-generation==0.7.0

.PHONY: run serve lint test test-long test-optimized test-tpu-path test-torch-xla test-tpu test-oldest test-newest docs

run: .venv/installed
	$(BIN)/optimum-tpu generate $(ARGS)

serve: .venv/installed
	$(BIN)/optimum-tpu serve $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/dev-installed
	$(QUICK_COMPILER) $(BIN)/python $(PYTEST) -m 'not long and not optimized' $(ARGS)

test-long: .venv/dev-installed
	$(QUICK_COMPILER) $(BIN)/python $(PYTEST) -m 'long and not optimized' $(ARGS)

test-optimized: .venv/dev-installed
	$(BIN)/python $(PYTEST) -m optimized $(ARGS)

test-tpu-path: .venv/dev-installed
	$(QUICK_COMPILER) $(BIN)/python $(PYTEST) tests/tpu_path $(ARGS)

test-tpu: .venv/dev-installed
	$(BIN)/python -m pytest -q --platform tpu -m '' tests/api/test_parity.py tests/engine tests/executor \
		tests/loading/test_kernel_check.py tests/kernels/test_kernels.py tests/graph/test_operators.py $(ARGS)

test-torch-xla: .venv-torch-xla/installed
	scripts/test-torch-xla .venv-torch-xla/bin/python $(ARGS)

docs: .venv/dev-installed
	$(BIN)/doc-builder build optimum_tpu docs/source --build_dir build/docs --clean --not_python_module --version main

# The quick tests on the two ends of the ranges in pyproject.toml.
test-oldest:
	PYTHON_VERSION=3.11 scripts/make-environment .venv-oldest 2.8.0 --resolution lowest-direct -e . 'jax==0.10.0'
	scripts/make-environment .venv-oldest 2.8.0 -e '.[test]'
	$(call TGI_CLIENT,.venv-oldest)
	.venv-oldest/bin/python $(PYTEST) $(ARGS)

test-newest:
	PYTHON_VERSION=3.12 scripts/make-environment .venv-newest 2.13.0 --upgrade -e '.[test,tpu]'
	$(call TGI_CLIENT,.venv-newest)
	.venv-newest/bin/python $(PYTEST) $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	scripts/make-environment .venv 2.13.0 -c constraints.txt -e '.$(if $(EXTRA),[$(EXTRA)])'
	touch $@

.venv/dev-installed: .venv/installed
	scripts/make-environment .venv 2.13.0 -c constraints.txt -e '.[dev]'
	$(call TGI_CLIENT,.venv)
	touch $@

.venv-torch-xla/installed: pyproject.toml
	scripts/make-environment .venv-torch-xla 2.9.0 -e '.[torch-xla,test]'
	touch $@
