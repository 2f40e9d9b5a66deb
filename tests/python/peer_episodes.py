"""Replays the turns that rlhf sampled through TRL's or verl's own tool loop, and compares the tokens and masks.

usage: peer_episodes.py trl|verl MODEL ROWS EPISODES TOOLS
"""

import asyncio
import itertools
import json
import runpy
import sys

import pyarrow.parquet as pq
from transformers import AutoTokenizer

peer, model, rows, episodes, tools = sys.argv[1:]
rows = [json.loads(line) for line in open(rows)]
episodes = pq.read_table(episodes).to_pylist()
tokenizer = AutoTokenizer.from_pretrained(model)
LIMIT = 600


def turns(episode):
    runs = itertools.groupby(zip(episode["response_ids"], episode["response_mask"]), lambda token: token[1])
    return iter([[token for token, _ in run] for is_trained, run in runs if is_trained])


def by_trl():
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        "trl", use_cpu=True, bf16=False, num_generations=2, per_device_train_batch_size=2, report_to="none"
    )
    config.max_completion_length = LIMIT
    config.max_tool_calling_iterations = 2
    factory = runpy.run_path(tools)["Sums"]
    data = Dataset.from_list(rows)
    trainer = GRPOTrainer(
        model, args=config, train_dataset=data, processing_class=tokenizer, environment_factory=factory
    )
    trainer.model.train()
    for row, episode in zip(rows, episodes):
        left = turns(episode)
        trainer._generate_single_turn = lambda *_, **__: ([list(turn := next(left)), list(turn)], None, None)
        built = trainer._generate_and_score_completions([json.loads(json.dumps(row)) for _ in range(2)])
        reward = trainer.environments[0].get_reward()
        yield *(built[key][0].tolist() for key in ["prompt_ids", "completion_ids", "tool_mask"]), reward


def by_verl():
    import verl.trainer
    from hydra import compose, initialize_config_dir
    from verl.experimental.agent_loop.agent_loop import DictConfigWrap, ToolListWrap
    from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
    from verl.tools.tool_registry import load_all_tools
    from verl.utils.dataset.rl_dataset import RLHFDataset
    from verl.workers.rollout.replica import TokenOutput

    sys.path.append(".")
    keys = ["actor_rollout_ref.rollout.multi_turn.max_assistant_turns=3", "data.max_prompt_length=1024"]
    with initialize_config_dir(f"{verl.trainer.__path__[0]}/config", version_base=None):
        config = compose("ppo_trainer", [*keys, f"data.max_response_length={LIMIT}"])

    async def play(row, left):
        class Model:
            async def generate(self, **_):
                return TokenOutput(token_ids=next(left))

        given = {"tools": ToolListWrap(load_all_tools(tools, None)), "hf_model_type": "qwen2"}
        loop = ToolAgentLoop(
            DictConfigWrap(config), Model(), tokenizer, None, RLHFDataset, DictConfigWrap(config.data), **given
        )
        return await loop.run({}, raw_prompt=row["prompt"], tools_kwargs=row["extra_info"]["tools_kwargs"], **row)

    for row, episode in zip(rows, episodes):
        built = asyncio.run(play(row, turns(episode)))
        yield (
            built.prompt_ids,
            built.response_ids,
            built.response_mask,
            sum(built.extra_fields["tool_rewards"]) + built.num_turns,
        )


for episode, theirs in zip(episodes, {"trl": by_trl, "verl": by_verl}[peer](), strict=True):
    ours = tuple(episode[key] for key in ["prompt_ids", "response_ids", "response_mask", "reward"])
    assert ours == theirs, [(tokenizer.decode(each[0] + each[1]), each[3]) for each in (ours, theirs)]
    print("agrees", len(list(turns(episode))))
