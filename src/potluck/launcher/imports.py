"""What a script imports, read from its source without running it."""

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


def _imports_of(path: Path) -> set[str]:
    """Those at the top level. One under `try`, `if` or `def` may never be needed."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError, OSError):
        return set()
    names = {alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names}
    for node in statements:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names
