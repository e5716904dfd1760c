from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from torchcb.core.files import locking


def test_a_locked_folder_is_refused_until_any_thread_lets_it_go(tmp_path):
    held = ExitStack()
    held.enter_context(locking(tmp_path, "first"))
    with pytest.raises(ValueError, match="second"), locking(tmp_path, "second"):
        pass
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held.close).result()
    with pytest.raises(KeyError), locking(tmp_path, "third"):
        raise KeyError
    with locking(tmp_path, "fourth"):
        pass
