"""What a script imports and passes, read from its source without running it."""

import ast
import functools
from pathlib import Path


def outside_imports(script: Path, root: Path) -> set[str]:
    """The dotted names that the script, and its own modules under `root`, always import from elsewhere."""
    pending, seen, imported = [script], {script}, set()
    own_files = functools.cache(lambda top: [*script.parent.glob(f"{top}.py"), *script.parent.glob(f"{top}/**/*.py")])
    while pending:
        for name in _imports_of(pending.pop()):
            own = own_files(name.partition(".")[0])
            pending += [path for path in own if path not in seen and path.is_relative_to(root)]
            seen.update(own)
            imported |= set() if own else {name}
    return imported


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
