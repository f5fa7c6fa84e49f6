"""The demo, and the manual's commands run on the ledger that it leaves."""

import json
import re
import shlex
import sys
from pathlib import Path

import typer

from budgetguard.cli import app
from budgetguard.testing import FakeProvider
from tests.commands import run, start
from tests.support import ROOT, D

PAGES = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("cli.md", "dashboard.md"))
# These serve for ever or download, so only their options are checked. Other tests run them.
ONLY_PARSED = ("dashboard", "prices update")


def test_the_guarded_bill_stays_under_the_cap_and_nothing_is_left_behind(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    # Whatever honoured a proxy, or the user's own ledger and file, would fail or leave a trace.
    own = {"BUDGETGUARD_LEDGER": "real.db", "BUDGETGUARD_CONFIG": "missing.toml", "TMPDIR": str(scratch)}
    with FakeProvider() as proxy:
        proxies = dict.fromkeys(("http_proxy", "https_proxy"), proxy.url) | {"no_proxy": "", "NO_PROXY": ""}
        out, err = start("demo", "--json", **own, **proxies).communicate()
    assert (err, proxy.requests, list(tmp_path.rglob("*"))) == ("", [], [scratch])
    runs = json.loads(out)["runs"]
    assert [(r["sdk"], r["guarded"]) for r in runs] == [
        (s, g) for s in ("openai", "anthropic") for g in (False, True)
    ]
    for one in runs:
        share = D(one["bill"]) / D(one["cap"])
        assert (
            (D("0.8") <= share <= 1 and one["refused"])
            if one["guarded"]
            else (share > 4 and not one["refused"])
        )
        assert one["retries"]


def test_the_demo_never_takes_over_a_folder():
    Path("budgetguard.toml").write_text("# mine")
    assert "exists already" in run("demo", "--keep", ".").err
    assert [path.read_text() for path in Path().iterdir()] == ["# mine"]


def test_the_manuals_commands_run_on_the_demos_ledger(monkeypatch):
    def printed(*arguments):
        return json.loads(run(*arguments, "--json").out)

    lines = [
        line for block in re.findall(r"```sh\n(.*?)```", PAGES, re.DOTALL) for line in block.splitlines()
    ]
    samples = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("budgetguard ")]
    assert samples[:2] == [["demo"], ["demo", "--keep", "demo"]]
    assert "Provider's bill" in run(*samples[1]).out
    monkeypatch.chdir("demo")
    for name, text in re.findall(r"`(\w+\.csv)`:\n\n```csv\n(.*?)```", PAGES, re.DOTALL):
        Path(name).write_text(text)

    status, queue = printed("status"), printed("queue", "--limit", 0)
    assert min(status["unknown"], status["reviews"], status["approvals"]) >= 1
    for by, least in {"day": 60, "tenant": 5, "model": 4}.items():
        assert len(printed("report", "--by", by, "--since", "2020-01-01")["lines"]) >= least
    assert printed("tree", "quarterly-report")["children"][0]["children"]
    ids = {
        "UNKNOWN_ID": next(op["id"] for op in queue if not op["review"]),
        "REVIEW_ID": next(op["id"] for op in queue if op["review"]),
        "APPROVAL_ID": printed("approvals")[0]["id"],
    }

    Path("shop_app.py").write_text("")
    monkeypatch.setattr("sys.path", [*sys.path])
    for sample in samples[2:]:
        arguments = [ids.get(word, word) for word in sample[: sample.index(">") if ">" in sample else None]]
        if " ".join(arguments).startswith(ONLY_PARSED):
            arguments.append("--help")
        ran = run(*arguments)
        assert ran.code == 0 and ran.out, (sample, ran)
    assert printed("audit")["ok"]


def test_the_manual_shows_every_command():
    names = typer.main.get_command(app).commands.keys() - {"memory", "replay"}  # which have their own pages
    assert [name for name in names if f"\nbudgetguard {name}" not in PAGES] == []
