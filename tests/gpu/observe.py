"""Runs a script unchanged, and then prints what hetlink counted in its process."""

import json
import runpy
import sys

import launch

sys.argv = [str(launch.HERE / sys.argv[1]), *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
print(json.dumps(launch.metrics()))
