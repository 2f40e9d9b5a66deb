"""Reads rlhf's modules from standard input, and runs the last. The argument is their size in bytes."""

import json
import os
import sys
import types

size, data = int(sys.argv.pop()), b""
while len(data) < size:
    data += os.read(0, size - len(data)) or sys.exit()
for name, source in json.loads(data):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
module.main()
