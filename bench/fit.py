"""Fits the GPU cost model's constants to vLLM's published times, and gives its error. It needs SciPy, and no GPU.

pip download --no-deps vllm==0.24.0
python -m bench.fit TIMES.csv vllm-0.24.0-*.whl
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench import published
from bench.vllm_launches import default_tile, launches, predicted_us, tuned_tile
from moec.cli.common import print_table
from moec.scheduling.gpu_constants import FITTED, PRIOR

# The constants that the times bear on, with the range that each can have.
FREE = {
    "launch": (0.5, 10),
    "elementwise_block": (0.3, 10),
    "tile_start": (0.3, 10),
    "store_per_kilo": (0.01, 1),
    "fp8_step": (0.01, 2),
    "cache_gb_per_sm": (20, 109),  # 64 bytes a cycle
    "read_rate": (0.8, 1.11),  # the memory's rated speed
    "gather_share": (0.01, 1),
    "sm_sharpness": (1, 16),
    "sharpness": (1, 16),
}


class Sample:
    """Measurements of vLLM's Triton path, each with its launches. With no `vllm`, all take its default tiles."""

    def __init__(self, measurements, vllm=None):
        self.measurements = measurements
        cells = [one.cell for one in measurements]
        self.launches = [launches(cell, (vllm and tuned_tile(cell, vllm)) or default_tile(cell)) for cell in cells]

    def ratios(self, constants):
        """Predicted over measured."""
        pairs = zip(self.measurements, self.launches, strict=True)
        return np.array([predicted_us(one.cell, found, constants) / one.us for one, found in pairs])

    def errors(self, constants):
        """Their sizes, for each card and format."""
        found = {}
        for one, ratio in zip(self.measurements, self.ratios(constants), strict=True):
            found.setdefault((one.cell.gpu, one.cell.weights), []).append(abs(ratio - 1))
        return dict(sorted(found.items()))


def split(measurements):
    """Those to fit, and those held out: every third shape in sorted order, on both cards and in both formats."""
    own = [one for one in measurements if (one.engine, one.kernel) == ("vllm", "triton")]
    held = sorted({one.cell.sizes for one in own})[::3]
    return [one for one in own if one.cell.sizes not in held], [one for one in own if one.cell.sizes in held]


def fit(sample):
    """The constants, from the prior's; and the relative standard error of each, or None where it met its bound."""
    from scipy.optimize import least_squares

    def constants(logs):
        return replace(FITTED, **dict(zip(FREE, np.exp(logs).tolist(), strict=True)))

    low, high = np.log(list(FREE.values())).T
    start = np.log([np.clip(getattr(PRIOR, name), 2 * least, most) for name, (least, most) in FREE.items()])
    # Errors past 5% count in proportion, so that a few badly tuned cells do not pull the rest.
    result = least_squares(
        lambda logs: np.log(sample.ratios(constants(logs))), start, bounds=(low, high), loss="soft_l1", f_scale=0.05
    )
    inside = (result.x - low > 0.01) & (high - result.x > 0.01)
    slopes = result.jac[:, inside]
    errors = iter(np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes)) * 2 * result.cost / len(slopes)))
    return constants(result.x), {name: next(errors) if free else None for name, free in zip(FREE, inside, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("times", type=Path, help="the published times")
    parser.add_argument("vllm", type=Path, help="vLLM's wheel, or the folder that it is installed in")
    args = parser.parse_args()
    seen, held = (Sample(part, args.vllm) for part in split(published.read(args.times)))
    constants, errors = fit(seen)
    print_table(
        ["constant", "prior", "in use", "fitted", "standard error"],
        (
            [
                name,
                *(f"{getattr(one, name):.3g}" for one in (PRIOR, FITTED, constants)),
                "at its bound" if error is None else f"{error:.0%}",
            ]
            for name, error in errors.items()
        ),
    )
    print("\nHeld out:", ", ".join(map(str, sorted({one.cell.sizes for one in held.measurements}))))
    print("Errors with the constants in use\n")
    print_table(
        ["shapes", "card", "weights", "times", "median", "90th percentile", "worst"],
        (
            [name, *key, len(found), *(f"{error:.1%}" for error in np.quantile(found, (0.5, 0.9, 1)))]
            for name, sample in (("held out", held), ("fitted", seen))
            for key, found in sample.errors(FITTED).items()
        ),
    )


if __name__ == "__main__":
    main()
