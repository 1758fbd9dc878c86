"""The physics loss. The manual's example tests that it improves a network."""

import numpy as np
import pytest

import emsim
from tests.imaging.forward.test_model_2d import SCENE, draw_maps


def test_loss_is_0_for_the_true_maps_and_1_for_the_background():
    model = emsim.ForwardModel(SCENE.replace(background="air", field="total"), (5, 4), 3)
    loss, maps = emsim.PhysicsLoss(model), draw_maps((3, 5, 4))
    s = model(*maps)
    s[..., 0, 1] = np.nan
    assert loss(*maps, s) < 1e-20
    assert loss(np.ones((3, 5, 4)), 0, s) == pytest.approx(1)
    assert loss(*maps, s + 0.3, s_empty=model(1, 0) + 0.3) < 1e-20  # the same offset in both scans
    with pytest.raises(emsim.InputError, match="one scan for each"):
        loss(*maps, s[0])
    with pytest.raises(emsim.InputError, match="without any scattered signal"):
        loss(1, 0, model(1, 0))


def test_gradient_skips_unmeasured_channels():
    torch = pytest.importorskip("torch")
    model = emsim.ForwardModel(SCENE, (2, 2), 3)
    s = torch.tensor(model(*draw_maps((2, 2, 2), seed=1)))
    s[..., 0, 1] = np.nan
    maps = torch.tensor(np.array(draw_maps((2, 2, 2))), requires_grad=True)
    assert torch.autograd.gradcheck(lambda maps: emsim.PhysicsLoss(model)(*maps, s), maps)


def test_property_maps_of_a_dataset_fit_its_scan(tmp_path):
    labels = {"size_mm": (36, 30), "shape": (36, 40), "center_mm": (2, -1), "property_maps_ghz": (0.8, 1.5)}
    objects = [{"shape": "circle", "material": "muscle", "center_mm": (5, 1), "radius_mm": 9}]
    emsim.simulate(SCENE.replace(objects=objects, labels=labels), tmp_path / "scan.h5")
    with emsim.open_dataset(tmp_path / "scan.h5") as dataset:
        loss = emsim.PhysicsLoss.from_dataset(dataset, per_frequency=True)
        assert loss(dataset.labels["permittivity"][:], dataset.labels["conductivity_s_m"][:], dataset.s[:]) < 1e-3
