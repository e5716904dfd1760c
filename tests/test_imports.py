"""Top-level names load lazily, and each import contract in pyproject.toml is able to fail."""

import ast
import pkgutil
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import torchcb

ROOT = Path(__file__).parents[1]
#: For each contract, a file and an import that it must not make.
BREACHES = {
    "layers": ("torchcb/oracles/base.py", "torchcb.agents"),
    "learners": ("torchcb/reduction/base.py", "torchcb.data"),
    "problems": ("torchcb/envs/base.py", "torchcb.oracles"),
    "lightning": ("torchcb/cli/__init__.py", "lightning.pytorch"),
    "serving": ("torchcb/storage/recipes.py", "matplotlib"),
    "public": ("experiments/reduction/new.py", "torchcb.sweeps.driver"),
}


def test_each_contract_catches_its_breach(tmp_path):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]
    assert BREACHES.keys() == {contract["id"] for contract in settings["contracts"]}
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for package in settings["root_packages"]:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.pyc"))
    for file, module in BREACHES.values():
        with (tmp_path / file).open("a") as source:
            source.write(f"import {module}\n")

    program = shutil.which("lint-imports", path=Path(sys.executable).parent)
    for contract, (file, _) in BREACHES.items():
        command = [program, "--contract", contract]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
        importer = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        assert done.returncode == 1
        assert f"{importer} ->" in done.stdout


@pytest.mark.parametrize("folder", ["experiments", "scripts"])
def test_scripts_and_experiments_use_public_names(folder):
    """The contract sees modules alone, not `torchcb.training.run` as an attribute."""
    private = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in (ROOT / folder).rglob("*.py")
        for name in dotted_names(path.read_text("utf-8"))
        if not is_public(name)
    ]
    assert private == []


def test_a_private_name_is_found():
    source = "from torchcb import envs as e, storage\ne.Table.digits(), e.table.Table, e.Linear._x"
    private = {name for name in dotted_names(source) if not is_public(name)}
    assert private == {
        "torchcb.storage",
        "torchcb.envs.table",
        "torchcb.envs.table.Table",
        "torchcb.envs.Linear._x",
    }


def dotted_names(source):
    """Each name from torchcb that the source imports or spells out, in full."""
    nodes, imported = list(ast.walk(ast.parse(source))), {"torchcb": "torchcb"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "torchcb":
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and rest.replace(".", "").isidentifier():
                yield f"{imported[first]}.{rest}"


def is_public(name):
    parts = name.split(".")
    for depth, part in enumerate(parts[1:], 1):
        owner = pkgutil.resolve_name(".".join(parts[:depth]))
        listed = part in getattr(owner, "__all__", [part]) and not part.startswith("_")
        if not listed and not part.endswith("__"):
            return False
    return True


def test_every_top_level_name_loads():
    assert {"SquareCB", "oracles", "train"} < set(dir(torchcb))
    for name in torchcb.__all__:
        assert getattr(torchcb, name).__name__.rpartition(".")[2] == name


def test_the_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchcb", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torchcb.cli" in imported
    assert not imported & {"torch", "numpy"}
