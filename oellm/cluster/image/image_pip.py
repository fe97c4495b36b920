"""The image's pip, with the host's settings. It has the image's Python, compiler and installed packages."""

from __future__ import annotations

import ast
import os
import re
import shutil
import ssl
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from oellm.cluster.container.binds import folders_to_bind
from oellm.cluster.container.credentials import redact
from oellm.cluster.image.apptainer import build_environment, working_options
from oellm.cluster.image.scratch import Scratch
from oellm.config.toml_file import read_text
from oellm.places import ASSETS
from oellm.versions import FIRST_ZIP_SECOND

# Those that say where packages come from. The others are about the host's own Python.
_SETTINGS = ("index-url", "extra-index-url", "find-links", "no-index", "trusted-host", "proxy", "client-cert", "cert")
_PATIENCE = ("timeout", "default-timeout", "retries")
_SECTIONS = ("global", "install", ":env:")  # A later one wins.
_START = '. ./environment; unset CFLAGS CXXFLAGS CPPFLAGS LDFLAGS; cd "$1"; shift; exec python -m pip "$@"'


class PipError(Exception):
    """Its text is what pip printed."""


class ImagePip:
    def __init__(self, program: str, image: Path, scratch: Scratch, requirements: Path) -> None:
        self._program, self._image, self._requirements = program, image, requirements
        self._variables, self.scratch = scratch.variables(), scratch.folder

    def run(self, folder: Path, *arguments: str | Path) -> str:
        """What pip printed. `folder` is for its files; it runs in the current one, where the user's paths start."""
        try:
            return self._run(folder, *arguments)
        except PipError as error:
            if "No module named 'torch'" not in str(error):
                raise
            # An extension of torch is compiled against the torch that it will run with.
            return self._run(folder, *arguments, "--no-build-isolation")

    def _run(self, folder: Path, *arguments: str | Path) -> str:
        shutil.copyfile(ASSETS / "entrypoints/environment", folder / "environment")
        binds = [f"--bind={path}" for path in folders_to_bind([], [folder, *self._named_paths])]
        command = [self._program, "--quiet", "exec", *self._start_options, *binds, f"--pwd={folder}", str(self._image)]
        command += ["bash", "-c", _START, "pip", str(Path.cwd()), *map(str, arguments)]
        result = subprocess.run(
            command,
            env=self._environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result.returncode:
            raise PipError(redact(result.stdout))
        return result.stdout

    def _environment(self, folder: Path) -> dict[str, str]:
        """Other variables stay, since a requirements file may name them."""
        variables = {name: value for name, value in build_environment(self._program).items() if name[:4] != "PIP_"}
        variables |= {f"PIP_{name.upper().replace('-', '_')}": value for name, value in self._settings.items()}
        known = (
            self._settings.get("cert"),
            os.environ.get("REQUESTS_CA_BUNDLE"),
            ssl.get_default_verify_paths().cafile,
        )
        if authorities := next((path for path in known if path and os.path.isfile(path)), None):
            copy = str(shutil.copyfile(authorities, folder / "authorities.pem"))
            variables |= dict.fromkeys(("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "GIT_SSL_CAINFO"), copy)
        variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        variables |= {"TMPDIR": str(folder), "SOURCE_DATE_EPOCH": str(FIRST_ZIP_SECOND)}
        return {**variables, **self._variables}

    @cached_property
    def _start_options(self) -> list[str]:
        return working_options(self._program, self._image, {**build_environment(self._program), **self._variables})

    @cached_property
    def _settings(self) -> dict[str, str]:
        listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
        values = {key: ast.literal_eval(value) for key, value in re.findall(r"^(.+?)=(.*)$", listed, re.MULTILINE)}
        keys = [(f"{section}.{name}", name) for section in _SECTIONS for name in (*_SETTINGS, *_PATIENCE)]
        return {name: values[key] for key, name in keys if values.get(key)}

    @cached_property
    def _named_paths(self) -> list[Path]:
        """The files and folders that the settings or the requirements name."""
        paths = [Path.cwd(), self._requirements]
        for name, value in self._settings.items():
            if name != "cert":
                paths += _paths_in(value, Path.cwd())
        unread = [self._requirements]
        while unread:
            file = unread.pop()
            text = re.sub(r"(^|\s)#.*", "", os.path.expandvars(read_text(file)))
            named = {*_paths_in(text, file.parent), *_paths_in(text, Path.cwd())} - set(paths)
            paths += named
            unread += [path for path in named if path.suffix in (".txt", ".in") and path.is_file()]
        return paths


def _paths_in(text: str, start: Path) -> list[Path]:
    paths = []
    for word in filter(None, re.split(r"[\s=\[@]", text)):
        name = unquote(word.partition("file://")[2]) or os.path.expanduser(word)
        if os.path.exists(start / name):
            path = (start / name).resolve()
            paths.append(path.parent if path.name == "simple" else path)  # An index links to files beside it.
    return paths
