"""The public names of `emsim`. Antenna designs and phantoms come from their registries."""

from emsim.antennas.arrays import Arc, HemisphereArray, Ring, Rings, Rotating, Scan
from emsim.antennas.board import Antenna, Layer
from emsim.antennas.designs import DESIGN_CLASSES
from emsim.antennas.placement import PlacedAntenna
from emsim.antennas.registry import *  # noqa: F403
from emsim.core.errors import ConvergenceError, EmsimError, InputError, ResourceError, StorageError
from emsim.datasets.execution.generation import generate
from emsim.datasets.recipes.generators.sample import Sample
from emsim.datasets.recipes.loading import load_recipe, load_scene
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.recipes.recipe import Recipe, Split
from emsim.datasets.storage.reader import Dataset, open_dataset
from emsim.formats.touchstone import read_touchstone
from emsim.geometry.shapes import Box, Circle, Cylinder, Ellipse, Ellipsoid, Polygon, Sphere, Wire
from emsim.imaging.forward.model import ForwardModel
from emsim.imaging.forward.physics_loss import PhysicsLoss
from emsim.materials.model import Material, Pole, Tabulated
from emsim.materials.tissues import BUILT_IN_MATERIALS as MATERIALS
from emsim.materials.tissues import Tissue
from emsim.phantoms.kinds import PHANTOM_CLASSES
from emsim.phantoms.lesions.node_shapes import NodeShape
from emsim.phantoms.lesions.nodes import LymphNode
from emsim.phantoms.lesions.tumours import Tumour
from emsim.phantoms.mri.download import fetch
from emsim.phantoms.parametric.layered import Sector
from emsim.phantoms.registry import *  # noqa: F403
from emsim.scanners.calibration import Calibration
from emsim.scanners.differences import CalibrationResult
from emsim.scene.mesh_object import MeshObject
from emsim.scene.parts import Fields, Frequencies, Mesh, Probes, Symmetry
from emsim.scene.ports import Load, PlaneWave, Port, WavePort
from emsim.scene.voxels import Voxels
from emsim.simulation.label_grid import LabelGrid
from emsim.simulation.result import Result
from emsim.simulation.scene import Scene
from emsim.workflows.calibrate import calibrate
from emsim.workflows.image import image
from emsim.workflows.import_measurements import import_measurements
from emsim.workflows.inspection import export, info
from emsim.workflows.plotting import compare, show
from emsim.workflows.reproduce import reproduce
from emsim.workflows.sar import sar
from emsim.workflows.simulate import simulate
from emsim.workflows.sweep import sweep
from emsim.workflows.tune import tune
from emsim.workflows.tuning_result import TuningResult, TuningRun
from emsim.workflows.verify import verify

__all__ = [
    "MATERIALS",
    "Antenna",
    "Arc",
    "Box",
    "Calibration",
    "CalibrationResult",
    "Circle",
    "ConvergenceError",
    "Cylinder",
    "Dataset",
    "Ellipse",
    "Ellipsoid",
    "EmsimError",
    "Fields",
    "ForwardModel",
    "Frequencies",
    "HemisphereArray",
    "InputError",
    "LabelGrid",
    "Layer",
    "Load",
    "LymphNode",
    "Material",
    "Measurement",
    "Mesh",
    "MeshObject",
    "NodeShape",
    "PhysicsLoss",
    "PlacedAntenna",
    "PlaneWave",
    "Pole",
    "Polygon",
    "Port",
    "Probes",
    "Recipe",
    "ResourceError",
    "Result",
    "Ring",
    "Rings",
    "Rotating",
    "Sample",
    "Scan",
    "Scene",
    "Sector",
    "Sphere",
    "Split",
    "StorageError",
    "Symmetry",
    "Tabulated",
    "Tissue",
    "Tumour",
    "TuningResult",
    "TuningRun",
    "Voxels",
    "WavePort",
    "Wire",
    "calibrate",
    "compare",
    "export",
    "fetch",
    "generate",
    "image",
    "import_measurements",
    "info",
    "load_recipe",
    "load_scene",
    "open_dataset",
    "read_touchstone",
    "reproduce",
    "sar",
    "show",
    "simulate",
    "sweep",
    "tune",
    "verify",
]
__all__ += [spec_class.__name__ for spec_class in (*DESIGN_CLASSES.values(), *PHANTOM_CLASSES.values())]
