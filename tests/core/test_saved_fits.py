"""Fits saved by earlier releases must open whole.

saved/format_1.nc was written by 0.1.0. It melds simulated draws of N(0, 1) and N(1, 1), each under
a N(0, 3^2) prior, with the first as dictator.
"""

from pathlib import Path

import melding
from melding import Meld, Submodel, pooling
from tests.gaussian import assert_matches

PRECISION = 2 - 1 / 9


def test_format_1_opens_and_melds_again():
    fit = melding.read_draws(Path(__file__).parent / "saved/format_1.nc")
    assert {"posterior", "mcse_mean", "stages", "pooled_prior"} <= set(fit.children)
    assert_matches(fit, {"x": (1 / PRECISION, PRECISION**-0.5)})
    assert "Stage two" in str(melding.diagnose(fit))

    later = Submodel.from_summary("later", ["x"], 0, (-1.96, 1.96), prior="flat")
    meld = Meld([Submodel.from_draws("earlier", ["x"], fit), later], pooling.Dictatorial("earlier"))
    again = meld.sample(random_seed=1, progressbar=False)
    assert_matches(again, {"x": (1 / (PRECISION + 1), (PRECISION + 1) ** -0.5)})
