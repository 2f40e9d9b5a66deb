"""Prints a line of JSON for each dataset folder, with the files that `datasets` reads for each subset and split.

The argument is a JSON map from folders to their subsets, where "" is the default subset. A subset that `datasets`
cannot load is printed as null.
"""

import json
import os
import sys

os.environ.update(HF_HOME=os.path.abspath("python-cache"), HF_HUB_OFFLINE="1")


def splits(folder, subset):
    import datasets

    try:
        loaded = datasets.load_dataset(folder, subset or None, streaming=True)
        # Each file has one row, which is its path. A file that two of its patterns match is read twice.
        return {name: list(dict.fromkeys(row["prompt"] for row in rows)) for name, rows in loaded.items()}
    except Exception:
        return None


for folder, subsets in json.loads(sys.argv[1]).items():
    print(json.dumps({subset: splits(folder, subset) for subset in subsets}))
