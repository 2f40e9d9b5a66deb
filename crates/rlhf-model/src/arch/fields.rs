//! Reads the fields of a `config.json`, as transformers 4 or 5 writes it.

use anyhow::{Context, Result, bail, ensure};
use rlhf_kernels::Activation;
use serde_json::{Map, Value};

use crate::files::fp8::{Fp8Config, quantization_config};

/// Typed access to a JSON object, in which `null` counts as absent.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// Converts a field if it is present. `kind` describes the expected type in the error message.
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

    /// Rejects a flag that is present with any other value than `supported`.
    pub fn require_flag(self, key: &str, supported: bool) -> Result<()> {
        ensure!(self.flag(key)?.unwrap_or(supported) == supported, "`{key}`: {} is not supported", !supported);
        Ok(())
    }

    pub fn is_on(self, key: &str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    /// Rejects a field that is present with any other value than `supported`.
    pub fn require_value(self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let Some(value) = self.get(key) else { return Ok(()) };
        let supported = supported.into();
        let is_same = *value == supported || (value.is_number() && value.as_f64() == supported.as_f64());
        ensure!(is_same, "`{key}`: {value} is not supported; only {supported} is");
        Ok(())
    }

    pub fn required_number(self, key: &str) -> Result<f64> {
        self.number(key)?.with_context(|| format!("it has no `{key}`"))
    }

    /// The kernel size of a convolution.
    pub fn kernel_size(self, key: &str) -> Result<usize> {
        let size = self.required_size(key)?;
        ensure!(size > 1, "`{key}` must be at least 2");
        Ok(size)
    }

    /// A whole number, which may be 0.
    pub fn count(self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "a whole number", as_usize)
    }

    pub fn counts(self, key: &str) -> Result<Option<Vec<usize>>> {
        self.typed(key, "a list of whole numbers", |value| value.as_array()?.iter().map(as_usize).collect())
    }

    /// For each layer, whether `layer_types` gives it the type `other` rather than full attention. If the config has no
    /// `layer_types`, `default` decides.
    pub fn layers_of_type(self, other: &str, layers: usize, default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let Some(kinds) = self.typed("layer_types", "a list", Value::as_array)? else {
            return Ok((0..layers).map(default).collect());
        };
        ensure!(kinds.len() == layers, "`layer_types` names {} layers, and the model has {layers}", kinds.len());
        if let Some(kind) = kinds.iter().find(|&kind| kind != "full_attention" && kind != other) {
            bail!("`layer_types` holds {kind}, and this family's layers are full_attention or {other}");
        }
        Ok(kinds.iter().map(|kind| kind == other).collect())
    }

    /// A copy in which `layer_types` has the type `new` in place of `old`.
    pub fn with_layer_type_renamed(self, old: &str, new: &str) -> Map<String, Value> {
        let mut copy = self.0.clone();
        if let Some(Value::Array(kinds)) = copy.get_mut("layer_types") {
            for kind in kinds.iter_mut().filter(|kind| **kind == old) {
                *kind = new.into();
            }
        }
        copy
    }

    /// A size that may be given under either of two names.
    pub fn aliased_size(self, key: &str, alias: &str) -> Result<usize> {
        let size = self.size(key)?;
        let Some(aliased) = self.size(alias)? else { return self.required_size(key) };
        ensure!(size.is_none_or(|size| size == aliased), "`{key}` and `{alias}` disagree; keep one");
        Ok(aliased)
    }

    /// A copy of the object in which these fields are replaced.
    pub fn with<const N: usize>(self, fields: [(&str, Value); N]) -> Map<String, Value> {
        self.0.clone().into_iter().chain(fields.map(|(key, value)| (key.into(), value))).collect()
    }

    /// A whole number from 1 to 2^26.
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
            "relu" => Ok(Activation::Relu),
            "relu2" => Ok(Activation::ReluSquared),
            other => bail!("`{key}` is `{other}`, which is not supported; silu, gelu_new, relu and relu2 are"),
        }
    }

    /// A copy in which the common names of four sizes override the family's `own` names for them, as they do in
    /// transformers.
    pub fn with_aliases(self, own: &[&str]) -> Map<String, Value> {
        let common = ["hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings"];
        let given =
            own.iter().zip(common).filter_map(|(own, common)| Some((own.to_string(), self.get(common)?.clone())));
        self.0.clone().into_iter().chain(given).collect()
    }

    /// Rejects a config whose weights are quantized in a format that is not read, or are not in the usual safetensors
    /// files.
    pub fn reject_unsupported_weights(self, reads_mxfp4: bool) -> Result<()> {
        const REMEDY: &str = "use unquantised weights, or FP8 ones in the format `fp8` or `compressed-tensors`";
        ensure!(self.get("compression_config").is_none(), "`compression_config` is not supported; {REMEDY}");
        if let Some(quantization) = quantization_config(self.0) {
            let method = quantization["quant_method"]
                .as_str()
                .context(format!("`quantization_config` is not supported without a `quant_method`; {REMEDY}"))?;
            let is_read = (reads_mxfp4 && method == "mxfp4") || Fp8Config::read(self.0)?.is_some();
            ensure!(
                is_read,
                "`quantization_config` has the `quant_method` `{method}`, which is not supported; {REMEDY}"
            );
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

fn as_usize(value: &Value) -> Option<usize> {
    usize::try_from(value.as_u64()?).ok()
}
