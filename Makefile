.PHONY: demo check test lint quick-tests wheels test-engines environments locks check-locks clean

# Without cached bytecode, each of the tests' processes would compile torch again, which triples their time.
unexport PYTHONDONTWRITEBYTECODE
export HF_HUB_DISABLE_TELEMETRY := 1

BIN := .venv/bin
TEST_WORKERS := 0
# An environment is built again when one of these changes.
BUILD := pyproject.toml setup.py scripts/venv.sh $(wildcard kvconnector/memory/*.[ch] locks/*/*.txt)
# The environments that CI builds, each of which has a lock. The rules.mk files add theirs.
ENVIRONMENTS := .venv .venv-wheels

demo: .venv/demo.done
	$(BIN)/python examples/quickstart.py $(ARGS)

check: lint quick-tests

test: lint
	scripts/system-packages.sh
	scripts/servers.sh
	$(BIN)/pytest --numprocesses=$(TEST_WORKERS) --dist=loadfile $(ARGS)

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick-tests: .venv/test.done
	$(BIN)/pytest --quick --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

wheels: .venv-wheels/test.done
	scripts/wheels.sh .venv-wheels/bin/python dist

# Each engine has an environment of its own, and adds its tests to `test-engines`.
include $(wildcard tests/*/rules.mk tests/*/*/rules.mk)

# Installs all that CI needs, and runs nothing.
environments: $(ENVIRONMENTS:%=%/test.done)
	scripts/system-packages.sh $(SYSTEM_PACKAGES)
	scripts/servers.sh

# Builds every environment again with the newest versions that fit, and records them.
locks:
	rm -rf locks .venv-uv $(ENVIRONMENTS)
	$(MAKE) environments
	scripts/locks.sh write $(ENVIRONMENTS)

check-locks: environments
	scripts/locks.sh check $(ENVIRONMENTS)

.venv/demo.done: $(BUILD)
	scripts/venv.sh --torch .venv --reinstall-package kvconnector --editable '.[transformers]'
	touch $@

.venv/test.done: $(BUILD)
	scripts/venv.sh --torch .venv --reinstall-package kvconnector --editable '.[bench,encryption,plot,s3,transformers,valkey]' --group test
	touch $@ .venv/demo.done

.venv-wheels/test.done: $(BUILD)
	scripts/venv.sh .venv-wheels --group wheels
	touch $@

clean:
	rm -rf .venv .venv-* build dist *.egg-info kvconnector/memory/*.so
