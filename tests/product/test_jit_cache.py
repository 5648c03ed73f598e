"""numba's disk cache across an upgrade."""

import shutil

from fastsess.utils import jit
from tests.helpers import run_python

LOOP_SOURCE = """
from package.constants import VALUE
from package.utils.jit import compile_loop

@compile_loop
def get_value():
    return VALUE

print(get_value(), sum(get_value.stats.cache_hits.values()))
"""


def test_compile_loop_cache_is_reused_until_another_source_file_changes(tmp_path):
    (tmp_path / "package/utils").mkdir(parents=True)
    shutil.copy(jit.__file__, tmp_path / "package/utils")
    (tmp_path / "package/loop.py").write_text(LOOP_SOURCE)
    outputs = []
    for value in (1, 1, 20):
        (tmp_path / "package/constants.py").write_text(f"VALUE = {value}")
        outputs.append(run_python("-c", "import package.loop", cwd=tmp_path).stdout.split())
    assert outputs == [["1", "0"], ["1", "1"], ["20", "0"]]
