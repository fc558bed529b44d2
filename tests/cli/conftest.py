"""Runs commands in this process, through the entry point that turns errors into sentences."""

import json
import sys
from dataclasses import dataclass

import pytest

from kvconnector.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def fails_with(self, *words):
        """One printable sentence, and a status that is not 0."""
        sentence = self.err.splitlines()[-1]
        assert self.status == 1
        assert sentence.startswith("kvconnector: ") and sentence.isprintable()
        assert [word for word in words if word not in sentence] == []
        return True


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvconnector", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        if isinstance(code := ended.value.code, str):
            return Outcome(1, out, err + code)
        return Outcome(code or 0, out, err)

    return run
