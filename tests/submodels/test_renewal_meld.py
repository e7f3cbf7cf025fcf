import numpy as np
import pandas as pd

import melding
from submodels import renewal

DRAWS = ("chain", "draw")


def test_a_meld_of_two_streams_is_their_joint_fit(rng):
    generation = [0, 0.2, 0.5, 0.3]
    infections = renewal.simulate_infections(np.linspace(1.2, 0.9, 16), generation, 30)
    tested = pd.DataFrame({"positive": rng.binomial(1000, infections[1::2] / 1000), "tested": 1000})
    streams = [
        renewal.Counts(pd.Series(rng.poisson(infections[1:])), noise="poisson"),
        renewal.SurveyCounts(tested.assign(day=range(0, 16, 2)), positivity=[1.0]),
    ]
    model = renewal.Renewal(streams, generation, population=1000)
    meld = melding.Meld([model.only(name).submodel(name) for name in ("cases", "survey")])
    assert "estimated" not in str(meld.plan())
    melded = model.predict(meld.sample(1000, random_seed=1, progressbar=False))
    joint = model.fit(random_seed=1)

    ours, theirs = (fit.posterior["reproduction"] for fit in (melded, joint))
    # Each side has over 1,000 effective draws, so 0.15 sd is more than three standard errors.
    assert (abs(ours.mean(DRAWS) - theirs.mean(DRAWS)) < 0.15 * theirs.std(DRAWS)).all()
    np.testing.assert_allclose(ours.std(DRAWS), theirs.std(DRAWS), rtol=0.15)

    ahead = model.forecast(joint, 7, random_seed=1)
    points, forecast = renewal.plot_forecast(ahead, "survey").lines[1:]
    assert list(points.get_ydata()) == list(tested.positive)
    assert forecast.get_xdata()[-1] == 21
    assert len(renewal.plot_reproduction(melded).lines[0].get_xdata()) == 15
