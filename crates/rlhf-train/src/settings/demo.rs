//! The demo's settings, which stand in for the defaults when neither a model nor data is named.

use rlhf_data::arithmetic;

/// A group estimator needs several responses to each prompt, so it gets fewer prompts.
pub fn settings(grouped: bool) -> [(&'static str, &'static str); 11] {
    [
        ("model.path", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("data.train_files", arithmetic::TRAIN),
        ("data.val_files", arithmetic::TEST),
        ("data.batch_size", if grouped { "16" } else { "64" }),
        ("data.max_prompt_length", "64"),
        ("data.max_response_length", "16"),
        ("rollout.n", if grouped { "4" } else { "1" }),
        ("actor.lr", "2e-5"),
        ("trainer.steps", "10"),
        ("val.every", "5"),
        ("val.show", "4"),
    ]
}
