"""S and its gradient from deepinv at its best settings. `gradients.py` runs this in deepinv's own environment.

Usage: deepinv_peer.py INPUT.npz OUTPUT.npz REPEAT_COUNT
"""

import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
from deepinv.physics import Scattering


class CentredScattering(Scattering):
    """Samples the pixels' centres. As shipped, the outermost samples lie on the box, which costs 2 % in S."""

    def get_img_grid(self, device, dtype):
        shrink_factor = 1 - 1 / self.img_width
        return tuple(axis * shrink_factor for axis in super().get_img_grid(device, dtype))


def main(input_path, output_path, repeat_count):
    torch.set_num_threads(1)
    case = np.load(input_path)
    size_m, background = float(case["size_m"]), float(case["background"])
    probes = torch.tensor(case["probes_m"].T / size_m)
    wavenumber = torch.tensor(complex(case["wavenumber_per_m"] * size_m))
    physics = CentredScattering(
        len(case["permittivity"]),
        probes[:, None].expand(-1, probes.shape[1], -1),
        probes,
        wavenumber,
        dtype=torch.complex64,
    )
    # Its own configuration class passes options that BiCGStab rejects.
    physics.solver.solver_config = SimpleNamespace(solver="BiCGStab", tol=3e-4, max_iter=500)
    target, durations_s = torch.tensor(case["target"], dtype=torch.complex64), []
    for _ in range(int(repeat_count)):
        maps = torch.tensor(np.array([case["permittivity"], case["conductivity_s_m"]]), dtype=torch.float32)
        maps.requires_grad_()
        start_time_s = time.process_time()
        # deepinv has the time factor exp(-iωt), and images whose rows run towards -y.
        contrast = torch.complex(maps[0], maps[1] * float(case["loss_factor"])) / background - 1
        s = (physics.A(contrast.T.flip(0)[None, None])[0] / 0.25j).conj().T
        (s - target).abs().square().sum().backward()
        durations_s.append(time.process_time() - start_time_s)
    np.savez(output_path, s=s.numpy(force=True), gradient=maps.grad.numpy(), seconds=min(durations_s))


if __name__ == "__main__":
    main(*sys.argv[1:])
