//! The settings of the rewards that are not plugins.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::conditions::{ppo, rewards};
use super::declare::{Applies, Command, RunView, choices, only_if, section};
use crate::value::{AT_LEAST_1, FLOAT32, FRACTION, OneOrMore, POSITIVE, SECONDS};

/// verl's default for `reward.function.name`.
pub const COMPUTE_SCORE: &str = "compute_score";

section! {
    Reward {
        /// The weight of each named reward in the score, as in `reward.weights.model=0.5`. The default weight is 1.
        #[applies(ppo, rewards)]
        weights: Map<String, Value> = Map::new();
        /// The time limit in seconds for a reward or shaper on one response, or for one request to an endpoint or a
        /// judge. A call of any other plugin may take ten times as long.
        #[applies(timed_calls)]
        #[on_resume(MayChange)]
        timeout: f64 = 60.0 => SECONDS;
        /// Stop the run if the reward or the episode fails for more than this fraction of the responses in a step or
        /// a validation.
        #[applies(ppo, rewards)]
        #[on_resume(MayChange)]
        max_failed: f64 = 0.5 => FRACTION;
        /// In training, the score of a response whose reward or episode fails or times out. By default such a
        /// response is left out of the batch.
        #[used_by(&[Command::Train, Command::Rollout])]
        #[applies(ppo, rewards)]
        #[on_resume(MayChange)]
        failure_score: Option<f64> = None => FLOAT32;
        /// The number of Python processes for a reward function, or of concurrent requests to an endpoint. By default
        /// there is one for each core, up to 8.
        #[applies(ppo, rewards, function_or_endpoint)]
        #[on_resume(MayChange)]
        workers: Option<usize> = None => AT_LEAST_1;
    }
    sections {
        #[applies(ppo, rewards, function)]
        function: RewardFunction;

        #[applies(ppo, rewards, reward_model)]
        model: RewardModel;

        #[applies(ppo, rewards, endpoint)]
        http: RewardEndpoint;

        #[applies(ppo, rewards, judge)]
        judge: RewardJudge;
    }
}

section! {
    RewardFunction {
        /// A Python file with reward functions in verl's or TRL's form, a module as `pkg://NAME`, or a list of these.
        /// `FILE#NAME` picks one function.
        path: OneOrMore<PathBuf> = OneOrMore::default();
        /// The name of the reward function, or a list of names. If a file has no `compute_score`, its `reward_funcs`
        /// list is used, or else all its functions in TRL's form.
        name: OneOrMore<String> = OneOrMore(vec![COMPUTE_SCORE.into()]);
        /// The most concurrent calls, on each rank, of an `async` reward function in verl's form.
        #[on_resume(MayChange)]
        concurrency: usize = 64 => AT_LEAST_1;
        /// Extra keyword arguments for the reward function.
        kwargs: Map<String, Value> = Map::new();
        /// The Python interpreter for the reward function. By default it is `RLHF_PYTHON`, then the one that pip
        /// installed rlhf for, then `python3`.
        #[on_resume(MayChange)]
        python: Option<String> = None;
        /// The time limit in seconds for importing the file, or `reward.timeout` if that is longer.
        #[on_resume(MayChange)]
        import_timeout: f64 = 120.0 => SECONDS;
        /// Fill `extra_info` as this reward manager of verl's does: `naive`, `dapo` or `gdpo`. `none` adds `naive`'s
        /// keys only where the row lacks them. The default is `naive` if the function is named by verl's key.
        manager: RewardManager = RewardManager::None;
    }
}

section! {
    RewardModel {
        /// A reward model: a sequence classifier's folder or hub name, or the folder of an `rlhf reward` run.
        path: Option<String> = None;
        /// The label, by name or number, whose logit is the score. With one or two labels, the default is the last.
        label: Option<String> = None;
        /// Use the label's probability as the score, instead of its logit.
        probability: bool = false;
        /// What the reward model reads: the `chat` in its own template, the prompt and response as one `text` or as a
        /// `pair`, or the `response` alone. `auto` is `chat` if it has a template, and otherwise `text`.
        input: RewardInput = RewardInput::Auto;
    }
}

section! {
    RewardEndpoint {
        /// The URL of an HTTP endpoint that scores responses.
        url: Option<String> = None;
        /// The number of responses in one request.
        #[on_resume(MayChange)]
        batch_size: usize = 32 => AT_LEAST_1;
        /// How often to retry a request after a transient error.
        #[on_resume(MayChange)]
        retries: usize = 3;
    }
}

section! {
    RewardJudge {
        /// The base URL of an OpenAI-compatible API, as in `http://localhost:8000/v1`, whose LLM judges the responses.
        #[on_resume(MayChange)]
        url: Option<String> = None;
        /// The judge's model name at that API.
        model: Option<String> = None;
        /// The rubric: a description of a good response.
        rubric: Option<String> = None;
        /// A file that holds the rubric.
        rubric_file: Option<PathBuf> = None;
        /// Show the judge each response `alone`, or a prompt's whole `group` side by side.
        mode: JudgeMode = JudgeMode::Alone;
        /// The judge scores from 0 to this, and the reward is its score divided by this.
        max_score: f64 = 10.0 => POSITIVE;
        /// The environment variable that holds the judge's API key. By default it is `RLHF_JUDGE_API_KEY`.
        #[on_resume(MayChange)]
        key_env: Option<String> = None;
        /// Extra fields for each request, as in `reward.judge.options.max_tokens=2000`. `temperature` is 0 unless it
        /// is given, and a null field is left out.
        options: Map<String, Value> = Map::new();
        /// The most concurrent requests, over all ranks.
        #[on_resume(MayChange)]
        concurrency: usize = 16 => AT_LEAST_1;
        /// How often to retry a request after a transient error.
        #[on_resume(MayChange)]
        retries: usize = 5;
    }
}

choices!(JudgeMode { Alone = "alone", Group = "group" });
choices!(RewardManager { None = "none" | "null", Naive = "naive" | "prime", Dapo = "dapo", Gdpo = "gdpo" });
choices!(RewardInput { Auto = "auto", Chat = "chat", Text = "text", Pair = "pair", Response = "response" });

fn timed_calls(run: &RunView) -> Applies {
    if run.facts.has_external_plugins { Ok(()) } else { rewards(run) }
}

fn function(run: &RunView) -> Applies {
    only_if(!run.settings.reward.function.path.is_empty(), "no reward function is named")
}

fn reward_model(run: &RunView) -> Applies {
    only_if(run.settings.reward.model.path.is_some(), "no reward model is named")
}

fn endpoint(run: &RunView) -> Applies {
    only_if(run.settings.reward.http.url.is_some(), "no endpoint is named")
}

fn judge(run: &RunView) -> Applies {
    only_if(run.settings.reward.judge.url.is_some(), "no judge is named")
}

fn function_or_endpoint(run: &RunView) -> Applies {
    only_if(function(run).is_ok() || endpoint(run).is_ok(), "no reward function or endpoint is named")
}
