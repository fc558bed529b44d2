.PHONY: demo test lint test-engines test-pythons environments clean

# Compiling torch anew in each of the tests' processes would triple their time.
unexport PYTHONDONTWRITEBYTECODE
export HF_HUB_DISABLE_TELEMETRY := 1

BIN := .venv/bin
BUILD := pyproject.toml scripts/venv.sh $(wildcard kvconnector/memory/*.[ch])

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

# The oldest and the newest Python in the classifiers, with quick tests that need no torch.
PYTHONS := $(shell sed -n 's/.*Python :: \(3\.[0-9]*\)".*/\1/p' pyproject.toml)
PORTABLE_TESTS := $(addprefix tests/,test_connector.py test_settings.py dispatch/test_faults.py dispatch/test_cuts.py) \
	tests/testing/test_local.py::TestBothTiers tests/local/test_damage.py tests/memory/test_kernel.py \
	-k 'not (harmed or flipped_bytes or random_histories or bad_block_table or each_kernel)'

test-pythons: test-python-$(firstword $(PYTHONS)) test-python-$(lastword $(PYTHONS))

test-python-%:
	scripts/test-python.sh $* $(PORTABLE_TESTS) $(ARGS)

# Installs all that `test` and `test-engines` need, and runs nothing.
environments: .venv/test.done
	scripts/system-packages.sh $(SYSTEM_PACKAGES)

.venv/demo.done: $(BUILD)
	scripts/venv.sh .venv --reinstall-package kvconnector --editable '.[transformers]'
	touch $@

.venv/test.done: $(BUILD)
	scripts/venv.sh .venv --reinstall-package kvconnector --editable '.[transformers,mooncake-cpu,plot]' --group test
	touch $@ .venv/demo.done

# Each engine has an environment of its own, and adds to `test-engines` and `environments`.
include $(wildcard tests/*/rules.mk tests/plugins/*/rules.mk)

clean:
	rm -rf .venv .venv-* build dist *.egg-info kvconnector/memory/*.so
