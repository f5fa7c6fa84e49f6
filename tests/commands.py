"""Running the `budgetguard` command in this process, as its entry point does."""

import contextlib
import io
import json
import os
import subprocess
import sys
from typing import NamedTuple

from budgetguard.cli import main
from tests.support import ROOT

HOSTILE_NAMES = ["<script>alert(1)</script>", "=1+2", "[red]x[/red]", "\x1b]0;x\x07\x1b[31m", "a\u202eb\nc"]


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(list(map(str, arguments)))
        except SystemExit as exit:
            return Ran(exit.code or 0, out.getvalue(), err.getvalue())


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "budgetguard", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


class Command:
    """The command on one ledger."""

    def __init__(self, ledger):
        self.ledger = ledger

    def run(self, *arguments):
        return run("--ledger", self.ledger, *arguments)

    def __call__(self, *arguments, code=0):
        ran = self.run(*arguments)
        assert ran.code == code, ran
        return ran.out

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code))

    def error(self, *arguments):
        """It must fail with one line, and print nothing else."""
        ran = self.run(*arguments)
        assert (ran.code, ran.out, ran.err.count("\n")) == (1, "", 1), ran
        return ran.err


def buy(guard, key, amount, cost=None, **task):
    with guard.task(**task):
        return guard.reserve(key, amount, provider="shop").submit().settle(cost or amount)


def lose(guard, key, amount, provider="shop", **task):
    with guard.task(**task):
        return guard.reserve(key, amount, provider=provider).submit().mark_unknown("no reply")
