"""Finding the file and the ledger, and saying what is wrong with a setting."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from pydantic import ValidationError

from budgetguard.config.settings import Config, Section
from budgetguard.errors import ConfigError

S = TypeVar("S", bound=Section)
Source = str | os.PathLike[str] | Mapping[str, Any] | None

FILE_NAME = "budgetguard.toml"


def load_config(source: Source = None, ledger: str | os.PathLike[str] | None = None) -> Config:
    """Read a path, a mapping or the usual file. The result's `ledger` is a URL."""
    if isinstance(source, Mapping):
        path, config = None, validate(Config, source, "the configuration")
    else:
        path = _find(source)
        config = validate(Config, _read(path) if path else {}, str(path))
    if named := ledger or os.environ.get("BUDGETGUARD_LEDGER"):
        return config.located(path, _ledger_url(os.fspath(named), Path.cwd()))
    if config.ledger:
        return config.located(path, _ledger_url(config.ledger, path.parent if path else Path.cwd()))
    folder = path.parent if path else platformdirs.user_data_path("budgetguard")
    return config.located(path, _ledger_url("budgetguard.db", folder))


def validate(section: type[S], values: Mapping[str, Any], where: str) -> S:
    try:
        return section.model_validate(dict(values))
    except ValidationError as error:
        problems = "; ".join(_explain(section, problem) for problem in error.errors()[:5])
        raise ConfigError(f"{where}: {problems}") from None  # pydantic's own text echoes values


def _find(named: str | os.PathLike[str] | None) -> Path | None:
    if named := named or os.environ.get("BUDGETGUARD_CONFIG"):
        return _path(named).resolve()
    here = Path.cwd()
    return next((f / FILE_NAME for f in (here, *here.parents) if (f / FILE_NAME).exists()), None)


def _path(written: str | os.PathLike[str]) -> Path:
    try:
        return Path(written).expanduser()
    except RuntimeError:
        raise ConfigError(f"{written}: there is no such home directory") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the configuration: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(
            f'{path}: not valid TOML: {error}; text and amounts need straight quotes, as in daily = "$10"'
        ) from None


def _ledger_url(location: str, folder: Path) -> str:
    location = location.strip().removeprefix("sqlite:///")
    if "://" in location:
        return location
    # A mistyped URL taken for a file would give every machine a budget of its own.
    if not location or re.search(r"^[\w+]{2,}:|^:|^postgres\w*//|^\$|\b(password|dbname|host)=", location):
        raise ConfigError("ledger: name a file, or a URL such as postgresql://host/database")
    return f"sqlite:///{(folder / _path(location)).resolve()}"


def _explain(root: type[Section], problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 3 and type(problem["input"]) is dict:
        return f'unknown section {key}; a name with a dot needs quotes, as in [models."gpt-4.1"]'
    if problem["type"] == "extra_forbidden":
        known = list(_section_at(root, problem["loc"][:-1]).model_fields)
        close = difflib.get_close_matches(str(problem["loc"][-1]), known, n=1)
        return f"unknown key {key}; " + (f"did you mean {close[0]}?" if close else f"use {', '.join(known)}")
    if problem["type"] in ("model_type", "dict_type"):
        return f'{key} must be a section with keys under it, as in [tenants."*"] and then daily = "$10"'
    return f"{key or 'top level'}: {problem['msg'].removeprefix('Value error, ')}"


def _section_at(root: type[Section], location: tuple[Any, ...]) -> type[Section]:
    if not location:
        return root
    annotation: Any = root.model_fields[location[0]].annotation
    section: type[Section] = getattr(annotation, "__args__", (annotation,))[-1]
    return section
