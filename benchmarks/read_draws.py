"""Time and peak memory of read_draws on 1,000 parameters, beside stanio on the same Stan files.

Usage: python benchmarks/read_draws.py [DRAWS ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import stanio
import xarray as xr

from melding import read_draws

CHAINS, PARAMETERS = 4, 1000


def write(folder: Path, n_draws: int) -> None:
    rng, length = np.random.default_rng(1), n_draws // CHAINS
    names = ",".join(f"Z.{i + 1}.{j + 1}" for j in range(PARAMETERS // 10) for i in range(10))
    pool = [",".join(f"{x:.6g}" for x in row) for row in rng.normal(size=(200, PARAMETERS))]
    for chain in range(CHAINS):
        with (folder / f"stan{chain}.csv").open("w") as file:
            file.write(f"# method = sample\n# num_samples = {length}\nlp__,{names}\n")
            file.writelines(f"-1.5,{pool[i]}\n" for i in rng.integers(200, size=length))
    with (folder / "table.csv").open("w") as file:
        file.write(f'"",{names},.chain\n')
        file.writelines(f'"{i + 1}",{pool[i % 200]},{i % CHAINS}\n' for i in range(n_draws))
    values = rng.normal(size=(CHAINS, length, PARAMETERS))
    xr.Dataset({"Z": (("chain", "draw", "i"), values)}).to_netcdf(folder / "fit.nc")


def peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def measure(reader: str, pattern: Path, n_draws: int) -> None:
    before, start = peak_bytes(), time.perf_counter()
    if reader == "stanio":
        header, rows = stanio.read_csv(sorted(map(str, pattern.parent.glob(pattern.name))))
        stanio.stan_variables(stanio.parse_header(header), rows)
    else:
        read_draws(pattern)
    seconds, ratio = time.perf_counter() - start, (peak_bytes() - before) / (8e3 * n_draws)
    print(f"{n_draws:>7} draws  {pattern.name:10} {reader:11} {seconds:6.2f} s  {ratio:.2f} x size")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
        sys.exit()
    runs = [("stanio", "stan*.csv")] + [
        ("read_draws", name) for name in ("stan*.csv", "table.csv", "fit.nc")
    ]
    for size in sys.argv[1:] or ["4000", "100000"]:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), int(size))
            for reader, name in runs:
                command = [sys.executable, __file__, "--measure", reader, f"{folder}/{name}", size]
                subprocess.run(command, check=True)
