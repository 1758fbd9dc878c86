from emsim.cli import run

run()
