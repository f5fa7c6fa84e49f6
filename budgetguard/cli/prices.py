"""`prices`: what a model costs, and fetching a newer table."""

from typing import Annotated

import typer

from budgetguard.cli.common import AsJson, answer, print_json, print_table, read_config, say, working
from budgetguard.errors import Unbounded
from budgetguard.money import NANO, USD, Money, to_decimal

app = typer.Typer()
prices = typer.Typer(no_args_is_help=True, help="Look up a model's price, or update the table.")
app.add_typer(prices, name="prices")

_MILLION = ("per million", 10**6)
_QUOTED = {"audio_minute": ("per minute", 60), "characters": _MILLION}


@prices.command()
def show(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The name that a request would give.")],
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who bills; by default openai, then anthropic.")
    ] = None,
    tier: Annotated[str, typer.Option(help="A service tier, such as batch or priority.")] = "default",
    prompt_tokens: Annotated[int, typer.Option(min=0, help="For models whose long prompts cost more.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Show the rates that a call would be charged, with the file's prices and discounts."""
    from budgetguard.pricing import Prices, snapshot

    table, found, refusals = Prices(read_config(context)), None, []
    for vendor in [provider.lower()] if provider else ["openai", "anthropic"]:
        try:
            found = found or table.model(vendor, model)
        except Unbounded as refusal:
            refusals.append(refusal)
    if found is None:
        raise refusals[0]
    found.dearest(tuple(found.rates())[:1], (tier,), prompt_tokens, False)  # refuses a tier that has no price

    rates = []
    for unit, rate in sorted(found.rates(tier, prompt_tokens).items()):
        per, count = _QUOTED.get(
            unit, _MILLION if unit.startswith(("input", "output", "cache")) else ("each", 1)
        )
        rates.append((unit, round(rate * count / NANO), per))
    source = snapshot.edition()[0] + " and the configuration" * found.is_configured
    if as_json:
        return print_json(
            {
                "model": found.name,
                "provider": found.vendor,
                "tier": tier,
                "currency": USD,
                "source": source,
                "rates": {unit: {"price": to_decimal(nanos), "per": per} for unit, nanos, per in rates},
                "max_output_tokens": found.max_output,
                "repriced_above_tokens": found.thresholds,
            }
        )
    rows = ((unit, Money(nanos), per) for unit, nanos, per in rates)
    print_table(("Unit", ">Price", ""), rows, title=f"{found.name} at {found.vendor}, {tier} tier")
    for threshold in found.thresholds:
        say(f"Prompts above {threshold:,} tokens have other rates; see --prompt-tokens.")
    return say(f"From {source}.", "dim")


@prices.command()
def update(
    url: Annotated[str | None, typer.Option(help="A mirror of the genai-prices table.")] = None,
    as_json: AsJson = False,
) -> None:
    """Download the newest price table. Nothing else ever does."""
    from budgetguard.pricing import snapshot

    with working("Downloading"):
        count = snapshot.download(url) if url else snapshot.download()
    path = snapshot.edition()[0]
    answer(
        as_json,
        {"models": count, "path": path},
        f"Saved the prices of {count:,} models to {path}. Processes use them from their next start.",
    )
