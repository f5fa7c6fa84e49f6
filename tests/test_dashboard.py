import contextlib
import html
import json
import re
import shutil
import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from fastapi import FastAPI
from starlette.responses import Response
from starlette.testclient import TestClient

from budgetguard import ConfigError
from budgetguard.dashboard import create_app
from budgetguard.memory import Memory
from tests.commands import HOSTILE_NAMES, Command, buy, lose, start
from tests.support import outcome, require

TOKEN = "a-token-of-some-length"
CONFIG = {"tenants": {"*": {"daily": "$20"}}, "approvals": {"above": "$10"}}
QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def visit(ledger, config=CONFIG, **options):
    return TestClient(create_app(config, ledger=ledger, **options), "http://localhost")


def section(page, id):
    markup = re.search(rf'id="{id}">(.*?)</section>', page.text, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def fill(guard, name):
    """One of everything, with `name` wherever the app or a person chooses the text."""
    with guard.task(name, id=name, tenant=name, user=name):
        buy(guard, f"dear {name}", 2, 3, name=name)
        lose(guard, f"lost {name}", 4, provider=name)
        outcome(guard.reserve, f"large {name}", 11)
        outcome(guard.reserve, f"huge {name}", 99)
        entry = Memory(guard).remember("the entry's own words", kind="fact", source=name)
    Memory(guard).quarantine(entry.id, reason=f"planted {name}")
    guard.admin.stop(tool=name, reason=name)
    guard.ledger.catch_up()


def test_the_overview_shows_one_of_everything(both_databases, make_guard, ledger):
    fill(make_guard(**CONFIG), "acme")
    page = visit(ledger).get("/")
    assert "acme tenant, daily 35% $3.00 – $4.00 $20.00" in section(page, "budgets")  # noqa: RUF001
    assert "acme $3.00 100%" in section(page, "leaders")
    assert "large acme $11.00" in section(page, "approvals")
    assert "dear acme $3.00 acme · shop · agreed $2.00" in section(page, "reviews")
    assert "lost acme $4.00 acme · no reply" in section(page, "unknown")
    assert "cannot cover $99.00" in section(page, "refusals")
    assert "above its hold of $2.00" in section(page, "overruns")
    assert "planted acme" in section(page, "quarantined")
    assert "done $3.00" in section(page, "tasks")
    assert "Stopped: tool acme" in page.text
    assert "own words" not in page.text


def test_every_link_works_behind_an_apps_own_login_and_names_stay_text(make_guard, ledger):
    guard = make_guard(**CONFIG)
    for name in ("a/b?c#d&e\"'", HOSTILE_NAMES[0], HOSTILE_NAMES[3]):
        fill(guard, name)
    site = FastAPI()
    site.mount("/admin/budgets", create_app(CONFIG, ledger=ledger, hosts=["testserver"]))

    @site.middleware("http")
    async def login(request, call_next):
        return await call_next(request) if request.headers.get("x-user") else Response(status_code=403)

    assert TestClient(site).get("/admin/budgets/").status_code == 403
    browser = TestClient(site, headers={"x-user": "ops"})
    pending, seen = [browser.get("/admin/budgets").url], set()
    while pending:
        page = browser.get(url := pending.pop())
        assert (page.status_code, url.path[:15]) == (200, "/admin/budgets/"), url
        assert "\x1b" not in page.text
        if "html" in page.headers["content-type"]:
            assert "<script" not in page.text
            links = {url.join(html.unescape(link)) for link in re.findall('href="([^"#]*)', page.text)}
            # Days without spend would only multiply the reports.
            links = {link for link in links - seen if link.scheme != "data" and len(seen) < 90}
            pending, seen = pending + list(links), seen | links
    assert {url.path.rpartition("/")[2] for url in seen} == {"", "report", "trace", "style.css"}
    assert (
        "&lt;script&gt;alert(1)" in browser.get("/admin/budgets/trace", params={"id": HOSTILE_NAMES[0]}).text
    )


def test_the_report_downloads_as_a_spreadsheet(guard, ledger):
    buy(guard, "a", 2, tenant="=1+2")
    assert (
        visit(ledger).get("/report?format=csv").content.decode("utf-8-sig").endswith("'=1+2,USD,1,2,0,0,0\n")
    )


def test_it_answers_only_its_own_hosts_and_changes_nothing(guard, ledger):
    guard.balance()
    browser = visit(ledger)
    for host, code in {
        "localhost:8377": 200,
        "127.0.0.1": 200,
        "[::1]:1": 200,
        "rebound.example": 400,
    }.items():
        assert browser.get("/", headers={"host": host}).status_code == code, host
    assert browser.post("/").status_code == 405
    assert "default-src 'none'" in browser.get("/").headers["content-security-policy"]


def test_a_token_guards_every_page(guard, ledger):
    guard.balance()
    browser = visit(ledger, token=TOKEN)
    for path in ("/", "/report?format=csv", "/style.css"):
        for wrong in ("", f"Bearer {TOKEN[:-1]}", "Basic !!!", b"Basic \xe9", TOKEN):
            assert browser.get(path, headers={"authorization": wrong}).status_code == 401
        assert browser.get(path, auth=("anyone", TOKEN)).status_code == 200
        assert browser.get(path, headers={"authorization": f"Bearer {TOKEN}"}).status_code == 200
    for options in ({"token": ""}, {"token": "short"}, {"hosts": "localhost"}, {"hosts": ["a*b"]}):
        with pytest.raises(ConfigError):
            visit(ledger, **options)


def test_a_missing_ledger_or_a_bad_address_is_a_page_that_says_so(guard, ledger):
    browser = visit(ledger)
    assert (browser.get("/").status_code, Path(ledger).exists()) == (503, False)
    guard.balance()
    assert "Nothing is spent yet" in browser.get("/?currency=%00").text
    for path in ("/?period=<b>", "/report?by=<b>", "/report?since=<b>", "/trace?id=<b>%00"):
        page = browser.get(path)
        assert (page.status_code, "&lt;b&gt;" in page.text) == (400, True), path


def test_the_command_refuses_the_network_without_a_token_and_a_port_in_use(guard, ledger):
    guard.balance()
    assert "BUDGETGUARD_DASHBOARD_TOKEN" in Command(ledger).error("dashboard", "--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in Command(ledger).error("dashboard", "--port", taken.getsockname()[1])


@contextlib.contextmanager
def serving(ledger, **environment):
    with start("--ledger", ledger, "dashboard", "--port", 0, "--json", **environment) as server:
        try:
            yield json.loads("".join(server.stdout.readline() for _ in range(3)))["url"]
        finally:
            server.terminate()


def test_the_command_takes_its_token_from_the_environment(guard, ledger):
    guard.balance()
    with serving(ledger, BUDGETGUARD_DASHBOARD_TOKEN=TOKEN) as url:

        def fetch(**headers):
            return outcome(urllib.request.urlopen, urllib.request.Request(url, headers=headers)).status

        right = {"authorization": f"Bearer {TOKEN}"}
        assert (fetch(), fetch(**right), fetch(**right, host="rebound.example")) == (401, 200, 400)


def test_in_a_browser_it_fits_narrow_and_wide_light_and_dark_empty_and_full(make_guard, ledger):
    chromium = require(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    from playwright.sync_api import sync_playwright

    guard, complaints, fetched, backgrounds = make_guard(**CONFIG), [], [], set()
    guard.balance()
    with serving(ledger) as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER).new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))

        def check_layouts():
            page.wait_for_load_state()  # until its stylesheet is there
            for width, scheme in ((360, "dark"), (1280, "light")):
                page.set_viewport_size({"width": width, "height": 800})
                page.emulate_media(color_scheme=scheme)
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))

        page.goto(url)
        assert page.inner_text("#spent") == "$0.00"
        check_layouts()
        for name in (HOSTILE_NAMES[0], "w" * 200):
            fill(guard, name)
        page.reload()
        assert page.inner_text("#spent") == "$6.00"
        assert page.locator(".chart rect").last.bounding_box()["height"] > 100
        check_layouts()
        page.locator("#tasks").get_by_text(HOSTILE_NAMES[0]).first.click()
        assert page.inner_text("h1") == HOSTILE_NAMES[0]
        check_layouts()
        page.get_by_role("link", name="Report").click()
        page.select_option("select", "provider")
        page.get_by_role("button", name="Show").click()
        page.wait_for_url("**by=provider**")
        assert "shop" in page.inner_text("table")
        check_layouts()
    assert (complaints, len(backgrounds)) == ([], 2)
    assert all(address.startswith(url) for address in fetched)
