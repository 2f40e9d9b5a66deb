#!/usr/bin/env python3
"""Sends concurrent requests to `rlhf serve` and then to llama.cpp's server, and prints each one's tokens per second.

Both use float32 weights and a float32 KV cache, and sample from the full distribution. See docs/serving.md.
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

PROMPT_TOKENS = 32
NEW_TOKENS = 32
NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(*command: str | Path) -> Iterator[str]:
    """Starts a server on a free port, waits until it answers, and yields the URL of its completions endpoint."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1/completions"
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    request_completion(url, -1)
                    break
                time.sleep(0.5)
            yield url
        finally:
            server.kill()


def request_completion(url: str, client: int) -> int:
    """Requests a completion of a random prompt, and returns the number of tokens generated."""
    prompt = random.Random(client).choices(range(1000, 20000), k=PROMPT_TOKENS)
    body = {
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "ignore_eos": True,
        "temperature": 1,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
    }
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with NO_PROXY_OPENER.open(request) as response:
            return int(json.load(response)["usage"]["completion_tokens"])
    except urllib.error.HTTPError as error:
        # llama.cpp fails a few requests with status 500. Their tokens count towards its rate, but they are not counted
        # as complete answers.
        if error.code != 500:
            raise
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--slots", type=int, nargs="+", default=[16, 64], help="the numbers of llama.cpp slots to try")
    parser.add_argument("--binary", help="the rlhf to measure; by default this checkout is built")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(PEERS / "run", PEERS / "to_gguf.py", MODEL, f"{folder}/model.gguf")
        llama_options = (
            f"-m {folder}/model.gguf -t {os.cpu_count()} -ctk f32 -ctv f32 --samplers temperature --cache-ram 0".split()
        )
        servers = {"rlhf": [args.binary or build(), "serve", f"model.path={folder}/float32"]}
        servers |= {
            f"llama.cpp, {n} slots": [args.llama_server, *llama_options, "-np", str(n), "-c", str(256 * n)]
            for n in args.slots
        }
        save_as_float32 = (
            "import sys, transformers as t; a, b = sys.argv[1:]; t.AutoTokenizer.from_pretrained(a).save_pretrained(b)"
        )
        save_as_float32 += "; t.AutoModelForCausalLM.from_pretrained(a, dtype='float32').save_pretrained(b)"
        measure(PEERS / "run", "-c", save_as_float32, MODEL, f"{folder}/float32")
        for name, command in servers.items():
            with serving(*command) as url:
                for clients in args.clients:
                    started = time.perf_counter()
                    with ThreadPoolExecutor(clients) as pool:
                        counts = list(
                            pool.map(partial(request_completion, url), range(clients, clients + max(clients, 4)))
                        )
                    rate = NEW_TOKENS * len(counts) / (time.perf_counter() - started)
                    complete = counts.count(NEW_TOKENS)
                    print(
                        f"| {name} | {clients} clients | {complete} whole answers | {rate:.0f} tokens/s |", flush=True
                    )


if __name__ == "__main__":
    main()
