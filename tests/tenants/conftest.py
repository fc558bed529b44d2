from tests.cli.conftest import cli
from tests.memory_store import far

__all__ = ["cli", "far"]
