"""Keys here are made up at run time, so that no scanner takes this file for a leak."""

import base64
import hashlib
import random
import socket
import string
import uuid

import pytest
from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
from detect_secrets.settings import get_settings

from budgetguard import Refused
from budgetguard.memory import Memory, credentials
from budgetguard.memory.credentials import credential_in

chance = random.Random(0)


def some(count, extra=""):
    return "".join(chance.choices(string.ascii_letters + string.digits + extra, k=count))


def encoded(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


KEYS = {
    "openai legacy": f"sk-{some(20)}T3BlbkFJ{some(20)}",
    **{
        f"openai {kind}": f"sk-{kind}-{some(70, '-_')}_-a-T3BlbkFJ-_{some(72, '-_')}"
        for kind in ("proj", "svcacct", "admin")
    },
    **{f"anthropic {kind}": f"sk-ant-{kind}-{some(93, '-_')}AA" for kind in ("api03", "admin01", "oat01")},
    "aws": "AKIA" + some(16).upper(),
    "github": f"ghp_{some(36)}",
    "github fine-grained": f"github_pat_{some(22)}_{some(59)}",
    "google": f"AIza{some(35)}",
    "stripe": f"sk_live_{some(24)}",
    "slack": f"xoxb-1234-5678-{some(24).lower()}",
    "url": f"postgresql://app:{some(12)}@db.example/prod",
    "jwt": ".".join([encoded('{"alg":"HS256"}'), encoded(f'{{"sub":"{some(3000)}"}}'), some(43)]),
    "header": f"Authorization: Bearer 7{some(30)}",
    "pem": "-----BEGIN " + "RSA PRIVATE KEY-----",
}


@pytest.mark.parametrize("name", KEYS)
def test_a_key_is_found_wherever_it_lies(name):
    for offset in range(0, 1300, 61):
        assert credential_in(f"{'x' * offset} {KEYS[name]} and more words")


def test_the_refusal_repeats_nothing_and_contacts_nobody(guard, monkeypatch, caplog):
    memory, key, settings = Memory(guard), KEYS["slack"], get_settings().json()
    monkeypatch.setattr(socket, "socket", None)
    credentials._patterns.cache_clear()
    with guard.task(user="ann"):
        for terms in ({"text": f"use {key}", "source": "web"}, {"text": "hi", "source": f"web?token={key}"}):
            with pytest.raises(Refused, match=r"credential \(Slack") as caught:
                memory.remember(kind="fact", **terms)
            assert key[-12:] not in f"{caught.value!r} {vars(caught.value)} {caplog.text}"
        assert memory.export() == []
    assert get_settings().json() == settings


def test_ordinary_text_passes():
    samples = [
        "Her password is on a sticky note. The API key: ask finance. The bearer of bad news.",
        "APARTMENTS24 and ASIAPACIFICHEADQUARTERS moved to 8.8.8.8; mail ann@example.com at 10:30",
        "See https://example.com:8443/a?b=c@d",
        "task-admin-dashboard-redesign-for-the-second-quarter-of-next-year",
        "Keys look like sk-ant-api03-... or sk-proj-XXXX",
        "Send Authorization: Bearer YOUR_TOKEN_GOES_RIGHT_HERE",
    ]
    for number in range(200):
        sha, id = hashlib.sha256(bytes([number])), uuid.UUID(int=chance.getrandbits(128))
        samples.append(
            f"commit {sha.hexdigest()} 1700000000:{id} AC{id.hex} key {some(44)} chatcmpl-{some(29)}"
            f" {base64.b64encode(sha.digest() * 3).decode()}"
        )
    assert [sample for sample in samples if credential_in(sample)] == []


def test_every_plugin_that_we_name_exists():
    known = {plugin.__name__ for plugin in get_mapping_from_secret_type_to_class().values()}
    assert set(credentials._PLUGINS.split()) <= known
