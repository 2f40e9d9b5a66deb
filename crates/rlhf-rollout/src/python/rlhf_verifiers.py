"""The environment `verifiers:ID`. verifiers plays each episode itself, as an agent.

Version 0.1 has environments with datasets and rubrics. Version 0.4 has task sets, which a harness plays in a runtime.
"""

import dataclasses
import importlib.util
import itertools
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

MAX_HELD_OUT_ROWS = 256
# verifiers sends judges' requests to its vendor unless they name a server. This URL makes such a request fail instead.
NO_SERVER = "unset://name-a-server-in-environment.args"


def split_rows(count: int) -> "tuple[list[int], list[int]]":
    """Returns the indices of the training rows and of the held-out rows, which are evenly spaced and up to a tenth."""
    if count < 2:
        raise ValueError(f"it has {count} rows, which is too few to hold any out")
    held_out = range(0, count, max(10, -(-count // MAX_HELD_OUT_ROWS)))
    return [index for index in range(count) if index not in held_out], list(held_out)


def export_key(api_key: str) -> str:
    """Returns a variable that holds the key. verifiers caches clients by that name, so each episode needs its own."""
    for name in [name for name in os.environ if name.startswith("RLHF_EPISODE_KEY_")]:
        del os.environ[name]
    name = f"RLHF_EPISODE_KEY_{os.urandom(8).hex()}"
    os.environ[name] = api_key
    return name


def with_details(score: Any, details: "dict[str, Any]") -> "dict[str, Any]":
    return {**{name: value for name, value in details.items() if value is not None}, "score": score}


class DatasetEnvironment:
    """An environment of verifiers 0.1."""

    def __init__(self, name: str, arguments: "dict[str, Any]") -> None:
        import verifiers

        self.name = name
        self.environment = environment = verifiers.load_environment(name, **arguments)
        for member in getattr(environment, "envs", [environment]):
            if any("Sandbox" in base.__name__ for base in type(member).__mro__):
                raise ValueError("it runs in a cloud sandbox, which rlhf does not use; choose a local environment")
            if getattr(member.rubric, "has_group_rewards", False):
                raise ValueError(
                    "its rubric has a group reward function, and rlhf scores each episode alone; "
                    "remove that function, or compare a group's episodes in an advantage plugin"
                )
        datasets = [
            each for each in (environment.build_dataset(), environment.build_eval_dataset()) if each is not None
        ]
        if len(datasets) == 1:
            datasets = [datasets[0].select(indices) for indices in split_rows(len(datasets[0]))]
        self.train, self.held_out = datasets

    def describe(self) -> "dict[str, Any]":
        return {"rows": {"train": len(self.train), "validation": len(self.held_out)}}

    def example(self, index: int, is_held_out: bool) -> Any:
        return (self.held_out if is_held_out else self.train)[index]

    def row(self, index: int, seed: int, is_held_out: bool) -> "dict[str, Any]":
        example = self.example(index, is_held_out)
        location = {"index": index, "is_held_out": is_held_out}
        return {
            "prompt": example["prompt"],
            "data_source": self.name,
            "ground_truth": example.get("answer"),
            "example": location,
        }

    def example_of(self, row: "dict[str, Any]") -> Any:
        """Returns the example that a row was made from. A row of the user's file is formatted as the dataset's are."""
        from datasets import Dataset

        if isinstance(row.get("example"), dict):
            return self.example(**row["example"])
        if "prompt" not in row and "question" not in row:
            raise ValueError("a file's rows need the columns of its dataset, such as `question` and `answer`")
        return self.environment._format_dataset_source(Dataset.from_list([row]))[0]

    async def run(self, row: "dict[str, Any]", base_url: str, api_key: str, **_: Any) -> Any:
        from verifiers.clients import resolve_client
        from verifiers.types import ClientConfig

        client = resolve_client(ClientConfig(api_base_url=base_url, api_key_var=export_key(api_key), max_retries=0))
        try:
            output = await self.environment.run_rollout(self.example_of(row), client, "policy", {})
        finally:
            await client.close()
        if output.get("error"):
            raise RuntimeError(f"the rollout failed: {output['error']}")
        return with_details(output["reward"], output["metrics"])


class TasksetEnvironment:
    """An environment of verifiers 0.4. Its `arguments` are the fields of its config, such as `taskset` and `agent`."""

    def __init__(self, name: str, arguments: "dict[str, Any]") -> None:
        from verifiers.v1.utils.loaders import load_environment

        # Without this check, verifiers would download and run an installer.
        if shutil.which("uv") is None:
            raise FileNotFoundError("verifiers runs its harness with uv; run `pip install uv`")
        self.name = name
        self.environment = load_environment(self.local_config(name, arguments))
        self.assign_models_after_setup()
        self.remaining = iter(self.environment.taskset)
        self.tasks: "list[Any]" = []
        self.train: Sequence[int] = range(MAX_HELD_OUT_ROWS, sys.maxsize)
        self.held_out: Sequence[int] = range(MAX_HELD_OUT_ROWS)
        if self.environment.taskset.bounded:
            self.tasks = list(self.remaining)
            self.train, self.held_out = split_rows(len(self.tasks))

    def local_config(self, name: str, arguments: "dict[str, Any]") -> Any:
        """Replaces verifiers' defaults, which are a shell harness in a cloud runtime, by plain chat on this machine."""
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.configs.env import default_agent_harness
        from verifiers.v1.utils.loaders import load_harness, resolve_env_config

        fields = {**arguments, "taskset": {**arguments.get("taskset", {}), "id": name}}
        for seat, agent in agent_config_fields(resolve_env_config(fields)).items():
            given = fields[seat] = dict(fields.get(seat, {}))
            harness = agent.harness or default_agent_harness(name)
            if agent.harness is None and harness.id == "bash":
                given["harness"] = {"id": "null"}
            elif "runtime" not in given and load_harness(harness).EXECUTES_CODE:
                advice = f"set environment.args.{seat}.runtime.type to docker, or to subprocess for no isolation"
                raise ValueError(f"its harness `{harness.id}` runs code that the model writes; {advice}")
            given.setdefault("runtime", {"type": "subprocess"})
        config = resolve_env_config(fields)
        if NO_SERVER in config.model_dump_json():
            raise ValueError("it has a judge that names no server; give its `base_url` in environment.args")
        return config

    def assign_models_after_setup(self) -> None:
        """Gives each trained agent its name as its role, and has the frozen model play those that are not trained."""
        setup = self.environment.setup

        async def setup_and_assign(agents: Any) -> None:
            await setup(agents)
            for name in self.seats():
                agent = getattr(agents, name)
                sampling = agent.ctx.sampling.model_copy(update={"user": name})
                # An agent with a server of its own keeps its model.
                is_frozen = not agent.trainable and agent.ctx.client == self.client
                model = "reference" if is_frozen else agent.ctx.model
                agent.ctx = dataclasses.replace(agent.ctx, model=model, sampling=sampling)

        self.environment.setup = setup_and_assign

    def seats(self) -> "list[str]":
        from verifiers.v1.configs.agent import agent_config_fields

        return list(agent_config_fields(self.environment.config))

    def describe(self) -> "dict[str, Any]":
        train = len(self.train) if self.environment.taskset.bounded else None
        return {"rows": {"train": train, "validation": len(self.held_out)}}

    def task(self, position: int) -> Any:
        self.tasks += itertools.islice(self.remaining, max(0, position + 1 - len(self.tasks)))
        return self.tasks[position]

    def row(self, index: int, seed: int, is_held_out: bool) -> "dict[str, Any]":
        position = (self.held_out if is_held_out else self.train)[index]
        prompt = self.task(position).data.model_dump(mode="json", exclude_none=True).get("prompt")
        return {**({"prompt": prompt} if prompt else {}), "data_source": self.name, "task": position}

    async def run(self, row: "dict[str, Any]", base_url: str, api_key: str, **_: Any) -> Any:
        from verifiers.v1.clients import EvalClientConfig, ModelContext

        if not isinstance(row.get("task"), int):
            raise ValueError("a file's rows need an integer column `task`, which is a position in the task set")
        self.client = EvalClientConfig(base_url=base_url, api_key_var=export_key(api_key))
        async with self.environment.serving():
            episode = await self.environment.run_episode(self.task(row["task"]), ModelContext("policy", self.client))
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        scores: "dict[str, list[float]]" = {}
        details = {}
        for trace in episode.traces:
            if trace.agent.trainable:
                scores.setdefault(trace.agent.name, []).append(trace.reward)
                details.update({name: reward and reward.score for name, reward in trace.rewards.items()})
                details.update(trace.metrics)
        means = {role: sum(each) / len(each) for role, each in scores.items()}
        return with_details(means if len(self.seats()) > 1 else sum(means.values()), details)


def load_verifiers(name: str, setup: "dict[str, Any]") -> Any:
    os.environ["PRIME_INFERENCE_URL"] = NO_SERVER
    # verifiers 0.4 runs `uv`, which is installed beside this Python.
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    import verifiers  # noqa: F401

    has_old_api = importlib.util.find_spec("verifiers.envs") is not None
    return (DatasetEnvironment if has_old_api else TasksetEnvironment)(name, setup["environment_args"])
