"""The published examples against their reference answers, over several seeds.

Run from the checkout's root: python -m studies.references [EXAMPLE ...] [--seeds 1 2 3]
"""

import argparse
import sys
import time
from pathlib import Path

from tests import references
from tests.gaussian import errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", default=list(references.EXAMPLES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--shared", type=Path, default=Path("..", "shared"))
    options = parser.parse_args()
    print("example, seed: worst mean error in sds, worst sd error, least ESS, seconds")
    passed = True
    for example in options.examples:
        meld = references.meld_of(example, options.shared)
        table = references.answers(example, options.shared)
        for seed in options.seeds:
            began = time.perf_counter()
            fits = meld.compare(references.rules(table), random_seed=seed, progressbar=False)
            found = [errors(fit, references.truth(table, rule, fit)) for rule, fit in fits.items()]
            mean, sd = (
                max(one[column].abs().max() for one in found) for column in ("z", "sd_error")
            )
            ess, seconds = min(one["ess"].min() for one in found), time.perf_counter() - began
            print(f"{example}, {seed}: {mean:.3f}, {sd:.1%}, {ess:.0f}, {seconds:.0f}", flush=True)
            passed &= mean < 0.1 and sd < 0.1
    sys.exit(not passed)


if __name__ == "__main__":
    main()
