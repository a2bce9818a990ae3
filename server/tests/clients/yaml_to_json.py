"""Prints the documents of the YAML file that it is given, as a JSON list."""

import json
import sys
from pathlib import Path

import yaml

print(json.dumps(list(yaml.safe_load_all(Path(sys.argv[1]).read_text()))))
