"""The published examples against their reference answers, over several seeds.

Run from the checkout's root: python -m studies.references [EXAMPLE ...] [--seeds 1 2 3]
"""

import argparse
import sys
import time
from pathlib import Path

from studies.gaussian_graphs import is_right
from tests import references


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", default=list(references.EXAMPLES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--method", default="staged", choices=["staged", "joint"])
    parser.add_argument("--shared", type=Path, default=Path("..", "shared"))
    options, passed = parser.parse_args(), True
    for example in options.examples:
        meld = references.meld_of(example, options.shared)
        table = references.answers(example, options.shared)
        rules = {"joint": meld.pooling} if "split" in example else references.rules(table)
        for seed in options.seeds:
            began = time.perf_counter()
            fits = meld.compare(rules, method=options.method, random_seed=seed, progressbar=False)
            seconds = (time.perf_counter() - began) / len(fits)
            for rule, fit in fits.items():
                truth = references.truth(table, rule, fit)
                passed &= is_right(f"{example}, {seed}, {rule}", fit, truth, seconds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
