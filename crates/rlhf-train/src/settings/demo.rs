//! The demo's settings, which stand in for the defaults when neither a model nor data is named.

use rlhf_data::arithmetic;

/// Several responses to each prompt, so that every estimator has what it needs and all see the same data.
pub const SETTINGS: &[(&str, &str)] = &[
    ("model.path", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("data.train_files", arithmetic::TRAIN),
    ("data.val_files", arithmetic::TEST),
    ("data.batch_size", "16"),
    ("data.max_prompt_length", "64"),
    ("data.max_response_length", "16"),
    ("rollout.n", "4"),
    ("actor.lr", "2e-5"),
    ("trainer.steps", "10"),
    ("val.every", "5"),
    ("val.show", "4"),
];
