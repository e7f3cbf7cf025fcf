"""Does the staged meld of a survey, cases and deaths match one joint fit of all three?"""

import sys
import time
from pathlib import Path

import numpy as np

from melding import Meld

sys.path.insert(0, str(Path(__file__).parents[1]))
from case_studies import england  # noqa: E402


def main():
    model = england.three_streams(*england.simulated(december_rise=1))
    joint = model.fit(draws=2000, random_seed=1).posterior
    start = time.process_time()
    parts = {stream.name: model.only(stream.name) for stream in model.streams}
    submodels = [
        part.submodel(name, posterior=part.fit(random_seed=2)) for name, part in parts.items()
    ]
    meld = Meld(submodels)
    conflict = meld.conflict(random_seed=3, progressbar=False)
    print(f"The streams were simulated to agree:\n{conflict.to_string()}", flush=True)
    fit = meld.sample(random_seed=3, progressbar=False)
    print(f"{fit.attrs['plan']}\nBoth stages took {time.process_time() - start:.0f} s of CPU.")
    print(f"{'largest over the elements of':30} size  gap in means (sd)  gap in sds (sd)")
    melded = model.predict(fit, random_seed=4).posterior
    for variable in model.to_pymc().free_RVs:
        ours, theirs = melded[variable.name], joint[variable.name]
        sd = theirs.std(england.DRAWS)
        shift = np.abs(ours.mean(england.DRAWS) - theirs.mean(england.DRAWS)) / sd
        stretch = np.abs(ours.std(england.DRAWS) / sd - 1)
        print(f"{variable.name:30} {sd.size:4} {shift.max():18.3f} {stretch.max():16.3f}")


if __name__ == "__main__":
    main()
