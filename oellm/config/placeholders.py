"""What a template leaves for its user to fill in, and the shell's variables in a path.

Every function here raises ValueError with the rest of a sentence that starts with the key.
"""

from __future__ import annotations

import os
import pwd
import re

_PLACEHOLDER = re.compile(r"<\w[^<>/\n]{0,80}>|\bYOUR_[A-Z_]+")
_MAX_NAME_BYTES = 250  # A file system allows 255, and a prefix of token files gets an ending.
_OWN_NAME = r"\s*(?:whoami|id -un|id -nu|id -u -n)\s*"
# $NAME, ${NAME}, ${NAME:-default} and $(whoami). A default may hold variables itself.
_EXPANDED = re.compile(
    r"\$(?P<bare>\w+)"
    r"|\$\{(?P<braced>\w+)(?::?-(?P<default>(?:[^{}]|\{\w+\})*))?\}"
    rf"|\$\({_OWN_NAME}\)|`{_OWN_NAME}`"
)
_OTHER_SYSTEMS = r"%[A-Z_]{2,}%|\{+\s*\w+\s*\}+"  # Windows, and templates of Python or Jinja.
_NOT_EXPANDED = re.compile(rf"\$\([^)]*\)?|\$\{{[^}}]*\}}?|`[^`]*`?|\$|{_OTHER_SYSTEMS}")
# A name may hold a dollar sign or a backtick. These are meant for a shell beyond doubt.
_MEANT_FOR_A_SHELL = re.compile(
    r"\$\{[^}]*\}"  # ${anything}
    r"|\$[A-Z_]{2}\w*"  # $UPPER_CASE
    r"|(?<![^/])\$(?:\w+|\([^)]*\))(?![^/])"  # $name or $(command), as a whole component of the path
    r"|(?:\$\(|`)(?:whoami|id|date|pwd|hostname|git)\b[^)`]*[)`]"  # A well-known command, anywhere
    rf"|{_OTHER_SYSTEMS}"
)


class UnsetVariableError(ValueError):
    """The text is sound, and another machine may have the variable."""


def require_filled_in(text: str) -> None:
    """Refuse a text that still has a placeholder, such as <YOUR_PROJECT>."""
    placeholder = _PLACEHOLDER.search(text)
    if placeholder:
        raise ValueError(f"still has the placeholder {placeholder[0]}. Fill it in.")


def expand(text: str) -> str:
    """Expand variables, their defaults, the user's name and `~`. No command is run."""
    require_filled_in(text)
    return _with_home(_substitute(text.strip()))


def _substitute(text: str) -> str:
    rest = _NOT_EXPANDED.search(_EXPANDED.sub("", text))
    if rest and not os.path.lexists(text):
        raise ValueError(
            f"has {rest[0]}, which oellm does not expand. It knows $NAME, ${{NAME:-default}}, $(whoami) and ~."
        )
    return _EXPANDED.sub(_value_of, text)


def _value_of(match: re.Match[str]) -> str:
    name = match["bare"] or match["braced"]
    if name is None:
        return _own_name()
    if os.environ.get(name):
        return os.environ[name]
    if match["default"] is not None:
        return _substitute(match["default"])
    if name == "USER":
        return _own_name()
    hint = ""
    if name in ("SCRATCH", "PROJECT"):
        hint = " (at JSC, `jutil env activate -p PROJECT` sets it)"
    raise UnsetVariableError(f"uses ${name}, which is not set{hint}.")


def _own_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise UnsetVariableError("uses your user name, which this machine does not know.") from None


def require_plain_path(text: str) -> None:
    """Check a path whose variables are not expanded: a run must not end up in a folder named `$SCRATCH`."""
    path = _with_home(text)
    if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in path.split("/")):
        raise ValueError(f"has a name of more than {_MAX_NAME_BYTES} bytes, which no file can have.")
    if os.path.lexists(path):
        return
    for form in _MEANT_FOR_A_SHELL.finditer(path):
        folder = path[: form.end()] + path[form.end() :].partition("/")[0]
        if not os.path.lexists(folder):
            raise ValueError(f"has {form[0]}, and a job file expands no variables. Write it out, or give it as a flag.")
    if path != path.strip():
        raise ValueError(f'is "{text}", with a space at its start or end. Remove the space.')
    if re.match(r"(s3|gs|file)://", path, re.IGNORECASE):
        raise ValueError(f'is the URL "{text}". Give a path on a file system that the nodes have.')
    if "\\" in path and "/" not in path:
        raise ValueError(f'is "{text}". Separate folders with / in place of the backslash.')


def _with_home(text: str) -> str:
    path = os.path.expanduser(text)
    if path.startswith("~"):
        raise ValueError(f"starts with {path.split('/')[0]}, which is no user's home. Your own is ~/.")
    return path
