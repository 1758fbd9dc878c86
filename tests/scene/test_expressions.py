"""Variables and expressions in scenes: their values, their errors, and a fuzz against Python's own arithmetic."""

import math
import pickle
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emsim
from emsim.core.expressions import FUNCTIONS, Variables

STRIP_SCENE = """
solver = "fdtd"
frequencies = { start_ghz = "centre_ghz - 1", stop_ghz = "centre_ghz + 1", count = "2 * 5 + 1" }
variables = { tip_mm = "Arm_mm + 1", arm_mm = 14, width_mm = 2, centre_ghz = 3 }
ports = [{ min_mm = ["-width_mm / 2", -1, 0], max_mm = ["width_mm / 2", 1, 0], axis = "y" }]

[[objects]]
shape = "box"
name = "arm_mm"
material = "metal"
min_mm = ["-width_mm / 2", 1, 0]
max_mm = ["width_mm / 2", "tip_mm", 0]
"""


@pytest.fixture
def strip(cli):
    Path("strip.toml").write_text(STRIP_SCENE)
    return emsim.load_scene("strip.toml")


def evaluate_expression(expression, **variables):
    return Variables(variables).evaluate(expression, "key")


def test_strings_are_evaluated_only_where_a_number_is_expected(strip):
    assert strip.objects == (emsim.Box(material="metal", name="arm_mm", min_mm=(-1, 1, 0), max_mm=(1, 15, 0)),)
    assert strip.frequencies == emsim.Frequencies(start_ghz=2, stop_ghz=4, count=11)
    assert strip.variables == {"tip_mm": 15, "arm_mm": 14, "width_mm": 2, "centre_ghz": 3}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-a^2", -9), ("2 ** -1", 0.5), ("2^3^2", 512), ("-7 // 2", -4), ("-7 % a", 2), ("0.1 + 0.2", 0.3),
        ("cos(pi / 2)", 0), ("cos(radians(60))", 0.5), ("hypot(a, 4)", 5), ("max(1, a, 2)", 3), (" A\n− 1 ", 2),
        ("round(a / 7, 2)", 0.43), ("sqrt(2)", math.sqrt(2)), ("log(exp(a))", 3), ("ceil(a / 2)", 2),
    ],
)  # fmt: skip
def test_expression_has_its_exact_value(expression, expected):
    assert evaluate_expression(expression, a=3) == expected


@pytest.mark.parametrize("key", ["arm_mm", "ARM_MM", "variables.arm_mm"])
def test_a_setting_addresses_a_variable_by_name(strip, key):
    for source in ("strip.toml", strip, pickle.loads(pickle.dumps(strip)), strip.to_tables()):
        assert emsim.load_scene(source, {key: "10 * width_mm"}).objects[0].max_mm == (1, 21, 0)


def test_replace_keeps_the_expressions_of_the_remaining_tables(strip):
    ball = emsim.Sphere(material="fat", center_mm=(0, 0, "-arm_mm"), radius_mm=3)
    scene = strip.replace(objects=[ball, *strip.objects], accuracy="draft").replace(variables={"arm_mm": 20})
    assert scene.objects[0].center_mm == (0, 0, -20) and scene.objects[1].max_mm == (1, 21, 0)
    moved_ball = emsim.Sphere(material="fat", center_mm=(0, 0, 0), radius_mm=3).replace(center_mm=(0, 0, "-arm_mm"))
    assert moved_ball == ball
    with pytest.raises(emsim.InputError, match="Did you mean 'arm_mm'"):
        strip.replace(variables={"armmm": 20})
    fixed_scene = strip.replace(frequencies={"values_ghz": [3]}).replace(variables={"centre_ghz": 5})
    assert fixed_scene.frequencies.values_ghz == (3,)


def test_expressions_reach_phantoms_designs_and_materials():
    scene = emsim.Scene(
        solver="fdtd",
        variables={"Size": 8},
        frequencies={"values_ghz": ["size / 4"]},
        materials={"gel": emsim.Material(permittivity="size * 5")},
        phantom={"kind": "slab", "size_mm": ["size * 4", 30], "depth_mm": "size * 3"},
        array={"antenna": emsim.Dipole(length_mm="size"), "count": "size / 2", "radius_mm": 60},
    )
    assert (scene.materials["gel"].permittivity, scene.phantom.size_mm) == (40, (32, 30))
    assert (scene.array.antenna.length_mm, scene.port_count) == (8, 4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("arm_mm=tip_mm - 1", "_mm: is cyclic: "),
        ("width_mm=width_mm", "variables.width_mm: is cyclic: width_mm → width_mm"),
        ("arm_mm=widht_mm", "variables.arm_mm: unknown variable 'widht_mm' in the expression 'widht_mm'. Did you"),
        ("objects[0].max_mm[1]=length", "objects[0].max_mm[1]: unknown variable 'length'"),
        ("arm_mm=open(1)", "variables.arm_mm: the expression 'open(1)' calls the unknown function 'open'"),
        (
            "ports[0].impedance_ohm=arm_mm.real",
            "ports[0].impedance_ohm: the expression 'arm_mm.real' is not arithmetic",
        ),
        ("arm_mm=1 if 2 else 3", "variables.arm_mm: the expression '1 if 2 else 3' is not arithmetic"),
        ("arm_mm=14 mm", "takes no unit"),
        ("arm_mm=14,5", "Numbers take a decimal point"),
        ("arm_mm=1 / (width_mm - 2)", "variables.arm_mm: the expression '1 / (width_mm - 2)' divides by zero for wi"),
        ("arm_mm=9^9^9^9", "is too large"),
        ("arm_mm=sqrt(-1)", "is undefined"),
        ("arm_mm=sqrt(1, 2)", "wrong number of arguments"),
        (f"arm_mm={'-' * 900}1", "is nested more than 100 deep"),
        (f"arm_mm={'1+' * 900}1", "has more than 1,000 characters"),
        ("arm_mm=true", "variables.arm_mm: cannot be True"),
        ("arm_mm=nan", "variables.arm_mm: cannot be nan"),
        ("frequencies.count=arm_mm / 4", "(it is 3.5, from the expression 'arm_mm / 4')"),
        ("armmm=3", "armmm: is neither a key nor a variable. Did you mean 'arm_mm'?"),
        ("variables.armmm=3", "variables.armmm: is used in no expression. Did you mean 'arm_mm'?"),
        ("variables={lambda=3}", "variables.lambda: is a reserved name"),
        ("variables={arm-mm=3}", "variables.arm-mm: is not a valid name"),
        ("variables=3", "variables: is not a table"),
    ],
    ids=lambda text: text[:30],
)
def test_error_names_the_key(strip, cli, setting, message):
    assert message in cli("info", "strip.toml", "--set", setting, status=1)


def combine_operands(operands):
    """Return pairs of a text and its exact value, which is None if it divides by zero."""

    def combine_operands(left, symbol, right):
        (left_text, a), (right_text, b) = left, right
        is_defined = a is not None and b is not None and (b or symbol != "/")
        value = {"+": a + b, "-": a - b, "*": a * b, "/": a / (b or 1)}[symbol] if is_defined else None
        return f"({left_text} {symbol} {right_text})", value

    return st.builds(combine_operands, operands, st.sampled_from("+-*/"), operands)


OPERANDS = st.sampled_from([("a", Fraction("0.1")), ("b", Fraction(-7)), ("c", Fraction("-0.7"))]) | st.decimals(
    "-99", "99", places=2
).map(lambda number: (str(number), Fraction(number)))


@settings(max_examples=200)
@given(st.recursive(OPERANDS, combine_operands, max_leaves=8))
def test_fuzzed_arithmetic_matches_exact_fractions(text_and_value):
    text, expected = text_and_value
    if expected is not None:
        assert evaluate_expression(text, a=0.1, b=-7, c="a * b") == pytest.approx(float(expected), rel=1e-15, abs=1e-25)


TOKENS = [
    *"+-*/%^(),.[]{}:;=<>'\"\\_ \n\0#", "**", "//", "a", "b", "pi", "0", "1", "9", "1e308", "1e999", "0x1f", "2j", "if",
    "else", "lambda", "not", "and", "for", "in", "await", "yield", "True", "None", "...", "__class__", "é",
    *(f"{name}(" for name in FUNCTIONS),
]  # fmt: skip


@settings(max_examples=500)
@given(st.lists(st.sampled_from(TOKENS), max_size=12).map("".join) | st.text(max_size=12))
def test_fuzzed_text_gives_a_finite_number_or_an_error_at_its_key(text):
    try:
        assert math.isfinite(evaluate_expression(text, a=2, b=-0.5))
    except emsim.InputError as error:
        assert error.location == "key"
