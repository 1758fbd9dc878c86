"""The built-in antenna designs. Each line makes a class available by its `kind` in scenes, and as `emsim.ClassName`.

This module holds only imports. The `as` clause marks a name as exported for type checkers and editors.
"""

from emsim.antennas.board import Board as Board
from emsim.antennas.classic import Dipole as Dipole
from emsim.antennas.classic import Monopole as Monopole
from emsim.antennas.classic import Patch as Patch
from emsim.antennas.classic import Vivaldi as Vivaldi
from emsim.antennas.pcb import Pcb as Pcb
from emsim.antennas.ridged_horn import RidgedHorn as RidgedHorn
from emsim.antennas.studies import Metasurface as Metasurface
from emsim.antennas.studies import Octagram as Octagram
from emsim.antennas.studies import Xets as Xets
from emsim.antennas.waveguides import CoaxialProbe as CoaxialProbe
from emsim.antennas.waveguides import Horn as Horn
from emsim.antennas.waveguides import OpenWaveguide as OpenWaveguide
