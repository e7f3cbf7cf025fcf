"""R(t) for an outbreak, beside the sliding-window estimate of Cori et al. (2013).

By default the outbreak is SIMULATED. `--data FOLDER` reads each NAME_incidence.csv (day, cases)
with its NAME_serial_interval.csv (lag_days, probability), and NAME_epiestim_r.csv if it is there.
The R package EpiEstim holds these for Baltimore in 1918 (Frost and Sydenstricker, 1919) and for
SARS in Hong Kong in 2003 (Cori et al., 2009).
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import run, start

from submodels import renewal


def simulated():
    days = np.arange(1, 91)
    interval = np.array([0, 0.2, 0.35, 0.25, 0.15, 0.05])
    truth = np.interp(days, [25, 45], [1.5, 0.75])
    cases = renewal.simulate_infections(truth, interval, 10, offspring_dispersion=2, random_seed=1)
    yield "simulated_outbreak", pd.Series(cases, days), interval, None


def real(folder):
    paths = sorted(folder.glob("*_incidence.csv"))
    if not paths:
        raise SystemExit(f"{folder} has no file named NAME_incidence.csv.")
    for path in paths:
        name = path.name.removesuffix("_incidence.csv")
        interval = pd.read_csv(folder / f"{name}_serial_interval.csv", index_col="lag_days")
        table = folder / f"{name}_epiestim_r.csv"
        windows = pd.read_csv(table, index_col="day_end")["mean"] if table.exists() else None
        yield name, pd.read_csv(path, index_col="day")["cases"], interval["probability"], windows


def window_estimate(cases, interval):
    """The posterior mean of R over the week ending on each day, under EpiEstim's default prior."""
    pressure = pd.Series(np.convolve(cases, interval)[: len(cases)], cases.index)
    return ((1 + cases.rolling(7).sum()) / (0.2 + pressure.rolling(7).sum()))[7:]


def weekly_comparison(fit, windows):
    weeks = fit.posterior["reproduction"].rolling(date=7).mean().sel(date=windows.index.values)
    low, high = weeks.quantile([0.05, 0.95], ("chain", "draw"))
    ours = {"mean": weeks.mean(("chain", "draw")), "q05": low, "q95": high}
    return pd.DataFrame({"epiestim": windows, **ours}).dropna().rename_axis("last_day")


def main():
    options = start(__doc__, "outbreaks")
    for name, cases, interval, windows in real(options.data) if options.data else simulated():
        model = renewal.Renewal(renewal.Counts(cases), interval)
        fit = model.fit(random_seed=options.seed)
        windows = window_estimate(cases, interval) if windows is None else windows
        table = weekly_comparison(fit, windows)
        table.to_csv(options.output / f"{name}_weekly_r.csv")
        ratio, checks = np.log(table["mean"] / table.epiestim), fit.sample_stats.attrs
        print(
            f"\n{name}: R-hat {checks['r_hat']:.3f}, {checks['divergent_share']:.2%} divergent. "
            f"Weekly R against EpiEstim: median gap {np.expm1(ratio.abs().median()):.1%}, "
            f"correlation of logs {np.log(table['mean']).corr(np.log(table.epiestim)):.2f}; "
            f"over 25% apart in the weeks ending {table.index[ratio.abs() > np.log(1.25)].tolist()}"
        )
        print(table[::7].round(2).to_string())

        figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 5), layout="constrained")
        renewal.plot_forecast(model.forecast(fit, 14, random_seed=options.seed), ax=top)
        renewal.plot_reproduction(fit, bottom, label="renewal model")
        bottom.plot(table.index - 3, table.epiestim, "k", linewidth=0.8, label="EpiEstim, mid-week")
        bottom.legend(frameon=False)
        top.set(title=name.replace("_", " "), xlabel="")
        figure.savefig(options.output / f"{name}.png", dpi=90)


if __name__ == "__main__":
    run(main)
