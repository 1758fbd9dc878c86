from dataclasses import replace

import emsim
from emsim.simulation.expansion import expand_scene


def test_bodies_with_one_name_keep_all_their_materials(monkeypatch):
    build_anatomy = emsim.Hemisphere.build_anatomy

    def build_anatomy_with_one_name(*arguments):
        anatomy = build_anatomy(*arguments)
        return replace(anatomy, bodies=tuple(replace(body, name="phantom") for body in anatomy.bodies))

    monkeypatch.setattr(emsim.Hemisphere, "build_anatomy", build_anatomy_with_one_name)
    scene = emsim.Scene(solver="fdtd", frequencies={"values_ghz": [1]}, phantom=emsim.Hemisphere())
    assert expand_scene(scene).layout.materials.keys() == {"air", "skin", "breast-fat", "breast-gland"}
