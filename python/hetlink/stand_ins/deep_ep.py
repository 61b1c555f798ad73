"""hetlink.ep under DeepEP's name. `hetlink run --route ep` puts this folder on the path."""

import sys

from hetlink import ep
from hetlink.ep import *  # noqa: F403

utils = buffer = sys.modules["deep_ep.utils"] = sys.modules["deep_ep.buffer"] = ep
