"""Made-up daily deaths, shaped like the UK's first wave."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .dynamics import expected_deaths


def simulate_deaths(random_seed: int | None = None) -> pd.Series:
    """Deaths from 6 March to 16 May 2020. R is 2.8, then climbs from 0.65 to 0.9 in lockdown."""
    rng = np.random.default_rng(random_seed)
    dates = pd.date_range("2020-02-01", "2020-05-16", name="date")
    reproduction = np.interp(np.arange(len(dates)), [50, 51, 80], [2.8, 0.65, 0.9])
    disease = {
        "latent_period": 4.5,
        "infectious_period": 2.5,
        "log_initial": -14.3,
        "fatality_ratio": 0.0075,
    }
    mean = expected_deaths(disease, reproduction) * rng.lognormal(0, 0.2, len(dates))
    return pd.Series(rng.poisson(mean), dates, name="deaths")["2020-03-06":]
