"""oellm in the tests' own process, which is quicker where a test calls it often."""

import contextlib
import io
import os
import sys
from types import SimpleNamespace
from unittest import mock

from oellm.cli import main


def in_process(*arguments, code=0, stdin=""):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.multiple(sys, argv=["oellm", *map(str, arguments)], stdin=io.StringIO(stdin)),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as end:
            assert end.code == code, err.getvalue()
    return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())
