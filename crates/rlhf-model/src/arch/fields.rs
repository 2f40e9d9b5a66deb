//! The fields of a `config.json`, as transformers 4 or 5 writes it.

use anyhow::{Context, Result, bail, ensure};
use rlhf_kernels::Activation;
use serde_json::{Map, Value};

/// Typed access to a JSON object, in which `null` counts as absent.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn typed<T>(self, key: &str, kind: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.get(key).map(|value| convert(value).with_context(|| format!("`{key}` is {value}, not {kind}"))).transpose()
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "text", Value::as_str)
    }

    pub fn number(self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn object(self, key: &str) -> Result<Option<Self>> {
        self.typed(key, "an object", |value| value.as_object().map(Self))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    /// Refuses a flag that is set otherwise.
    pub fn require(self, key: &str, supported: bool) -> Result<()> {
        ensure!(self.flag(key)?.unwrap_or(supported) == supported, "`{key}`: {} is not supported", !supported);
        Ok(())
    }

    pub fn size(self, key: &str) -> Result<Option<usize>> {
        let in_range =
            |value: &Value| value.as_u64().filter(|size| (1..=1 << 26).contains(size)).map(|size| size as usize);
        self.typed(key, "a positive whole number of a likely size", in_range)
    }

    pub fn required_size(self, key: &str) -> Result<usize> {
        self.size(key)?.with_context(|| format!("it has no `{key}`"))
    }

    pub fn architectures(self) -> impl Iterator<Item = &'a str> {
        self.get("architectures").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    pub fn is_classifier(self) -> bool {
        self.architectures().any(|class| class.ends_with("Classification"))
    }

    pub fn is_stored_in_half(self) -> Result<bool> {
        Ok(matches!(self.text("dtype")?.or(self.text("torch_dtype")?), Some("bfloat16" | "float16")))
    }

    pub fn activation(self, key: &str, default: &str) -> Result<Activation> {
        match self.text(key)?.unwrap_or(default) {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_new" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            other => bail!("`{key}` is `{other}`, which is not supported; silu and gelu_new are"),
        }
    }

    /// To transformers, a family's `own` names for these sizes yield to the common ones.
    pub fn with_aliases(self, own: &[&str]) -> Map<String, Value> {
        let common = ["hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings"];
        let given =
            own.iter().zip(common).filter_map(|(own, common)| Some((own.to_string(), self.get(common)?.clone())));
        self.0.clone().into_iter().chain(given).collect()
    }

    /// What says that the weights are not plain tensors in the usual files.
    pub fn refuse_other_weights(self) -> Result<()> {
        for key in ["quantization_config", "compression_config"] {
            ensure!(self.get(key).is_none(), "`{key}` is not supported; use unquantised weights");
        }
        let file = self.text("transformers_weights")?;
        ensure!(
            file.is_none_or(|file| ["model.safetensors", "model.safetensors.index.json"].contains(&file)),
            "`transformers_weights` names other weights than model.safetensors; save the model again with \
             save_pretrained"
        );
        Ok(())
    }
}
