"""What ARCHITECTURE.md says is absent."""

import ast
from pathlib import Path

import pytest

import buzzactors

PACKAGE = Path(buzzactors.__file__).parent
LAYERS = [
    ["base"],
    ["actors"],
    ["store"],
    ["acp"],
    ["chat"],
    ["conversation"],
    ["buzz", "discord"],
    ["ops"],
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_only_to_earlier_layers():
    allowed = {"__version__"}
    for layer in LAYERS:
        for folder in layer:
            for path in (PACKAGE / folder).glob("*.py"):
                used = {
                    name.split(".")[1] for name in imports(path) if name.startswith("buzzactors.")
                }
                assert used <= allowed | {folder}, path
        allowed |= set(layer)


@pytest.mark.parametrize(
    "module",
    [
        "conversation/lifecycle",
        "conversation/roles",
        "conversation/scheduler",
        "conversation/retry_policy",
        "acp/jsonrpc",
        "acp/meter",
        "acp/modes",
        "acp/tool_call",
        "acp/transcript",
    ],
)
def test_the_decisions_do_no_io(module):
    source = (PACKAGE / f"{module}.py").read_text()
    assert "trio" not in source
    assert "await " not in source


@pytest.mark.parametrize(
    ("library", "home"), [("sqlite3", "store"), ("trio_websocket", "base"), ("httpx", "base")]
)
def test_each_kind_of_io_has_one_home(library, home):
    users = {path.parent.name for path in PACKAGE.rglob("*.py") if library in imports(path)}
    assert users - {"testing"} == {home}
