"""The port at the input of a feed's power divider."""

from dataclasses import replace

import numpy as np

from emsim.fdtd.sources.ports import PortEdges, combine_ports
from emsim.scene.ports import Port


def combine_feed(ports: list[Port], port_edges: list[PortEdges]) -> PortEdges:
    """Return the one port that `ports` form.

    An ideal transformer changes its reference impedance from R to Z, and its voltage by √(Z / R). S stays the same.
    """
    combined = combine_ports(port_edges, np.array([port.weight for port in ports]))
    impedance_ohm = ports[0].feed_impedance_ohm or combined.impedance_ohm
    voltage_weights = combined.voltage_weights * np.sqrt(impedance_ohm / combined.impedance_ohm)
    return replace(combined, impedance_ohm=impedance_ohm, voltage_weights=voltage_weights)
