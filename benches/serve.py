#!/usr/bin/env python3
"""Has many clients ask `rlhf serve` and llama.cpp's server at once, in turns, and prints the tokens a second of each.

Both hold float32 weights and a float32 cache, and draw from the whole distribution. See docs/serving.md.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from compare import MODEL, PEERS, build, measure

PROMPT, NEW = 32, 32
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(*command: str | Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1/completions"
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    ask(url, -1)
                    break
                time.sleep(0.5)
            yield url
        finally:
            server.kill()


def ask(url: str, client: int) -> int:
    prompt = random.Random(client).choices(range(1000, 20000), k=PROMPT)
    body = {
        "prompt": prompt,
        "max_tokens": NEW,
        "ignore_eos": True,
        "temperature": 1,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
    }
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with DIRECT.open(request) as response:
            return int(json.load(response)["usage"]["completion_tokens"])
    except urllib.error.HTTPError as error:
        # llama.cpp fails a few answers with 500. They count as drawn, but not as whole.
        if error.code != 500:
            raise
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--slots", type=int, nargs="+", default=[16, 64], help="llama.cpp's, each of which is tried")
    parser.add_argument("--binary", help="the rlhf to measure; by default this checkout is built")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(PEERS / "run", PEERS / "to_gguf.py", MODEL, f"{folder}/model.gguf")
        theirs = (
            f"-m {folder}/model.gguf -t {os.cpu_count()} -ctk f32 -ctv f32 --samplers temperature --cache-ram 0".split()
        )
        servers = {"rlhf": [args.binary or build(), "serve", f"model.path={folder}/float32"]}
        servers |= {
            f"llama.cpp, {n} slots": [args.llama_server, *theirs, "-np", str(n), "-c", str(256 * n)] for n in args.slots
        }
        widen = (
            "import sys, transformers as t; a, b = sys.argv[1:]; t.AutoTokenizer.from_pretrained(a).save_pretrained(b)"
        )
        widen += "; t.AutoModelForCausalLM.from_pretrained(a, dtype='float32').save_pretrained(b)"
        measure(PEERS / "run", "-c", widen, MODEL, f"{folder}/float32")
        for name, command in servers.items():
            with serving(*command) as url:
                for clients in args.clients:
                    started = time.perf_counter()
                    with ThreadPoolExecutor(clients) as pool:
                        counts = list(pool.map(partial(ask, url), range(clients, clients + max(clients, 4))))
                    rate = NEW * len(counts) / (time.perf_counter() - started)
                    print(
                        f"| {name} | {clients} clients | {counts.count(NEW)} whole answers | {rate:.0f} tokens/s |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
