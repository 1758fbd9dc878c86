"""How far S moves on another processor, for which code without AVX or fused multiply-adds stands in."""

import os
import subprocess
import tempfile

import numpy as np
from numpy._core._multiarray_umath import __cpu_dispatch__
from peers import EMSIM

import emsim

RECIPES = {"tumour-maps": ["--count", "40"], "ball-3d": ["--set", "accuracy=draft"]}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        baseline = {
            "NUMBA_CPU_NAME": "generic",
            "NUMBA_CACHE_DIR": f"{directory}/kernels",
            "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
            "OPENBLAS_CORETYPE": "Nehalem",
        }
        for recipe, options in RECIPES.items():
            s = []
            for name, changes in (("native", {}), ("baseline", baseline)):
                output = f"{directory}/{recipe}-{name}"
                command = [*EMSIM, "generate", recipe, *options, "--workers", "1", "-o", output]
                subprocess.run(command, env=os.environ | changes, check=True, capture_output=True)
                s.append(emsim.open_dataset(output).s[:])
            errors = [np.abs(first - second).max() / np.abs(first).max() for first, second in zip(*s, strict=True)]
            print(f"{recipe}: the largest difference is {max(errors):.1e} of a sample's largest |S|", flush=True)
