"""families/, in a fiftieth of the room: gen_families.py, with `tensors.json` in place of both safetensors files.
Run gen_models.py into the same --out first. `../families/README.md` has the format, and `tests/families.rs` reads it.
"""

import json
import zlib
from pathlib import Path

from common import cli, grid, np, plain, torch

import gen_families as full
from safetensors.torch import load_file

PROJECTIONS = 8
drawn_weight = full.random_weight
recipes: dict[str, full.Json] = {}


def uniform(seed: int, count: int) -> np.ndarray:
    """From -1 to 1, by the top 16 bits of SplitMix64."""
    x = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x >> np.uint64(48)) / 32768 - 1


def seeded_weight(rng: full.Rng, model_type: str, name: str, shape: torch.Size) -> torch.Tensor:
    like = drawn_weight(rng, model_type, name, shape)
    if len(shape) == 1:
        recipe = {"values": grid(like)}
        values = np.array(recipe["values"])
    else:
        recipe = {"seed": int(rng.integers(2**32)), "bound": grid(3**0.5 * like.std().item())}
        values = recipe["bound"] * uniform(recipe["seed"], like.numel())
    recipes[name] = {"shape": list(shape), **recipe}
    return torch.tensor(values, dtype=torch.float32).reshape(shape)


def compact(folder: Path) -> None:
    start, after = (load_file(folder / f"{name}.safetensors") for name in ("model", "after"))
    tensors = {}
    for name in start:
        update = (after[name].double() - start[name].double()).flatten().numpy()
        directions = np.where(uniform(0, PROJECTIONS * update.size) < 0, -1, 1).reshape(PROJECTIONS, -1)
        tensors[name] = {**recipes[name], **plain({"moved": np.linalg.norm(update), "projections": directions @ update}, 6)}
    lines = (f"{json.dumps(name)}:{json.dumps(tensor, separators=(',', ':'))}" for name, tensor in tensors.items())
    (folder / "tensors.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for file in ("model.safetensors", "after.safetensors", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / file).unlink()


if __name__ == "__main__":
    args, rng = cli(__doc__, only="families to write, separated by commas; by default all")
    full.random_weight = seeded_weight
    root = args.out / "families"
    rows = full.trajectories(rng)
    root.mkdir(exist_ok=True)
    full.pq.write_table(full.pa.Table.from_pylist(rows), root / "trajectories.parquet")
    (root / "overrides.txt").write_text("\n".join(full.overrides(full.SETTINGS)) + "\n")
    for name in args.only.split(",") if args.only else full.FAMILIES:
        full.record(root / name, full.FAMILIES[name], rows, np.random.default_rng([args.seed, zlib.crc32(name.encode())]))
        compact(root / name)
