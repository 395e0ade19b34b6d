"""The variance of the normalised matched-filter output under estimated PSDs. It should be 1.

python benchmarks/psd_variance.py [COUNT [DATA]]
"""

import sys
import zlib
from pathlib import Path
from typing import Any

from chirpsift.simulator.io.spectrum_files import read_spectrum
from chirpsift.validate.psd import measure_filter_variance


def print_variance(label: str, count: int, **options: Any) -> None:
    variances = measure_filter_variance(count, seed=zlib.crc32(label.encode()), **options)
    columns = zip(("predicted", "independent noise", "same strain"), variances.T, strict=True)
    results = [f"{name} {values.mean():.3f} +/- {values.std() / count**0.5:.3f}" for name, values in columns]
    print(f"{label}, {count} estimates: {', '.join(results)}", flush=True)


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print_variance("32 s", count)
    print_variance("32 s with a loud glitch", count // 4, glitch=True)
    print_variance("16 s", count // 4, duration=16.0)
    print_variance("128 s", count // 16, duration=128.0)
    for path in sorted(Path(sys.argv[2]).glob("asd/*_[HL]1_ASD.txt")) if len(sys.argv) > 2 else ():
        print_variance(path.stem, count // 16, spectrum=read_spectrum(path, path.name.split("_")[1], True))
