"""Each page: its queries and its template. Links are relative, so the pages work under any prefix."""

import importlib.resources
import io
import math
from decimal import Decimal
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from budgetguard.errors import ConfigError, LedgerUnavailable
from budgetguard.ledger import Ledger
from budgetguard.memory import quarantined
from budgetguard.reports import display, operations, overview, spend, status

_PERIODS = {"daily": "Today", "weekly": "This week", "monthly": "This month", "total": "All time"}
_FILTERS = ("tenant", "user", "cost_center", "model", "provider")
_LISTED, _BUDGETS, _REPORT_LINES, _TRACE_ROWS = 5, 8, 500, 500
_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src data:; form-action 'self';"
    " base-uri 'none'; frame-ancestors 'self'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class Pages:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            finalize=lambda value: value if isinstance(value, Markup) else display.visible(value),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {
            name: getattr(display, name) for name in ("money", "moment", "span", "label", "counted")
        }
        self._templates.globals |= {"link": _link, "percent": _percent, "share_used": status.share_used}

    def overview(self, request: Request) -> Response:
        ledger, asked = self._ledger, request.query_params
        if (period := asked.get("period", "monthly")) not in _PERIODS:
            raise ConfigError(f"{period!r:.40} is not a period; use {', '.join(_PERIODS)}")
        glance, shows_all = overview.overview(ledger, asked.get("currency"), period), "all" in asked
        listed = _REPORT_LINES if shows_all else _LISTED
        standing = status.status(ledger, limit=_REPORT_LINES if shows_all else _BUDGETS)
        return self._render(
            "overview.html",
            status=standing,
            glance=glance,
            axis=_axis(max(spent for _, spent in glance.days)),
            period=period,
            periods=_PERIODS,
            shows_all=shows_all,
            approvals=operations.pending_approvals(ledger, limit=listed),
            reviews=operations.queue(ledger, review=True, limit=listed) if standing.reviews else [],
            unknown=operations.queue(ledger, review=False, limit=listed) if standing.unknown else [],
            refusals=overview.recent_incidents(ledger, "refused", listed),
            overruns=overview.recent_incidents(ledger, "overrun", listed),
            quarantined=quarantined(ledger, limit=listed),
            tasks=operations.recent_tasks(ledger, 10 * _LISTED if shows_all else _LISTED),
        )

    def report(self, request: Request) -> Response:
        asked = request.query_params
        by, names = asked.get("by", "tenant"), {name: asked[name] for name in _FILTERS if asked.get(name)}
        selection = spend.Selection(*spend.day_range(asked.get("since"), asked.get("until")), {**names})
        found = spend.report(self._ledger, by.split(","), selection)
        if asked.get("format") == "csv":
            display.write_csv(text := io.StringIO(), found.header, (line.cells() for line in found.lines))
            headers = _HEADERS | {"content-disposition": 'attachment; filename="spend.csv"'}
            # Without the byte-order mark, Excel reads the file in a legacy code page.
            return Response(text.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")
        context = {"by": by, "names": names, "dimensions": spend.DIMENSIONS, "filters": _FILTERS}
        return self._render("report.html", report=found, limit=_REPORT_LINES, pruned=spend.PRUNED, **context)

    def trace(self, request: Request) -> Response:
        typed = request.query_params.get("id", "")
        try:
            found = operations.trace(self._ledger, typed, limit=_TRACE_ROWS)
        except ConfigError:  # a pasted id often has a space at its end
            found = operations.trace(self._ledger, typed.strip(), limit=_TRACE_ROWS)
        if isinstance(found, operations.TaskView):
            return self._render("task.html", task=found)
        return self._render("operation.html", op=found)

    def style(self, request: Request) -> Response:
        sheet = importlib.resources.files(__package__).joinpath("style.css").read_bytes()
        return Response(sheet, headers=_HEADERS, media_type="text/css")

    def problem(self, request: Request, error: Exception) -> Response:
        code = 503 if isinstance(error, LedgerUnavailable) else 400
        return self._render("problem.html", code, problem=error)

    def _render(self, template: str, code: int = 200, /, **context: Any) -> Response:
        page = self._templates.get_template(template).render(zone=self._ledger.config.timezone, **context)
        return HTMLResponse(page, code, _HEADERS)


def _link(page: str, **query: object) -> str:
    return f"{page}?{urlencode({name: value for name, value in query.items() if value is not None})}"


def _percent(part: Decimal | int, whole: Decimal | int) -> str:
    """A length for a bar, which never leaves its box."""
    return f"{min(max(part / whole, 0), 1) if whole else 0:.2%}"


def _axis(largest: Decimal) -> list[Decimal]:
    """Round amounts from the top of a chart down to zero, at most four steps apart."""
    magnitude = Decimal(10) ** (largest / 4 or Decimal(1)).adjusted()
    step = next(n * magnitude for n in (1, 2, 5, 10) if 4 * n * magnitude >= largest)
    return [step * n for n in range(max(math.ceil(largest / step), 1), -1, -1)]
