"""`python -m bench.peers.adapters LIBRARY FUNCTION JSON_ARGUMENTS` prints the function's result as JSON."""

import contextlib
import importlib
import json
import sys

library, function, arguments = sys.argv[1:]
del sys.argv[1:]  # RecBole parses the command line
with contextlib.redirect_stdout(sys.stderr):
    result = getattr(importlib.import_module(f"{__package__}.{library}"), function)(**json.loads(arguments))
print(json.dumps(result))
