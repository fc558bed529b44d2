.PHONY: soak

# ARGS go to the campaign: `make soak ARGS="--seed 7"`.
soak: .venv/test.done
	scripts/system-packages.sh
	$(BIN)/python -m tests.soak $(ARGS)
	$(BIN)/python -m tests.soak.host
	$(BIN)/python -m tests.soak.planted
	FUZZ_SCALE=15 $(BIN)/pytest --quiet --timeout=1800 tests/fuzz
	$(BIN)/python -m tests.soak.scaling
