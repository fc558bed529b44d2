.PHONY: soak-transformers
soak: soak-transformers

soak-transformers: .venv/test.done
	$(BIN)/python -m tests.plugins.transformers.sweep
