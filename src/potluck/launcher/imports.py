"""What a script imports and passes, read from its source without running it."""

import ast
import functools
import importlib.metadata
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def outside_imports(script: Path, root: Path) -> set[str]:
    """The dotted names that the script, and its own modules under `root`, always import from elsewhere."""
    return _follow(script, root)[0]


def own_modules(script: Path) -> set[Path]:
    """The files beside the script that it always imports."""
    return _follow(script, script.parent)[1] - {script}


def package_versions(script: Path, root: Path) -> dict[str, tuple[str, str | None]]:
    """By the name imported: each package's own name, and its version here if it is installed."""
    imported = {name.partition(".")[0] for name in outside_imports(script, root)}
    names = {module: _package_of(module) for module in sorted(imported - {"potluck", *sys.stdlib_module_names})}
    return {module: (name, version_of(name)) for module, name in names.items()}


def version_of(package: str) -> str | None:
    """Without the part that names a build, such as +cpu."""
    try:
        return importlib.metadata.version(package).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def _package_of(module: str) -> str:
    """Most have their module's name, and looking up the others takes a second."""
    if version_of(module) or PathFinder.find_spec(module) is None:
        return module
    return _packages_by_module().get(module, [module])[0]


_packages_by_module = functools.cache(importlib.metadata.packages_distributions)


def _follow(script: Path, root: Path) -> tuple[set[str], set[Path]]:
    pending, seen, imported = [script], {script}, set()
    own_files = functools.cache(lambda top: [*script.parent.glob(f"{top}.py"), *script.parent.glob(f"{top}/**/*.py")])
    while pending:
        for name in _imports_of(pending.pop()):
            own = own_files(name.partition(".")[0])
            pending += [path for path in own if path not in seen and path.is_relative_to(root)]
            seen.update(own)
            imported |= set() if own else {name}
    return imported, seen


def keyword_strings(script: Path, keyword: str) -> list[str]:
    """The strings that are written out in arguments of that name."""
    arguments = (node for node in ast.walk(_parsed(script)) if isinstance(node, ast.keyword) and node.arg == keyword)
    constants = (node.value for argument in arguments for node in ast.walk(argument) if isinstance(node, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return ast.Module([], [])


def _imports_of(path: Path) -> set[str]:
    """Those at the top level. One under `try`, `if` or `def` may never be needed."""
    statements = _parsed(path).body
    names = {alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names}
    for node in statements:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names
