# Runs the make targets of .ci/run, each on a machine of its own.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [check, test, test-engines, test-triton, test-pythons, test-lowest, check-locks, wheels]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests/release builds earlier releases from the history
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # the version that the locks are for
      - uses: mamba-org/setup-micromamba@v2 # for other Pythons, and old CPU builds of torch
        with:
          init-shell: none
      - name: Allow the tests' user namespaces
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - name: Run the target
        env:
          TARGET: ${{ matrix.target }}
        run: |
          if [ "$TARGET" = test ]; then
            # Mooncake's tests make network namespaces, which needs root.
            sudo env "PATH=$PATH" make test
          else
            make "$TARGET"
          fi
      - uses: actions/upload-artifact@v4
        if: matrix.target == 'wheels'
        with:
          name: dist
          path: dist/
          if-no-files-found: error
