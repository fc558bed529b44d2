.PHONY: demo test lint test-engines clean

# Compiling torch anew in each of the tests' processes would triple their time.
unexport PYTHONDONTWRITEBYTECODE
export HF_HUB_DISABLE_TELEMETRY := 1

BIN := .venv/bin
BUILD := pyproject.toml scripts/venv.sh $(wildcard kvconnector/transfer/*.[ch])

demo: .venv/demo.done
	$(BIN)/python examples/quickstart.py $(ARGS)

test: lint
	scripts/system-packages.sh
	$(BIN)/pytest $(ARGS)

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/demo.done: $(BUILD)
	scripts/venv.sh .venv --reinstall-package kvconnector --editable '.[transformers]'
	touch $@

.venv/test.done: $(BUILD)
	scripts/venv.sh .venv --reinstall-package kvconnector --editable '.[transformers,mooncake-cpu,plot]' --group test
	touch $@ .venv/demo.done

# Each engine has an environment of its own, and adds its target to `test-engines`.
include $(wildcard tests/*/rules.mk tests/engines/*/rules.mk)

clean:
	rm -rf .venv .venv-* build dist *.egg-info kvconnector/transfer/*.so
