"""The package as users install it."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
HOMES = {"triptych": "src/triptych", "triptych.models": "models", "triptych.inference": "inference"}
UV = os.environ.get("UV", "uv")  # `uv run` says where it is
PROGRAM = """
import models, triptych as tp
data = {"x": [1, 2, 3, 4, 5], "y": [2.1, 3.9, 6.2, 7.8, 10.0]}
fits = tp.fit(tp.Regression("y ~ x"), data, seed=1)
fits.report("report.html")
print(models.MINE, round(fits.ml.summary().at["x", "estimate"], 2), "site-packages" in tp.__file__)
"""


def imports(path):
    """Every dotted name that a file imports, within functions and for type checking too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distribution(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_every_imported_package_is_declared():
    project = PYPROJECT["project"]
    required = project["dependencies"] + project["optional-dependencies"]["dask"]
    declared, providers = {*map(distribution, required)}, packages_distributions()
    files = [path for home in HOMES.values() for path in (ROOT / home).rglob("*.py")]
    imported = {name.partition(".")[0] for path in files for name in imports(path)}
    foreign = imported - sys.stdlib_module_names - {"triptych"}
    assert "pytensor" in foreign
    assert [n for n in foreign if declared.isdisjoint(map(distribution, providers[n]))] == []


def test_every_package_is_listed():
    listed = PYPROJECT["tool"]["setuptools"]["packages"]
    found = {
        ".".join([name, *path.parent.relative_to(ROOT / home).parts])
        for name, home in HOMES.items()
        for path in (ROOT / home).rglob("__init__.py")
    }
    assert found == set(listed)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_beside_a_models_module_of_the_users_own(source, tmp_path):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", str(ROOT), "clone")
        run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", "dist", "clone")
        requirement = str(next((tmp_path / "dist").glob("*.whl")))
    run(UV, "venv", "--python", sys.executable, "env")
    run(UV, "pip", "install", "--python", "env", requirement)
    (tmp_path / "models.py").write_text("MINE = 'mine'\n")
    assert run(str(tmp_path / "env/bin/python"), "-c", PROGRAM) == "mine 1.97 True\n"
