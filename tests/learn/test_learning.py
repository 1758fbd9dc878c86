"""Metrics, features, images and networks."""

import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import emsim
from emsim.learn import imaging, metrics
from emsim.learn.classifiers import CLASSIFIERS
from emsim.learn.features import BandFeatures, FourierFeatures, Matrices, Spectra, Statistics, Streams, locate_resonance
from emsim.learn.network_training import Network
from emsim.learn.networks.modal import ModalNet, rotate_samples
from emsim.learn.reduction import BlockReduction
from emsim.learn.waveforms import SignalType, WaveformFeatures

SEEDS = st.integers(0, 2**32 - 1)
AXIS_MM = np.arange(-40, 41, 1.0)
IMAGE_POINTS_MM = np.stack(np.meshgrid(AXIS_MM, AXIS_MM, indexing="ij"), -1)


@given(SEEDS)
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    y_true, y_pred = rng.permutation(20) % 2, rng.permutation(20) % 3 % 2
    assert metrics.balanced_accuracy(y_true, y_pred) == pytest.approx(
        sklearn.metrics.balanced_accuracy_score(y_true, y_pred)
    )
    assert metrics.f1_score(y_true, y_pred) == pytest.approx(sklearn.metrics.f1_score(y_true, y_pred))
    assert metrics.r_squared(y_true, y_pred) == pytest.approx(sklearn.metrics.r2_score(y_true, y_pred))
    min_recall = sklearn.metrics.recall_score(y_true, y_pred, average=None).min()
    assert metrics.balance_rate(y_true, y_pred) == pytest.approx(2 - 2 * min_recall)


def test_map_metrics_match_analytic_overlaps():
    mask, probabilities = np.zeros((2, 1, 10, 10))
    mask[0, 2:4, 2:6], probabilities[0, 2:4, 4:8] = 1, 0.5
    assert metrics.soft_dice(mask, probabilities) == pytest.approx(2 * 2 / (8 + 2))
    assert metrics.ncc(mask, probabilities) == pytest.approx(np.corrcoef(mask.ravel(), probabilities.ravel())[0, 1])
    assert metrics.nrmse(mask, probabilities) == pytest.approx(np.sqrt((4 + 8 * 0.25) / 12))
    assert metrics.centre_distance(mask, probabilities, np.arange(10), 3 * np.arange(10)) == pytest.approx(6)
    unit_radii = np.ones((1, 3))
    assert metrics.ellipsoid_dice(0 * unit_radii, unit_radii, unit_radii * [1, 0, 0], unit_radii) == pytest.approx(
        5 / 16, abs=0.01
    )
    votes = metrics.majority_vote(np.array([1, 0, 0, 1, 0, 0, 1]), np.array([7, 7, 7, 3, 3, 9, 9]))
    assert votes.tolist() == [True, False, False]


def test_bootstrap_interval_is_unchanged_by_duplicates_within_groups():
    values = np.random.default_rng(0).normal(size=100)
    ungrouped_estimate = metrics.bootstrap(np.mean, values)
    assert ungrouped_estimate.high - ungrouped_estimate.low == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.1)
    assert metrics.bootstrap(np.mean, np.tile(values, 5), groups=np.arange(500) % 100) == pytest.approx(
        ungrouped_estimate
    )


@pytest.mark.parametrize(
    "extractor_class", [BandFeatures, FourierFeatures, Matrices, Spectra, Statistics, Streams, WaveformFeatures]
)
def test_features_are_independent_of_other_samples(extractor_class):
    s = np.random.default_rng(1).normal(size=(3, 1, 12, 2, 2, 2)) @ [1, 1j]
    batch_features = clone(extractor_class()).fit_transform(s)
    assert np.isfinite(batch_features).all()
    np.testing.assert_allclose(extractor_class().transform(s[1:2])[0], batch_features[1], atol=1e-12)


@given(st.floats(1, 8))
def test_resonance_is_interpolated_between_samples(vertex_index):
    assert locate_resonance((np.arange(10) - vertex_index) ** 2) == pytest.approx(vertex_index)


def test_time_signal_peaks_at_the_delay():
    frequency_hz = np.linspace(2e9, 6e9, 201)
    signal = SignalType("time", frequency_hz).transform(np.exp(-2j * np.pi * frequency_hz * 1.5e-9)[None])
    assert signal.argmax() == 60
    assert WaveformFeatures().transform(signal).shape == (1, 25)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pca", "t-sne"])
def test_reduction_embeds_new_samples_independently(method):
    blocks = np.random.default_rng(2).normal(size=(24, 1, 5)) + 20 * (np.arange(24) % 2)[:, None, None]
    reduction = BlockReduction(method).fit(blocks[:20])
    embeddings = reduction.transform(blocks[20:])
    np.testing.assert_allclose(reduction.transform(blocks[21:22])[0], embeddings[1], rtol=1e-5)
    assert np.linalg.norm(embeddings[0] - embeddings[2]) < np.linalg.norm(embeddings[0] - embeddings[1])


def test_qda_accepts_a_class_with_small_variance():
    labels = np.arange(12) % 2
    features = np.random.default_rng(3).normal(size=(12, 20)) * np.where(labels, 1, 1e-3)[:, None]
    assert CLASSIFIERS["qda"](0).fit(features, labels).score(features, labels) == 1


def simulate_scan(output_directory, centre_mm, frequencies_ghz=(1, 1.5, 2, 2.5, 3)):
    scene = emsim.Scene(
        solver="mom",
        background="liquid",
        materials={"liquid": {"permittivity": 6}},
        frequencies={"values_ghz": frequencies_ghz},
        objects=[{"shape": "circle", "material": "fat-median", "center_mm": (0, 0), "radius_mm": 40}],
        tumours=[{"diameter_mm": 8, "center_mm": centre_mm}],
        probes={"count": 12, "radius_mm": 70},
        labels={"size_mm": (96, 96), "shape": (96, 96)},
        calibration=["twin"],
    )
    emsim.simulate(scene, path := output_directory / f"{centre_mm}.h5")
    return emsim.open_dataset(path)


@pytest.mark.parametrize("method", [imaging.delay_and_sum, imaging.back_propagate])
def test_image_peak_matches_the_tumour_centre(method, tmp_path):
    dataset = simulate_scan(tmp_path, (17, -9))
    image = method(dataset.s[0] - dataset.s_twin[0], dataset, IMAGE_POINTS_MM / 1000, 5)
    peak_mm = IMAGE_POINTS_MM.reshape(-1, 2)[image.argmax()]
    assert np.linalg.norm(peak_mm - 1000 * dataset.labels["tumour_center_m"][0, 0]) < 4
    with pytest.raises(emsim.EmsimError, match="does not match the shape"):
        method(dataset.s[0, 0], dataset, IMAGE_POINTS_MM, 5)


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_augmentation_matches_simulation_of_the_rotated_scene(is_mirrored, tmp_path):
    centre_mm = complex(17, 9 if is_mirrored else -9) * np.exp(2j * np.pi * 2 / 12)
    original_scan = simulate_scan(tmp_path, (17, -9), [1])
    rotated_scan = simulate_scan(tmp_path, (centre_mm.real, centre_mm.imag), [1])
    scattered_fields = [
        torch.tensor(Matrices().transform(scan_dataset.s[:] - scan_dataset.s_twin[:]))
        for scan_dataset in (original_scan, rotated_scan)
    ]
    augmented_field, mask = rotate_samples(
        scattered_fields[0], torch.tensor(original_scan.labels["tumour_mask"][:]).float(), 2, is_mirrored
    )
    assert (augmented_field - scattered_fields[1]).norm() < 0.05 * augmented_field.norm()
    assert metrics.soft_dice(rotated_scan.labels["tumour_mask"][:], mask.numpy()) > 0.9


def generate_examples(sample_count, seed):
    x = np.random.default_rng(seed).normal(size=(sample_count, 4, 3))
    return x, 100 + 10 * x[:, 2, :1]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["abfs", "se", "cbam", "transformer"])
def test_regressors_learn_from_the_informative_band(architecture):
    network, (x, y) = Network(architecture, epochs=10).fit(*generate_examples(400, 0)), generate_examples(100, 1)
    assert metrics.r_squared(y, network.predict(x)) > 0.6
    if architecture == "abfs":
        assert network.build_trained_module().compute_band_weights(network.prepare_inputs(x)).mean(0).argmax() == 2


@pytest.mark.slow
def test_regressor_is_accurate_for_weak_signals():
    rng = np.random.default_rng(0)
    angle_rad, attenuation_decades = rng.uniform(-np.pi, np.pi, 400), rng.uniform(0, 4, 400)
    signals = 10 ** -attenuation_decades[:, None] * np.cos(angle_rad[:, None] + np.arange(12))
    x, y = signals.reshape(-1, 4, 3) - 20, np.column_stack([np.sin(angle_rad), attenuation_decades])
    y_pred, is_weak = Network("abfs", epochs=20).fit(x[:300], y[:300]).predict(x[300:]), attenuation_decades[300:] > 2
    assert metrics.r_squared(y[300:, 0][is_weak], y_pred[is_weak, 0]) > 0.8
    assert metrics.r_squared(y[300:, 1], y_pred[:, 1]) > 0.8


@pytest.mark.slow
def test_resumed_training_equals_uninterrupted_training(tmp_path):
    fit_arguments, progress_fractions = (*generate_examples(40, 0), generate_examples(10, 1)), []
    uninterrupted_network = Network("abfs", epochs=5).fit(*fit_arguments)
    Network("abfs", epochs=2).fit(*fit_arguments, tmp_path)
    resumed_network = Network("abfs", epochs=5).fit(*fit_arguments, tmp_path, progress_fractions.append)
    assert len(progress_fractions) == 3
    np.testing.assert_array_equal(
        resumed_network.predict(fit_arguments[0]), uninterrupted_network.predict(fit_arguments[0])
    )
    assert not np.array_equal(
        Network("abfs", epochs=5, seed=1).fit(*fit_arguments).predict(fit_arguments[0]),
        uninterrupted_network.predict(fit_arguments[0]),
    )
    next(tmp_path.iterdir()).write_bytes(b"not a checkpoint")
    with pytest.raises(emsim.EmsimError, match="not a checkpoint"):
        Network("abfs", epochs=5).fit(*fit_arguments, tmp_path)


def test_decoded_map_keeps_the_maximum_and_probabilities_above_half():
    logits = torch.full((1, 27, 27), -9.0)
    logits[0, 4:7, 4:7], logits[0, 19:22, 4:7], logits[0, 12:15, 19:22] = 3, 1, -1
    probabilities = ModalNet((2, 30, 30), (108, 108), 8, 1).decode_logits(logits)[0]
    assert probabilities[22, 22] > 0.9 and probabilities[82, 22] > 0.6 and probabilities[:, 54:].max() < 1e-6


@pytest.mark.parametrize(("improvement_per_epoch", "expected_epoch_count"), [(1e-6, 61), (1e-3, 70)])
def test_training_stops_when_improvement_is_negligible(improvement_per_epoch, expected_epoch_count, monkeypatch):
    losses = iter(1 - improvement_per_epoch * np.arange(70))
    monkeypatch.setattr(Network, "_train_epoch", lambda *_: 1.0)
    monkeypatch.setattr(Network, "_compute_validation_loss", lambda *_: next(losses))
    examples = np.random.default_rng(0).random((4, 3)), np.arange(4) % 2
    assert len(Network("dnn", epochs=70).fit(*examples, examples).history_) == expected_epoch_count
