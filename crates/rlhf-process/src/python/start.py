"""Reads rlhf's modules from standard input, and calls `main` in the last one. The argument is their size in bytes."""

import json
import os
import sys
import types

size = int(sys.argv.pop())
data = b""
# The reads are unbuffered, so that they leave the requests that follow in the pipe.
while len(data) < size:
    chunk = os.read(0, size - len(data))
    if not chunk:
        sys.exit()
    data += chunk
for name, source in json.loads(data):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
module.main()
