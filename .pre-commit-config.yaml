# The hooks run the tools in .venv, which `make check` sets up, so they need no network and agree with CI.
# Install them with: .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(kvconnector/|plugins/|pyproject\.toml$)
        pass_filenames: false
      - id: layers
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^(kvconnector/|plugins/|pyproject\.toml$)
        pass_filenames: false
