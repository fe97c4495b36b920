"""Helpers: the Python files beside a plug-in that it imports, directly or through each other."""

from __future__ import annotations

import ast
import importlib.util
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# A login node's Python may be too old to parse the file, and must find the same helpers. So the text is searched.
_STATEMENT = r"(?:^|[;:])[ \t]*"
_FROM_MODULE = re.compile(_STATEMENT + r"from[ \t]*\.?[ \t]*(\w+)[ \t]+import\b", re.MULTILINE)
_MODULES = re.compile(_STATEMENT + r"(?:from[ \t]*\.[ \t]*)?import\b[ \t]*(\([^)]*\)|[^\n;]*)", re.MULTILINE)


def find_helpers(path: Path, source: bytes) -> dict[str, bytes]:
    """The text of each helper of the plug-in at `path`, by the name of its module. Nothing is run."""
    helpers: dict[str, bytes] = {}
    unsearched = [source]
    while unsearched:
        for name in _imported_names(unsearched.pop()):
            file = path.with_name(f"{name}.py")
            if name not in helpers and name != "oellm" and file != path and file.is_file():
                helpers[name] = file.read_bytes()
                unsearched.append(helpers[name])
    return dict(sorted(helpers.items()))


def _imported_names(source: bytes) -> Iterator[str]:
    text = source.decode("utf-8-sig", errors="replace")
    text = re.sub(r"#.*|\\\r?\n", " ", text)  # Comments, and the ends of lines that are continued.
    yield from _FROM_MODULE.findall(text)
    for names in _MODULES.findall(text):
        yield from re.findall(r"(?:^|[,(])\s*(\w+)(?![\w.])", names)


class RelativeImports(ast.NodeTransformer):
    """Turns each import of a helper into a relative one."""

    def __init__(self, helpers: Collection[str]) -> None:
        self._helpers = helpers

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if node.level == 0 and node.module in self._helpers:
            node.level = 1
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            if alias.name in self._helpers:
                statements.append(ast.ImportFrom(module=None, names=[alias], level=1))
            else:
                statements.append(ast.Import(names=[alias]))
        return [ast.copy_location(statement, node) for statement in statements]


class HelperPackage:
    """One plug-in's helpers as a package of their own, so that another's of the same names do not mix with them.

    It is a finder and a loader for `importlib`, and runs the bytes that were read rather than the files.
    """

    def __init__(self, name: str, folder: Path, helpers: Mapping[str, bytes]) -> None:
        self._name = name
        self._folder = folder
        self._helpers = helpers

    def install(self) -> None:
        sys.modules[self._name] = importlib.util.module_from_spec(ModuleSpec(self._name, None, is_package=True))
        sys.meta_path.insert(0, self)

    def run(self, module: ModuleType, path: Path, source: bytes) -> None:
        """Run the plug-in or a helper as `module`."""
        module.__file__ = str(path)
        module.__package__ = self._name
        tree = RelativeImports(self._helpers).visit(ast.parse(source, str(path)))
        exec(compile(tree, path, "exec", dont_inherit=True), vars(module))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, helper = name.rpartition(".")
        if package != self._name or helper not in self._helpers:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes the module."""

    def exec_module(self, module: ModuleType) -> None:
        helper = module.__name__.rpartition(".")[2]
        self.run(module, self._folder / f"{helper}.py", self._helpers[helper])
