import pickle
import sys
from functools import partial

import numpy as np
import pytest
import torch

from torchcb.sweeps.identity import Fingerprint
from torchcb.sweeps.parts import agent_part

SCRIPT = """
import dataclasses, functools, torch

RATE = 0.1
SEEDS = 5

@dataclasses.dataclass
class Options:
    depth: int = 2

@functools.cache
def cached():
    return 10

@torch.no_grad()
def decorated():
    return 20

class Base(torch.nn.Module):
    width = 30

class Net(Base):
    kinds = {"a", "b", "c"}

    def forward(self, x, scale=40):
        return [RATE * cached() * decorated() for _ in x], Options(), Net, super().forward

    @property
    def size(self):
        return 50

    @staticmethod
    def helper():
        return 60
"""


def in_a_notebook(source):
    exec(source, space := {"__name__": "__main__"})
    return Fingerprint(space["Net"]).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [("0.1", "0.2"), ("= 2", "= 3"), ('"c"', '"d"'), (" * cached", " + cached")]
    + [(f"{tens}0", f"{tens}1") for tens in range(1, 7)],
)
def test_an_edit_to_anything_that_a_class_uses_is_seen(old, new):
    assert in_a_notebook(SCRIPT.replace(old, new)) != in_a_notebook(SCRIPT)


@pytest.mark.parametrize(
    "source",
    [
        "RATES = collections.defaultdict(lambda: 1)\ndef Net(): return RATES",
        "class Config(dict): rate = 1\nCONFIG = Config()\ndef Net(): return CONFIG",
        "RATES = types.MappingProxyType({'a': 1})\ndef Net(): return RATES",
        "RATES = {'a': 1}.values()\ndef Net(): return RATES",
        "PATTERN = re.compile('1')\ndef Net(): return PATTERN",
        "class Net: size = property(lambda self: 0, lambda self, value: 1)",
        "@functools.wraps(re.compile)\ndef Net(): return 1",
        "def Net(): return Net.rate\nNet.rate = 1",
        "ALL = [0, lambda: 3, lambda: 4]\nCHOSEN = ALL[1]\ndef Net(): return ALL, CHOSEN",
    ],
)
def test_an_edit_is_seen_wherever_the_value_is_kept(source):
    source = f"import collections, functools, re, types\n{source}"
    assert in_a_notebook(source) == in_a_notebook(source) != in_a_notebook(source.replace("1", "2"))


def test_a_folder_without_an_init_file_counts_and_travels(tmp_path, load):
    (tmp_path / "folder").mkdir()
    digests = set()
    for rate in (1, 22):
        (tmp_path / "folder" / "rates.py").write_text(f"RATE = {rate}")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            own = load("import folder.rates\ndef make(): return folder.rates.RATE")
            part = agent_part("a", own.make)
        del sys.modules["folder"], sys.modules["folder.rates"]
        assert pickle.loads(part.payload)() == rate
        digests.add(part.digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    "body",
    [
        "import folder.rates; return folder.rates.RATE",
        "from folder import rates; return rates.RATE",
        "from folder.rates import RATE; return RATE",
        "import importlib; return importlib.import_module('folder.rates').RATE",
    ],
)
def test_a_module_that_a_maker_imports_as_it_runs_counts(body, tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for rate in (1, 1, 22):
        (tmp_path / "folder" / "rates.py").write_text(f"RATE = {rate}")
        digests.append(in_a_notebook(f"def Net():\n    {body}"))
        del sys.modules["folder"], sys.modules["folder.rates"]
    assert digests[0] == digests[1] != digests[2]


def test_so_does_the_package_that_the_import_binds(tmp_path, monkeypatch):
    (package := tmp_path / "package").mkdir()
    (package / "part.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for rate in (1, 1, 22):
        (package / "__init__.py").write_text(f"RATE = {rate}")
        digests.append(in_a_notebook("def Net():\n    import package.part; return package.RATE"))
        del sys.modules["package"], sys.modules["package.part"]
    assert digests[0] == digests[1] != digests[2]


def test_the_rest_of_a_script_does_not_count():
    assert in_a_notebook("\n" + SCRIPT.replace("SEEDS = 5", "SEEDS = 9")) == in_a_notebook(SCRIPT)


def test_a_module_that_another_imports_counts_and_travels(load):
    digests = set()
    for rate in (1, 2):
        load(f"RATE = {rate}", "helpers")
        found = Fingerprint(load("import helpers\ndef make(): return helpers.RATE").make)
        assert found.modules == {name: sys.modules[name] for name in ("own", "helpers")}
        digests.add(found.digest)
    assert len(digests) == 2


def test_values_that_print_alike_are_told_apart():
    def closing_over(number):
        return lambda: number

    late = torch.zeros(5000)
    late[2500] = 1e-30
    values = [1, 1.0, True, "1", b"1", [1], (1,), [[1], 2], [[1, 2]], {"a": 1}, {"a": 2}]
    values += [late, torch.zeros(5000), torch.zeros(50, 100), np.zeros(4), np.zeros(4, np.int64)]
    values += [closing_over(1), closing_over(2), partial(max, 1), partial(max, 2)]
    assert len({Fingerprint(value).digest for value in values}) == len(values)


@pytest.mark.parametrize("held", [str, lambda path: [0, path], lambda path: {"a": (str(path),)}])
def test_a_file_that_an_option_names_counts_by_its_content(tmp_path, held):
    maker, digests = partial(lambda path: None, path=held(tmp_path / "weights")), []
    for content in "aab":
        (tmp_path / "weights").write_text(content)
        digests.append(agent_part("a", maker).digest)
    assert digests[0] == digests[1] != digests[2]
