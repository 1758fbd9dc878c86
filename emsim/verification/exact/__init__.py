"""Exact solutions, in SI units with exp(+jωt). None of them uses emsim's solvers."""

from emsim.verification.exact.cylinders import compute_cylinder_scattering as compute_cylinder_scattering
from emsim.verification.exact.free_space import EPS0 as EPS0
from emsim.verification.exact.free_space import MU0 as MU0
from emsim.verification.exact.free_space import C as C
from emsim.verification.exact.free_space import CurrentElement as CurrentElement
from emsim.verification.exact.free_space import compute_dipole_z21 as compute_dipole_z21
from emsim.verification.exact.free_space import compute_medium_z21 as compute_medium_z21
from emsim.verification.exact.free_space import compute_wavenumber as compute_wavenumber
from emsim.verification.exact.heating import HeatedShell as HeatedShell
from emsim.verification.exact.heating import compute_half_space_rise as compute_half_space_rise
from emsim.verification.exact.heating import compute_sphere_rise as compute_sphere_rise
from emsim.verification.exact.heating import compute_step_response as compute_step_response
from emsim.verification.exact.slabs import compute_slab_z21 as compute_slab_z21
from emsim.verification.exact.slabs import compute_stack_reflection as compute_stack_reflection
from emsim.verification.exact.spheres import compute_sphere_absorption_m2 as compute_sphere_absorption_m2
from emsim.verification.exact.spheres import compute_sphere_z21 as compute_sphere_z21
from emsim.verification.exact.tubular_dipole import compute_wire_dipole_impedance as compute_wire_dipole_impedance
