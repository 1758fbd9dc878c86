"""The import of UM-BMID, from files that are written as its own scripts write them."""

import numpy as np
import pytest
from scipy.io import savemat

import emsim
from emsim.core.constants import LIGHT_SPEED

EFFECTIVE_RADIUS_M = 0.97 * (0.21 - 0.106) + 0.148


def create_record(scan_id, phantom, tumour_cm=(np.nan, np.nan, np.nan), **fields):
    tumour = dict(zip(("tum_x", "tum_y", "tum_rad"), tumour_cm, strict=True))
    return {"id": scan_id, "phant_id": phantom, "ant_rad": 21.0, "ant_z": -6.5, "tum_z": -7.0, **tumour, **fields}


def compute_scan(centre_m, start_deg, frequency_count):
    """Return the echoes of a point in air as (frequency, position), for an antenna that turns clockwise."""
    distances_m = np.abs(EFFECTIVE_RADIUS_M * np.exp(1j * np.radians(start_deg - 5 * np.arange(72))) - centre_m)
    return np.exp(-4j * np.pi * np.outer(np.linspace(1e9, 8e9, frequency_count), distances_m) / LIGHT_SPEED)


def write_set(directory, names, scans, records):
    directory.mkdir(parents=True, exist_ok=True)
    savemat(directory / names[0], {"fd_data": np.array(scans)})
    savemat(directory / names[1], {"metadata": records})


@pytest.mark.parametrize(("generation", "start_deg"), [("one", -102.5), ("two", -130)])
def test_clean_set_images_its_tumour_at_the_position_in_its_metadata(generation, start_deg, tmp_path):
    clutter = 10 * compute_scan(-0.04j, start_deg, 101)
    scans = [clutter + compute_scan(0.0225 + 0.015j, start_deg, 101), clutter]
    records = [create_record(7, "A2F3", (2.25, 1.5, 1.0), adi_ref_id=9), create_record(9, "A2", adi_ref_id=np.nan)]
    write_set(tmp_path, (f"fd_data_gen_{generation}_s11.mat", f"metadata_gen_{generation}.mat"), scans, records)
    dataset = emsim.import_measurements(tmp_path, tmp_path / "data")
    assert dataset.labels["tumour_present"][:].tolist() == [True, False]
    np.testing.assert_allclose(dataset.labels["tumour_center_m"][0, 0], (0.0225, 0.015, -0.07))
    assert dataset.labels["tumour_diameter_m"][0, 0] == pytest.approx(0.02)
    images = emsim.image(dataset, sample=0, method="das", background_permittivity=1)
    assert images["artefact_removal"][0] == "adipose"
    assert images["z"] == pytest.approx([-0.065])
    assert images["localisation_error_m"][0] < 0.001


def test_clean_set_joins_s11_and_s21_and_keeps_a_phantom_in_one_split(tmp_path):
    s = np.random.default_rng(0).normal(size=(2, 8, 3, 72, 2)) @ [1, 1j]
    records = [create_record(index, f"A{index // 2}F1") for index in range(8)]
    for name, scans in zip(("s11", "s21"), s, strict=True):
        write_set(tmp_path / "clean", (f"fd_data_{name}_emp.mat", f"md_list_{name}_emp.mat"), scans, records)
    dataset = emsim.import_measurements(tmp_path / "clean", tmp_path / "data")
    np.testing.assert_allclose(dataset.s[:][..., 0], s.transpose(1, 3, 2, 0), rtol=1e-6)
    assert np.isnan(dataset.s[0][..., 1]).all()
    assert dataset.group.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    positions_m = dataset.geometry["port_position_m"][0][0, :, :2] @ [1, 1j]
    np.testing.assert_allclose(np.angle(positions_m, deg=True), (-130, -70))
    write_set(tmp_path / "clean", ("fd_data_s11_adi.mat", "md_list_s11_adi.mat"), s[0], records[:7])
    with pytest.raises(emsim.InputError, match="holds 2 sets"):
        emsim.import_measurements(tmp_path / "clean", tmp_path / "other")
    with pytest.raises(emsim.InputError, match="describes 7 scans"):
        emsim.import_measurements(tmp_path / "clean" / "fd_data_s11_adi.mat", tmp_path / "other")


def test_raw_scans_are_turned_clockwise_and_matched_to_their_session(tmp_path):
    (session := tmp_path / "gen-one" / "raw" / "2019-06-01").mkdir(parents=True)
    table = np.random.default_rng(1).integers(-9, 9, (1001, 144)) / 10
    np.savetxt(session / "Mono_expt01_(faW_z0_a2000k_l72)_1.txt", table, "%.1f", "\t")
    np.savetxt(path := session / "Mono_expt02_(foC_z0_a2000k_l72)_2.TXT", table, "%.1f", ",", "\r\n")
    (session / "2019-06-01-metadata.csv").write_text(
        "n_expt,id,phant_id,tum_rad,ant_rad\n2,12,A1F1,1.5,22\n1,11,,,21\n"
    )
    dataset = emsim.import_measurements(tmp_path / "gen-one", tmp_path / "data")
    expected = (table[:, ::2] + 1j * table[:, 1::2]).T
    np.testing.assert_allclose(dataset.s[:][..., 0, 0], [expected, expected[::-1]], rtol=1e-6)
    assert dataset.labels["id"][:].tolist() == [11, 12]
    np.testing.assert_allclose(dataset.frequency[[0, -1]], (1e9, 8e9))
    position_m = dataset.geometry["port_position_m"][0][1, 0, :2] @ [1, 1j]
    assert position_m == pytest.approx(EFFECTIVE_RADIUS_M * np.exp(1j * np.radians(-107.5)))
    np.savetxt(path, table[:900], "%.1f")
    with pytest.raises(emsim.InputError, match=r"its shape is \(900, 144\)"):
        emsim.import_measurements(session, tmp_path / "other")
    assert not (tmp_path / "other" / "dataset.h5").exists()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fd_data_s11_emp.pickle", "fd_data_s11_emp.mat, with md_list_s11_emp.mat"),
        ("iczt_data_s21_adi.pickle", "fd_data_s21_adi.mat, with md_list_s21_adi.mat"),
        ("metadata_df_gen_two.pickle", "fd_data_gen_two_s11.mat, with metadata_gen_two.mat"),
        ("scans.pkl", "scans.mat"),
    ],
)
def test_pickle_is_refused_with_the_name_of_its_matlab_file(name, expected, tmp_path):
    (tmp_path / name).write_bytes(b"not read")
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(emsim.InputError, match=f"is a pickle.*{expected}"):
            emsim.import_measurements(source, tmp_path / "data")
