//! The settings of the rewards that are no plugins.

use std::path::PathBuf;

use serde_json::{Map, Value};

use crate::value::{
    self, Entry, OneOrMore, Section, a_duration, a_float32, at_least_1, choices, fraction, positive, section,
};

/// verl's default for `reward.function.name`.
pub const COMPUTE_SCORE: &str = "compute_score";

section! {
    Reward {
        /// Each named reward's weight in the score, as in `reward.weights.model=0.5`; 1 unless given.
        weights: Map<String, Value> = Map::new();
        /// Seconds that a reward or shaper may take for one response, or an endpoint or a judge for one request. A
        /// call of any other plugin may take ten times as long.
        timeout: f64 = 60.0 => a_duration;
        /// Stop the run if the reward, or an episode, fails for more than this share of a step's, or a validation's,
        /// responses.
        max_failed: f64 = 0.5 => fraction;
        /// In training, the score of a response whose reward or episode fails or times out. By default it is left out.
        failure_score: Option<f64> = None => a_float32;
        /// Python processes, or requests at once. By default one for each core, up to 8.
        workers: Option<usize> = None => at_least_1;
    }
    function: RewardFunction, model: RewardModel, http: RewardEndpoint, judge: RewardJudge
}

section! {
    RewardFunction {
        /// A Python file with reward functions in verl's form or TRL's; a module, as `pkg://NAME`; or a list of them.
        /// `FILE#NAME` is one function.
        path: OneOrMore<PathBuf> = OneOrMore::default();
        /// The function's name, or a list. A file with no `compute_score` gives its `reward_funcs`, or else all its
        /// functions in TRL's form.
        name: OneOrMore<String> = OneOrMore(vec![COMPUTE_SCORE.into()]);
        /// Calls at once, on each rank, of an `async` function in verl's form.
        concurrency: usize = 64 => at_least_1;
        /// Further keyword arguments for it.
        kwargs: Map<String, Value> = Map::new();
        /// The interpreter that runs it. By default `RLHF_PYTHON`, the one that pip installed rlhf for, or `python3`.
        python: Option<String> = None;
        /// Seconds that importing it may take, or `reward.timeout` if that is longer.
        import_timeout: f64 = 120.0 => a_duration;
        /// Write into `extra_info` what this reward manager of verl's does: `naive`, `dapo` or `gdpo`. `none` adds
        /// `naive`'s keys where the row lacks them. verl's key for the function makes `naive` the default.
        manager: RewardManager = RewardManager::None;
    }
}

section! {
    RewardModel {
        /// A sequence classifier, as a folder or a hub name.
        path: Option<String> = None;
        /// The label, by name or number, whose logit is the score. By default the last of one or two.
        label: Option<String> = None;
        /// Score with the label's probability in place of its logit.
        probability: bool = false;
        /// What it reads: the `chat` in its template, prompt and response as one `text` or as a `pair`, or the
        /// `response` alone. `auto` is `chat` if it has a template, else `text`.
        input: RewardInput = RewardInput::Auto;
    }
}

section! {
    RewardEndpoint {
        /// An HTTP endpoint that scores responses.
        url: Option<String> = None;
        /// Responses in a request.
        batch_size: usize = 32 => at_least_1;
        /// Further tries of a request that fails for a passing reason.
        retries: usize = 3;
    }
}

section! {
    RewardJudge {
        /// The base URL of an API like OpenAI's, as in `http://localhost:8000/v1`, whose model scores responses.
        url: Option<String> = None;
        /// That model's name there.
        model: Option<String> = None;
        /// What a good response is, in words.
        rubric: Option<String> = None;
        /// The same, in a file.
        rubric_file: Option<PathBuf> = None;
        /// Show it each response `alone`, or a prompt's whole `group` side by side.
        mode: JudgeMode = JudgeMode::Alone;
        /// It scores from 0 to this, and the reward is its score divided by this.
        max_score: f64 = 10.0 => positive;
        /// The environment variable that holds its key. By default `RLHF_JUDGE_API_KEY`, if that is set.
        key_env: Option<String> = None;
        /// Further fields of each request, as in `reward.judge.options.max_tokens=2000`. `temperature` is 0 unless
        /// given, and a null field is left out.
        options: Map<String, Value> = Map::new();
        /// Requests at once, over all ranks.
        concurrency: usize = 16 => at_least_1;
        /// Further tries of a request that fails for a passing reason.
        retries: usize = 5;
    }
}

choices!(JudgeMode { Alone = "alone", Group = "group" });
choices!(RewardManager { None = "none" | "null", Naive = "naive" | "prime", Dapo = "dapo", Gdpo = "gdpo" });
choices!(RewardInput { Auto = "auto", Chat = "chat", Text = "text", Pair = "pair", Response = "response" });
