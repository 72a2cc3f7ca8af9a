import os
import subprocess
import sys

import numpy as np
import pytest

from offmap_models.common.compiled import Floats1, View2, compiled

PROGRAM = """
import numpy as np
from offmap_models.common.compiled import Floats1, compiled

@compiled
def double(values: Floats1) -> None:
    values[0] *= 2

double(values := np.float32([21]))
print(values[0])
"""


@compiled
def first_column(values: View2, out: Floats1) -> None:
    for row in range(len(out)):
        out[row] = values[row, 0]


def test_a_view_may_be_a_field_of_packed_records_and_no_other_type_is_compiled():
    records, out = np.ones(3, [("flag", "u1"), ("x", "<f4", (2,))]), np.zeros(3, np.float32)
    first_column(records["x"], out)
    assert out.tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match="No matching definition"):
        first_column(np.ones((3, 2)), out)


def test_a_cache_that_was_cut_short_only_costs_a_compilation(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, program], env=environment) == b"42.0\n"
    cached = list(tmp_path.rglob("*.nb?"))
    assert cached
    for path in cached:
        path.write_bytes(path.read_bytes()[:20])
    assert subprocess.check_output([sys.executable, program], env=environment) == b"42.0\n"
