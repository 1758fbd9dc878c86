"""Times every command, and the function behind it, on a small input, a usual one and one ten times that.

Arguments: the rows to time; by default, all. Those on datasets need `generate` first, and `compare` needs `import`.
A command's time is from start to finish, and a function's that of its
second call in a process.
"""

import shlex
import sys
import tempfile
import threading
import time
from contextlib import chdir
from functools import cache, partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

from peers import EMSIM, run_command

import emsim
from phantoms import write_model

SAMPLES, FILES = (20, 300, 3000), (5, 50, 500)
CELLS = (0.5, 1, 10 ** (1 / 4))  # refinements: the work goes as their fourth power
VOXELS = (0.7, 1, 10 ** (1 / 3))
FREQUENCIES, RUNS = (1, 3, 30), (2, 6, 60)
DIPOLE = "'objects[0].end_mm[2]-objects[1].end_mm[2]'"


def load_refined_scene(name, size):
    return emsim.load_scene(name, {"mesh.refinement": size, "accuracy": "draft"})


def build_band(count):
    return {"start_ghz": 1.1, "stop_ghz": 1.1 + 0.9 * (count > 1), "count": count}


def create_temporary_directory():
    return tempfile.mkdtemp(dir=".")


def read_shuffled(count):
    with emsim.open_dataset(f"d{count}") as dataset:
        return dataset.s[list(range(0, count, 7))[::-1]], dataset.to_numpy()


@cache
def serve_repository(stride):
    """The address of a loopback server that holds one Wisconsin model."""
    (model := Path(create_temporary_directory(), "012204")).mkdir()
    write_model(model, stride)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=model.parent))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def create_command_formatter(command, name):
    return lambda size: f"{command.format(name)} --set accuracy=draft --set mesh.refinement={size}"


ROWS = {
    "generate": (SAMPLES, "generate tumour-maps --seed 5 --count {0} -o d{0}".format, None),
    "generate --dry-run": (SAMPLES, "generate tumour-maps --count {} --dry-run".format, None),
    "verify": (SAMPLES, "verify d{}".format, lambda n: emsim.verify(f"d{n}")),
    "info DIR": (SAMPLES, "info d{}".format, lambda n: emsim.info(f"d{n}", card="card.html")),
    "show DIR": (SAMPLES, "show d{}".format, lambda n: emsim.show(f"d{n}", "a.png")),
    "export DIR": (SAMPLES, "export d{} -o a.npz".format, lambda n: emsim.export(f"d{n}", "a.npz")),
    "open_dataset": (SAMPLES, None, read_shuffled),
    "train svm": (SAMPLES, "train svm d{0} -o svm{0}".format, lambda n: emsim.learn.train("svm", f"d{n}")),
    "train modal-net": (SAMPLES, "train modal-net d{0} --epochs 1 -o net{0}".format, None),
    "predict": (SAMPLES, "predict net{0} d{0}".format, lambda n: emsim.learn.predict(f"net{n}", f"d{n}")),
    "import": (
        FILES,
        "import f{0} -o i{0}".format,
        lambda n: emsim.import_measurements(f"f{n}", create_temporary_directory()).close(),
    ),
    "compare": (
        (1, 3, 30),
        lambda n: "compare i5 --sample 0 " + " ".join(f"f50/{k}.s2p" for k in range(n)),
        lambda n: emsim.compare("i5", [f"f50/{k}.s2p" for k in range(n)], output="a.png", sample=0),
    ),
    "simulate, 2D": (
        FREQUENCIES,
        lambda n: (
            "simulate breast-slice --set frequencies={" + ",".join(f"{k}={v}" for k, v in build_band(n).items()) + "}"
        ),
        lambda n: emsim.simulate(emsim.load_scene("breast-slice", {"frequencies": build_band(n)})),
    ),
    "simulate, 3D": (
        CELLS,
        create_command_formatter("simulate {}", "vivaldi"),
        lambda r: emsim.simulate(load_refined_scene("vivaldi", r)),
    ),
    "sar": (
        CELLS,
        create_command_formatter("sar {}", "dipole-on-block"),
        lambda r: emsim.sar(load_refined_scene("dipole-on-block", r)),
    ),
    "info SCENE": (
        VOXELS,
        create_command_formatter("info {}", "breast-dense"),
        lambda r: emsim.info(load_refined_scene("breast-dense", r)),
    ),
    "show SCENE": (
        VOXELS,
        create_command_formatter("show {}", "breast-dense"),
        lambda r: emsim.show(load_refined_scene("breast-dense", r), "a.png"),
    ),
    "export SCENE": (
        VOXELS,
        lambda r: f"export breast-dense --voxel-mm {1 / r} -o a.vti",
        lambda r: emsim.export("breast-dense", "a.vti", voxel_mm=1 / r),
    ),
    "sweep": (RUNS, "sweep dipole --vary objects[0].end_mm[2]=25:30:{0} -o s{0}".format, None),
    "tune": ((6, 12, 120), f"tune dipole --vary {DIPOLE}=22:42 --band-ghz 2:2.1 --runs {{}}".format, None),
    "fetch": (
        (5, 2, 1),
        lambda stride: f"fetch 012204 --url {serve_repository(stride)} -o {create_temporary_directory()}",
        None,
    ),
    "list": ((0,), lambda _: "list", None),
    "--help": ((0,), lambda _: "--help", None),
}


def write_touchstone_files():
    rows = "".join(f"{1 + n / 200} 0.1 0.2 0.3 0.1 0.3 0.1 0.2 0.1\n" for n in range(1001))
    for count in FILES:
        Path(f"f{count}").mkdir()
        for file_index in range(count):
            Path(f"f{count}/{file_index}.s2p").write_text(f"# GHz S RI R 50\n{rows}")


def time_call(function, size):
    start_time = time.perf_counter()
    function(size)
    return time.perf_counter() - start_time


def format_durations(sizes, measure):
    return " / ".join(f"{measure(size):.2g}" for size in sizes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_touchstone_files()
        print("| Job | Command, s | Function, s |\n|---|---|---|")
        for name in sys.argv[1:] or ROWS:
            sizes, command, function = ROWS[name]
            command_times = command and format_durations(
                sizes,
                lambda n, target=command: run_command(EMSIM + shlex.split(target(n)), allowed_statuses=(0, 5)).seconds,
            )
            if function:
                function(sizes[0])
            function_times = function and format_durations(sizes, lambda n, target=function: time_call(target, n))
            print(f"| `{name}` | {command_times or ''} | {function_times or ''} |", flush=True)
