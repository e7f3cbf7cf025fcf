import subprocess
import sys

import pytest

from tests import past_limits


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are set as Linux sets them")
def test_input_past_each_limit_is_refused_under_caps_on_memory_and_time(tmp_path):
    printed = subprocess.check_output([sys.executable, past_limits.__file__, tmp_path], text=True)
    outcomes = [line.split()[1] for line in printed.splitlines()]
    assert outcomes == ["refused:"] * len(past_limits.CASES), printed
