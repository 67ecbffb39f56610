"""Structural rules that import-linter and ruff cannot express."""

import ast
import re

import pytest

from deep_forest_core.io.yaml_io import load_yaml
from support.paths import REPOSITORY_ROOT

MAX_TOP_LEVEL_MODULE_COUNT = 8
# An entry point, and a module that defines its own Numba types' operators by calling `overload`.
MODULES_WITH_TOP_LEVEL_CALLS = {"__main__.py", "simd_f32.py"}


def test_infer_package_has_few_top_level_modules():
    modules = list((REPOSITORY_ROOT / "deep_forest_infer").glob("*.py"))
    assert len(modules) <= MAX_TOP_LEVEL_MODULE_COUNT


@pytest.mark.parametrize("package", ["cli", "core", "infer", "sim"])
def test_modules_have_no_top_level_call_statement(package):
    """A call whose result is discarded can only be a side effect of the import."""
    calls = [
        f"{path}:{statement.lineno}"
        for path in (REPOSITORY_ROOT / f"deep_forest_{package}").rglob("*.py")
        if path.name not in MODULES_WITH_TOP_LEVEL_CALLS
        for statement in ast.parse(path.read_text()).body
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    ]
    assert calls == []


def test_conda_environment_uses_python_version_file():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    environment = load_yaml((REPOSITORY_ROOT / "environment.yml").read_text())
    assert f"python={version}" in environment["dependencies"]


def test_package_versions_agree():
    patterns = {
        "setup.py": r'version="(.+)"',
        "package.xml": r"<version>(.+)</version>",
        "CHANGELOG.md": r"## (\d.+)",
    }
    versions = {
        re.search(pattern, (REPOSITORY_ROOT / name).read_text())[1]
        for name, pattern in patterns.items()
    }
    assert len(versions) == 1
