//! The demo's settings, which stand in for the defaults when neither a model nor data is named.

use rlhf_data::builtin;

/// The demo always samples several responses to each prompt, so that every estimator can run on the same data.
pub const SETTINGS: &[(&str, &str)] = &[
    ("model.path", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("data.train_files", builtin::ARITHMETIC_TRAIN),
    ("data.val_files", builtin::ARITHMETIC_TEST),
    ("data.batch_size", "16"),
    ("data.max_prompt_length", "64"),
    ("data.max_response_length", "16"),
    ("rollout.n", "4"),
    ("actor.lr", "2e-5"),
    // The task is learned within five steps, after which a constant rate only adds noise.
    ("actor.lr_schedule", "cosine"),
    ("trainer.steps", "10"),
    ("val.every", "5"),
    ("val.show", "4"),
    // Most answers are cut off at first, and ending in time is what the demo teaches.
    ("guard.max_truncated", "1"),
];
