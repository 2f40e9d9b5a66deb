"""`python -m rlhf` runs the binary, even if it is not on the PATH."""

import os
import sys

from ._process import binary

os.execv(binary(), ["rlhf", *sys.argv[1:]])
