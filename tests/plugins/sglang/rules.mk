.PHONY: test-sglang soak-sglang bench-sglang
test-engines: test-sglang
soak: soak-sglang
ENVIRONMENTS += .venv-sglang
SYSTEM_PACKAGES += g++ libssl-dev

# SGLang compiles its page hash at first use, with the ninja of this environment.
SGLANG_PYTHON := PATH="$(CURDIR)/.venv-sglang/bin:$$PATH" TORCH_EXTENSIONS_DIR="$(CURDIR)/.venv-sglang/extensions" \
	.venv-sglang/bin/python

test-sglang: .venv-sglang/test.done
	scripts/system-packages.sh g++ libssl-dev
	$(SGLANG_PYTHON) -m pytest -o addopts=--import-mode=importlib -m 'not slow' $(ARGS) tests/plugins/sglang

soak-sglang: .venv-sglang/test.done
	scripts/system-packages.sh g++ libssl-dev
	$(SGLANG_PYTHON) -m pytest -o addopts=--import-mode=importlib -m slow tests/plugins/sglang

bench-sglang: .venv-sglang/test.done
	scripts/system-packages.sh g++ libssl-dev
	$(SGLANG_PYTHON) -m tests.benchmarks.sglang_peers $(ARGS)

.venv-sglang/test.done: $(BUILD) tests/plugins/sglang/requirements.txt
	scripts/venv.sh --torch .venv-sglang --reinstall-package kvconnector --editable '.[mooncake-cpu]' \
		--requirements tests/plugins/sglang/requirements.txt hypothesis pytest pytest-timeout
	scripts/venv.sh --torch .venv-sglang --no-deps sglang==1.0.1 openai-harmony==0.0.4 soundfile==0.13.1 xgrammar==0.2.9
	touch $@
