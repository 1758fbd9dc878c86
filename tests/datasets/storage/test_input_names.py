"""The names under which inputs are stored."""

import json
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from emsim.datasets.storage.input_names import assign_input_names, transform_paths


def test_sampled_table_paths_are_anonymised():
    table = {"kind": "lisbon", "path": "/data/Zoë Roe/exam"}
    names = assign_input_names({"phantom": {"choice": [table]}}, ["/data/Zoë Roe/exam/map.mha"])
    row = names.anonymise_row({"parameters/phantom": np.array(json.dumps(table), object)})
    assert json.loads(row["parameters/phantom"].item()) == {"kind": "lisbon", "path": "exam"}
    assert list(names.files) == ["exam/map.mha"]


@given(
    st.lists(
        st.tuples(st.sampled_from("abcd"), st.sampled_from(["x.npy", "X.npy", "x.mhd", "y.mhd", "exam"])), unique=True
    )
)
def test_stored_names_are_unique_and_stable_after_mirroring(path_components):
    paths = [Path("/home", *components) for components in path_components]
    files = {path / "map.zip" if path.name == "exam" else path for path in paths}
    files |= {path.with_name("data") / "x.raw" for path in paths if path.suffix == ".mhd"}
    tables = {"objects": [{"path": str(path)} for path in paths]}
    names = assign_input_names(tables, sorted(files))
    assert set(names.files.values()) == files and len(set(names.names_by_path.values())) == len(paths)
    stored_tables = names.anonymise_tables(tables)
    mirrored_tables = transform_paths(stored_tables, lambda name: f"/mirror/{name}")
    mirrored_names = assign_input_names(mirrored_tables, sorted(Path("/mirror", name) for name in names.files))
    assert (
        mirrored_names.anonymise_tables(mirrored_tables) == stored_tables
        and mirrored_names.files.keys() == names.files.keys()
    )
