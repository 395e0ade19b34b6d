import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE_DIRECTORIES = [ROOT / name for name in PYPROJECT["tool"]["setuptools"]["package-dir"].values()]
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
USER_EXTRAS = sorted(EXTRAS.keys() - {"test", "dev"})


def list_requirements(extras):
    lines = PYPROJECT["project"]["dependencies"] + [line for extra in extras for line in EXTRAS[extra]]
    return [requirement for requirement in map(Requirement, lines) if requirement.name != "chirpsift"]


def list_imported_modules(directories):
    nodes = [
        node
        for directory in directories
        for path in directory.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
    ]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("directories", "extras"),
    [(SOURCE_DIRECTORIES, USER_EXTRAS), ([ROOT / "tests"], [*USER_EXTRAS, "test"])],
    ids=["source", "tests"],
)
def test_imports_are_declared(directories, extras):
    declared = {canonicalize_name(requirement.name) for requirement in list_requirements(extras)}
    local_modules = {path.stem for name in ("tests", "benchmarks") for path in (ROOT / name).iterdir()}
    modules = list_imported_modules(directories) - sys.stdlib_module_names - local_modules - {"chirpsift"}
    providers = packages_distributions()
    assert "numpy" in modules
    assert [name for name in modules if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))] == []


def test_requirements_have_lower_bounds():
    unbounded = [
        requirement.name
        for requirement in list_requirements([*USER_EXTRAS, "test"])
        if not any(specifier.operator in (">=", "==") for specifier in requirement.specifier)
    ]
    assert unbounded == []


def test_packages_are_listed():
    expected = {
        ".".join(["chirpsift", *path.parent.relative_to(ROOT).parts]).replace("chirpsift.chirpsift", "chirpsift")
        for directory in SOURCE_DIRECTORIES
        for path in directory.rglob("__init__.py")
    }
    assert set(PYPROJECT["tool"]["setuptools"]["packages"]) == expected


@pytest.mark.parametrize(
    ("module", "slow_modules"),
    [
        ("chirpsift.cli", "torch numpy pydantic"),
        (
            "chirpsift.infer.model, chirpsift.infer.results.report, chirpsift.infer.results.storage",
            "lightning bilby pycbc gwpy sbi wandb matplotlib",
        ),
        ("chirpsift.train.job", "bilby pycbc gwpy sbi wandb"),
    ],
)
def test_import_defers_slow_libraries(module, slow_modules):
    code = f"import sys, {module}; print(*set(sys.modules) & set({slow_modules.split()}))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""
