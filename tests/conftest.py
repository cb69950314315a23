import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("pair_cells", "pair_checks")
os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, max_examples=25, database=None
)
settings.load_profile("repeatable")
