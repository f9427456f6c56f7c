"""The package has no circle of imports, wherever in a module they stand."""

import ast
import graphlib
from pathlib import Path

import tokenmill

ROOT = Path(tokenmill.__file__).parent
FILES = {
    (ROOT.name, *path.relative_to(ROOT).parts[:-1], *{path.stem} - {"__init__"}): path
    for path in ROOT.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imported_by(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = tuple(f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split("."))
            *packages, target = [one for one in sorted(FILES) if one == name[: len(one)]] or [()]
            yield target
            # The packages on the way run too, except those that the importer is in.
            yield from (one for one in packages if one != module[: len(one)])


def test_no_module_imports_itself_through_others():
    graph = {module: set(imported_by(module)) for module in FILES}
    assert ("tokenmill", "llmapi", "llm") in graph["tokenmill", "llmapi"]
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError names the circle.
