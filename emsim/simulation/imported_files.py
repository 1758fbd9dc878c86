"""What a scene takes from its CAD files besides geometry: the materials of stack-ups, and a check of their units."""

from emsim.antennas.board import Antenna
from emsim.core.errors import EmsimError
from emsim.materials.model import Material
from emsim.scene.mesh_object import MeshObject
from emsim.simulation.scene import Scene


def load_imported_files(scene: Scene) -> dict[str, Material]:
    """Read the CAD files of `scene`, check their sizes against its band, and return the materials of its designs."""
    sources: dict[str, Antenna | MeshObject] = {
        f"objects[{index}]": item for index, item in enumerate(scene.objects) if isinstance(item, MeshObject)
    }
    sources |= {f"antennas[{index}]": antenna.design for index, antenna in enumerate(scene.antennas)}
    sources |= {"array": scene.array.antenna} if scene.array else {}
    materials: dict[str, Material] = {}
    for location, source in sources.items():
        try:
            board = None if isinstance(source, MeshObject) else source.board()
            for item in board.objects if board else [source]:
                assert isinstance(item, MeshObject)
                item.require_plausible_size(float(scene.frequencies.to_hz()[-1]))
        except EmsimError as error:
            raise error.prefix_location(location) from error
        materials |= board.materials if board else {}
    return materials
