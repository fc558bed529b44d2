"""The conformance suite for backends. It needs pytest and Hypothesis."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("client", "faults", "machine", "peer", "suite")))

from kvconnector.testing.suite import BackendConformance  # noqa: E402 - an import before that line is not rewritten

__all__ = ["BackendConformance"]
