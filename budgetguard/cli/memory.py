"""`budgetguard memory`: what is kept of a user, and what to do about a poisoned entry."""

from typing import TYPE_CHECKING, Annotated

import typer

from budgetguard.cli.common import AsJson, open_guard, open_ledger, plain, print_json, print_table, warn
from budgetguard.cli.options import ByOrLogin, author
from budgetguard.errors import ConfigError

if TYPE_CHECKING:
    from budgetguard.memory import Entry, Memory
    from budgetguard.memory.access import Owner

app = typer.Typer(no_args_is_help=True, help="See, quarantine and delete what agents remember.")

Tenant = Annotated[str | None, typer.Option(help="The owner's tenant.")]
User = Annotated[str | None, typer.Option(help="The owner. Without it, the tenant's own entries.")]
Id = Annotated[str, typer.Argument(help="The id of an entry or of a quarantine.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]

_PREVIEW = 60


@app.command("list")
def list_entries(
    context: typer.Context, tenant: Tenant = None, user: User = None, as_json: AsJson = False
) -> None:
    """List what is kept of one owner."""
    kept = _kept(context, _owner(tenant, user))
    if as_json:
        return print_json(kept)
    rows = [
        (e.id, e.kind, e.source, "quarantined" if e.quarantined else e.expires_at.date(), _preview(e.text))
        for e in kept
    ]
    return print_table(["id", "kind", "source", "expires", "text"], rows)


@app.command()
def export(context: typer.Context, tenant: Tenant = None, user: User = None) -> None:
    """Print all that is kept of one owner, as JSON."""
    print_json(_kept(context, _owner(tenant, user)))


@app.command()
def erase(
    context: typer.Context,
    tenant: Tenant = None,
    user: User = None,
    evidence: Annotated[bool, typer.Option("--evidence", help="Also entries in quarantine.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete all that is kept of one owner."""
    from budgetguard.memory import deletion

    owner = _owner(tenant, user)
    _confirm(yes, f"Delete the memory of {owner}?")
    erased = deletion.erase(open_ledger(context), owner, with_evidence=evidence)
    if tenant is None and not (erased.deleted or erased.kept_as_evidence):
        warn("users are inside their tenant; if this one has a tenant, name it with --tenant")
    _say(as_json, erased, f"Entries deleted: {erased.deleted}. Kept as evidence: {erased.kept_as_evidence}.")


@app.command()
def delete(context: typer.Context, id: Id, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete an entry, or all the entries of a quarantine."""
    _confirm(yes, f"Delete the text under {id!r}, evidence or not?")
    deleted = _memory(context).delete(id)
    _say(as_json, {"deleted": deleted}, f"Entries deleted: {deleted}.")


@app.command()
def quarantine(
    context: typer.Context,
    reason: Annotated[str, typer.Option(help="Why.")],
    id: Annotated[str | None, typer.Argument(help="An entry's id.")] = None,
    source: Annotated[str | None, typer.Option(help="All entries from exactly this source.")] = None,
    task: Annotated[str | None, typer.Option(help="All that this task or a descendant wrote.")] = None,
    tenant: Annotated[str | None, typer.Option(help="With --source: only in this tenant.")] = None,
    by: ByOrLogin = None,
    as_json: AsJson = False,
) -> None:
    """Hide entries and all derived from them, and keep them as evidence."""
    made = _memory(context).quarantine(
        id, source=source, task=task, tenant=tenant, reason=reason, by=author(by)
    )
    _say(as_json, made, f"Entries hidden: {made.entries}. Next: budgetguard memory report {made.id}")


@app.command()
def quarantined(
    context: typer.Context,
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="The most entries to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List the standing quarantines, and the newest entries in them."""
    from budgetguard.memory.quarantine import quarantined, standing

    ledger = open_ledger(context)
    rules, hidden = standing(ledger), quarantined(ledger, limit)
    if as_json:
        return print_json({"quarantines": rules, "entries": hidden})
    print_table(
        ["id", "of", "target", ">entries", "by", "reason"],
        [(q.id, q.of, q.target, q.entries, q.by, q.reason) for q in rules],
        title="Quarantines",
    )
    rows = [(e.id, e.kind, e.source, e.tenant, e.user) for e in hidden]
    return print_table(["id", "kind", "source", "tenant", "user"], rows, title="Entries")


@app.command()
def lift(context: typer.Context, id: Id, by: ByOrLogin = None, as_json: AsJson = False) -> None:
    """End a quarantine."""
    freed = _memory(context).lift(id, by=author(by))
    _say(as_json, {"freed": freed}, f"Entries out of quarantine: {freed}.")


@app.command()
def report(context: typer.Context, id: Id, as_json: AsJson = False) -> None:
    """Show the tasks that read the entries, and what they paid for afterwards."""
    from budgetguard.ledger.scopes import checked_name
    from budgetguard.memory.report import report

    found = report(open_ledger(context), checked_name("id", id))
    if as_json:
        return print_json(found)
    rows = [(e.id, e.kind, e.source, e.task, _preview(e.text)) for e in found.entries]
    print_table(["id", "kind", "source", "written by", "text"], rows, title="Entries")
    print_table(
        ["task", "name", "tenant", "user", "first read"],
        [(r.task, r.name, r.tenant, r.user, f"{r.first_read_at:%Y-%m-%d %H:%M:%S}") for r in found.readers],
        title="Readers",
    )
    paid = {operation.id: operation for reader in found.readers for operation in reader.operations}
    print_table(
        ["operation", "task", "name", "state", ">amount"],
        [(o.id, o.task, o.model or o.name, o.state, f"{o.amount:f} {o.currency}") for o in paid.values()],
        title="Paid for afterwards",
    )
    total = ", ".join(f"{amount:f} {currency}" for currency, amount in found.spent.items())
    return typer.echo(plain(f"Total: {total or 'nothing'}").plain)


@app.command()
def prune(context: typer.Context, as_json: AsJson = False) -> None:
    """Delete what has expired, and compact the search index."""
    expired = _memory(context).prune()
    _say(as_json, {"expired": expired}, f"Expired entries deleted: {expired}.")


def _memory(context: typer.Context) -> "Memory":
    from budgetguard.memory import Memory

    open_ledger(context).database.read(lambda _: None)  # a mistyped ledger must not be created
    return Memory(open_guard(context))


def _owner(tenant: str | None, user: str | None) -> "Owner":
    from budgetguard.memory.access import Owner
    from budgetguard.memory.checks import optional_name

    if tenant is None and user is None:
        raise ConfigError("name the owner with --tenant, --user or both")
    return Owner(optional_name("tenant", tenant), optional_name("user", user))


def _kept(context: typer.Context, owner: "Owner") -> "list[Entry]":
    from budgetguard.memory.entry import load

    ledger = open_ledger(context)
    return ledger.database.read(lambda connection: load(connection, ledger.config.timezone, owner.owns))


def _preview(text: str) -> str:
    return text if len(text) <= _PREVIEW else f"{text[: _PREVIEW - 3]}..."


def _confirm(yes: bool, question: str) -> None:
    if not yes:
        typer.confirm(plain(question).plain, abort=True, err=True)


def _say(as_json: bool, value: object, sentence: str) -> None:
    if as_json:
        print_json(value)
    else:
        typer.echo(sentence)
