import subprocess
import sys

import psutil
import pytest

from torchcb.core import memory
from torchcb.core.memory import check_memory, memory_limit


def test_a_request_over_the_limit_is_refused_with_its_size():
    check_memory("rows", "one table", memory_limit())
    with pytest.raises(ValueError, match=r"rows: one table would need 1,048,576.0 GiB.*; sample"):
        check_memory("rows", "one table", 2**50, "sample it")


@pytest.mark.parametrize(
    ("groups", "files", "limits"),
    [
        ("0::/", {"memory.max": "4096"}, [4096]),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "512"}, [512]),
        ("4:memory:/docker/a\n3:cpu:/", {"memory/memory.limit_in_bytes": "1024"}, [1024]),
        ("0::/", {}, []),
    ],
)
def test_a_containers_limit_is_found(groups, files, limits, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(memory.cgroup_limits(tmp_path)) == limits


def test_the_limit_is_half_of_a_containers(monkeypatch):
    monkeypatch.setattr(memory, "cgroup_limits", lambda: [2**50, 2**28])
    assert memory_limit.__wrapped__() == 2**27


@pytest.mark.skipif(not psutil.LINUX, reason="other systems do not enforce it")
def test_a_model_beyond_the_address_space_is_refused():
    program = """
import psutil, torchcb.oracles
process = psutil.Process()
process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29,) * 2)
torchcb.oracles.Ridge(torchcb.Spec(2000, 10))
"""
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ValueError" in error
    assert "over the limit of 0.2 GiB" in error
