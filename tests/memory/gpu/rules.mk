.PHONY: test-triton test-gpu gpu-wheels
ENVIRONMENTS += .venv-triton

# Triton has an environment of its own, because torch and transformers behave differently where it is installed.
test-triton: .venv-triton/test.done
	TRITON_INTERPRET=1 .venv-triton/bin/pytest -m triton tests/memory/gpu tests/memory/test_sanitizers.py $(ARGS)

.venv-triton/test.done: $(BUILD)
	scripts/venv.sh --torch .venv-triton --reinstall-package kvconnector --editable '.[bench,testing]' triton pytest-timeout
	touch $@

test-gpu:
	scripts/test-gpu.sh

gpu-wheels:
	scripts/test-gpu.sh --download $(or $(PYTHON_VERSION),3.12)
