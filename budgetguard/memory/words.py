"""Text to search terms, the same for both databases.

A term is a digest of a word's stem, keyed by the shelf's salt. So a common word has a short list on each
shelf in place of one long list for everybody, a query has no syntax, and no index ever holds text.
"""

import contextlib
import functools
import hashlib
import re
import sqlite3
import unicodedata
from collections.abc import Iterable

MOST_STEMS = 50_000  # of one entry; PostgreSQL's tsvector holds a megabyte

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff]+")
_FILLERS = """a about an and are as at be by did do does for from has have how i in is it me my of on or that
    the their this to was were what when where which who why will with you your"""
_STEMMER = """
    CREATE VIRTUAL TABLE texts USING fts5(text, content='', detail=none, columnsize=0,
        tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* M*'");
    CREATE VIRTUAL TABLE stems USING fts5vocab(texts, row);
"""


def stems_of(text: str, *, is_query: bool = False) -> set[bytes]:
    def split(run: re.Match[str]) -> str:
        pairs = [run[0][i : i + 2] for i in range(len(run[0]) - 1)]
        return f" {' '.join(pairs if is_query and pairs else [*pairs, *run[0]])} "

    text = unicodedata.normalize("NFKC", text).casefold().replace("\ufe0f", "")  # an emoji's style mark
    with contextlib.closing(sqlite3.connect(":memory:")) as stemmer:
        stemmer.text_factory = bytes  # the stemmer may cut inside a character
        stemmer.executescript(_STEMMER)
        stemmer.execute("INSERT INTO texts(rowid, text) VALUES (1, ?)", [_UNSPACED.sub(split, text)])
        stems = {stem for (stem,) in stemmer.execute("SELECT term FROM stems")}
    return (stems - _filler_stems() or stems) if is_query else stems


@functools.cache
def _filler_stems() -> set[bytes]:
    return stems_of(_FILLERS)


def terms_of(stems: Iterable[bytes], salt: str) -> list[str]:
    key = salt.encode()
    return sorted(hashlib.blake2s(stem, key=key, digest_size=6).hexdigest() for stem in stems)
