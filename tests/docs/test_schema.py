"""The JSON Schema accepts the scenes and recipes that emsim accepts, and rejects unknown keys and wrong types."""

import json
import tomllib

import pytest
from click.testing import CliRunner
from jsonschema import Draft7Validator

import emsim
from emsim.cli import main
from emsim.scene.toml_files import list_catalogue_entries
from tests.support.page_examples import parse_blocks
from tests.support.paths import REPOSITORY_ROOT

SCHEMA_PATH = REPOSITORY_ROOT / "docs/reference/scene.schema.json"
VALIDATOR = Draft7Validator(json.loads(SCHEMA_PATH.read_text()))
PREAMBLE = 'solver = "fdtd"\nfrequencies = { values_ghz = [1, 2] }\n'
SPHERE = 'shape = "sphere", material = "fat", center_mm = [0, 0, 0]'


@pytest.fixture
def write_scene(tmp_path):
    (tmp_path / "labels.csv").write_text("label,material\n1,fat\n")
    (tmp_path / "tissues.csv").write_text(
        "Tissue,Frequency (GHz),Permittivity,Conductivity (S/m)\noil,1,3,0\noil,3,3,0\n"
    )

    def write_file(toml_text):
        (path := tmp_path / "scene.toml").write_text(PREAMBLE + toml_text)
        return path

    return write_file


def test_schema_command_prints_valid_schema():
    result = CliRunner().invoke(main, ["schema"])
    assert result.exit_code == 0 and result.output == SCHEMA_PATH.read_text()
    Draft7Validator.check_schema(json.loads(result.output))


def test_catalogue_is_accepted():
    assert list_catalogue_entries()
    for path in list_catalogue_entries().values():
        VALIDATOR.validate(tomllib.loads(path.read_text()))


def test_scenes_in_manual_are_accepted():
    pages = [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/**/*.md")]
    documents = [
        tomllib.loads(block.code) for page in pages for block in parse_blocks(page) if block.language == "toml"
    ]
    scenes = [tables for tables in documents if "kind" not in tables]  # a cluster file has a top-level `kind`
    assert len(scenes) > 10
    for tables in scenes:
        VALIDATOR.validate(tables)


def test_drawn_sample_is_accepted():
    VALIDATOR.validate(emsim.load_scene("tumour-maps", sample=1).model_dump(mode="json", exclude_none=True))


@pytest.mark.parametrize(
    "toml_text",
    [
        f"objects = [{{ {SPHERE}, radius_mm = {{ normal = [5, 1], within = [3, 7] }} }}]",
        f"objects = [{{ {SPHERE}, radius_mm = [4, 5] }}]",
        f"objects = {{ choice = [[], [{{ {SPHERE}, radius_mm = 4 }}]] }}",
        'objects = [{ shape = "sphere", material = "fat", radius_mm = 4, center_mm = [{ choice = [1] }, [0, 1], 0] }]',
        'objects = [{ shape = "voxels", labels = [[[1]]], voxel_mm = 1, materials = { path = "labels.csv" } }]',
        f'variables = {{ a = [1, 2], b = "2 * a" }}\nobjects = [{{ {SPHERE}, radius_mm = "b + 1" }}]',
        'materials.lesion = { base = "tumour", permittivity_scale = { uniform = [0.9, "1 + 0.1"] } }',
        'phantom = { preset = "breast-dense", scale = 1.1 }',
        'phantom = { kind = { choice = ["slab", "hemisphere"] }, skin_mm = 1 }',
        'phantom = { stratified = [{ kind = "slab" }, { kind = "hemisphere" }], weights = [1, 2] }',
        "tumours = [{ count = [0, 2], diameter_mm = 5, present = { choice = [true, false] } }]",
        "nodes = [{ pair = { integers = [0, 39] } }]",
        "array = { count = 4, radius_mm = 50, antenna = { length_mm = 30 } }",
        'materials.liquid.table = { path = "tissues.csv", tissue = "oil" }',
        "materials.ro4003.permittivity = { uniform = [3, 4] }",
        'group_by = "background"\nbackground = { values = ["air", "fat"] }',
        "measurement = { noise_db = { uniform = [-90, -60] } }",
        'phantom = { kind = "slab" }\nsizes.quick = { count = 4, phantom.depth_mm = 20 }',
    ],
)
def test_schema_and_emsim_accept(write_scene, toml_text):
    path = write_scene(toml_text)
    emsim.load_recipe(path)
    VALIDATOR.validate(tomllib.loads(path.read_text()))


@pytest.mark.parametrize(
    "toml_text",
    [
        'acuracy = "fine"',
        'accuracy = "best"',
        f"objects = [{{ {SPHERE}, radius = 4 }}]",
        f"objects = [{{ {SPHERE}, radius_mm = true }}]",
        f"objects = [{{ {SPHERE}, radius_mm = -4 }}]",
        f"objects = [{{ {SPHERE}, radius_mm = {{ unifrom = [4, 5] }} }}]",
        f"objects = [{{ {SPHERE}, radius_mm = {{ uniform = [4] }} }}]",
        'phantom = { kind = "hemisphere", depth_mm = 20 }',
        'phantom = { choice = [{ kind = "slab", dept_mm = 20 }] }',
        "materials.gel = { permitivity = 3 }",
        "count = { uniform = [1, 5] }",
        "fields = { frequencies_ghz = [1], step_deg = { uniform = [1, 5] } }",
        "sizes.quick = { cont = 4 }",
        "mesh = 2",
    ],
)
def test_schema_and_emsim_reject(write_scene, toml_text):
    path = write_scene(toml_text)
    assert not VALIDATOR.is_valid(tomllib.loads(path.read_text()))
    with pytest.raises(emsim.InputError):
        emsim.load_recipe(path)
