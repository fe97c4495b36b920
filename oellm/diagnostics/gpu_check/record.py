"""The one file that `gpu-check` writes. It is made to be sent to others, so it holds no secret and no home folder."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oellm.diagnostics.finding import FAILED, NOT_RUN, OK, Finding
from oellm.files import write_record
from oellm.run.folder import now
from oellm.versions import installed_packages, revision, versions

_RESULTS = {OK: "passed", FAILED: "failed", NOT_RUN: "not run"}
_PACKAGES = ("triton", "torchao", "fla-core")
_SECRET_VARIABLE = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8  # A shorter value is a switch, as in TOKENIZERS_PARALLELISM=false.
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s@]+@")


class Record:
    """The file of results, written again after each one. Until a check has a result, it is listed as not run."""

    def __init__(self, path: Path, hardware: dict[str, Any], names: Sequence[str]) -> None:
        self._path = path
        self._began = time.monotonic()
        self._facts = {"date": now(), "versions": _versions(), "hardware": hardware}
        self._findings = {name: Finding(name, NOT_RUN, "gpu-check ended before it") for name in names}
        self._benchmarks: dict[str, Any] = {}
        self._write()

    def add(self, finding: Finding) -> None:
        self._findings[finding.check] = finding
        self._write()

    def add_benchmark(self, name: str, result: dict[str, Any]) -> None:
        self._benchmarks[name] = result
        self._write()

    def counts(self) -> dict[str, int]:
        verdicts = [finding.verdict for finding in self._findings.values()]
        return {result: verdicts.count(verdict) for verdict, result in _RESULTS.items()}

    def _write(self) -> None:
        results = {
            "seconds": round(time.monotonic() - self._began),
            "summary": self.counts(),
            "checks": [_as_json(finding) for finding in self._findings.values()],
            "benchmarks": self._benchmarks,
        }
        write_record(self._path, {**self._facts, **results})


def _versions() -> dict[str, Any]:
    own = versions()
    installed = installed_packages()
    return {
        **{name: own[name] for name in ("oellm", "python", "torch", "torchtitan", "tokenizers")},
        **{name: installed.get(name) for name in _PACKAGES},
        "commit": revision().commit,
        "image": own["digest"],
    }


def _as_json(finding: Finding) -> dict[str, Any]:
    return {"check": finding.check, "result": _RESULTS[finding.verdict], "detail": _without_secrets(finding.detail)}


def _without_secrets(text: str) -> str:
    """A library's error may quote anything."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return _LOGIN_IN_URL.sub("", text).replace(f"{Path.home()}/", "~/")
