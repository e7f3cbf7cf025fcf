"""Run a JAGS model on two cores."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import melding


def _dump(values):
    lines = []
    for name, value in values.items():
        numbers = ", ".join(f"{number:g}" for number in np.ravel(value, order="F"))
        dims = ", ".join(map(str, np.shape(value) or (1,)))
        lines.append(f"{name} <- structure(c({numbers.replace('nan', 'NA')}), .Dim = c({dims}))")
    return "\n".join(lines) + "\n"


def sample(model, data, start, watched, iterations):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.bug").write_text(model)
        (folder / "data.R").write_text(_dump(data))
        runs = []
        for chain in (1, 2):
            seed = f'.RNG.name <- "base::Mersenne-Twister"\n.RNG.seed <- {chain}\n'
            (folder / f"start{chain}.R").write_text(_dump(start) + seed)
            script = ["model in model.bug", "data in data.R", "compile"]
            script += [f"parameters in start{chain}.R", "initialize", "update 2000"]
            script += [f"monitor {name}" for name in watched]
            script += [f"update {iterations}", f"coda *, stem(run{chain})"]
            (folder / f"script{chain}").write_text("\n".join(script) + "\n")
            runs.append(
                subprocess.Popen(["jags", f"script{chain}"], cwd=folder, stdout=subprocess.DEVNULL)
            )
        if {run.wait() for run in runs} != {0}:
            raise RuntimeError("JAGS failed.")
        files = ["run1index.txt", "run1chain1.txt", "run2chain1.txt"]
        return melding.read_draws([folder / file for file in files])
