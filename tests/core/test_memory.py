import pytest

from torchcb.core.memory import check_memory, memory_limit


def test_a_request_over_the_limit_is_refused_with_its_size():
    check_memory("rows", "one table", memory_limit())
    with pytest.raises(ValueError, match=r"rows: one table would need 1,048,576.0 GiB.*; sample"):
        check_memory("rows", "one table", 2**50, "sample it")
