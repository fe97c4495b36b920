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
    """pip has failed. `output` is what it printed, without the user's secrets."""

    def __init__(self, output: str) -> None:
        super().__init__(output)
        self.output = output


class ImagePip:
    def __init__(self, program: str, image: Path, scratch: Scratch, requirements: Path) -> None:
        self._program = program
        self._image = image
        self._requirements = requirements
        self._variables = scratch.variables()
        self.scratch = scratch.folder

    def run(self, folder: Path, *arguments: str | Path) -> str:
        """Return what pip printed. It runs in the current folder, where the user's paths start, and fills `folder`."""
        try:
            return self._run(folder, *arguments)
        except PipError as error:
            if "No module named 'torch'" not in error.output:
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
        """Replace pip's variables. The others stay, since a requirements file may name them."""
        inherited = build_environment(self._program)
        variables = {name: value for name, value in inherited.items() if not name.startswith("PIP_")}
        variables |= {f"PIP_{name.upper().replace('-', '_')}": value for name, value in self._settings.items()}
        known = (
            self._settings.get("cert"),
            os.environ.get("REQUESTS_CA_BUNDLE"),
            ssl.get_default_verify_paths().cafile,
        )
        authorities = [path for path in known if path and os.path.isfile(path)]
        if authorities:
            copy = str(shutil.copyfile(authorities[0], folder / "authorities.pem"))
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
        settings = {}
        for section in _SECTIONS:
            for name in (*_SETTINGS, *_PATIENCE):
                if value := values.get(f"{section}.{name}"):
                    settings[name] = value
        return settings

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
            if path.name == "simple":  # An index links to files beside it.
                path = path.parent
            paths.append(path)
    return paths
