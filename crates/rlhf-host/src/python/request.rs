//! Encodes a call to a Python plugin. Scalars travel as JSON, and arrays are concatenated as raw bytes.

use bytemuck::NoUninit;
use serde_json::{Value, json};

use super::PythonPlugin;

pub struct PythonCall {
    method: &'static str,
    fields: Value,
    /// The `[name, dtype, length]` of each array in `bytes`.
    arrays: Vec<Value>,
    bytes: Vec<u8>,
}

pub trait Element: NoUninit {
    /// NumPy's name for this type.
    const DTYPE: &str;
}

macro_rules! elements {
    ($($type:ty = $dtype:literal),+) => {$(
        impl Element for $type {
            const DTYPE: &str = $dtype;
        }
    )+};
}

elements!(
    bool = "bool",
    u8 = "uint8",
    u32 = "uint32",
    u64 = "uint64",
    usize = "uintp",
    f32 = "float32",
    f64 = "float64"
);

impl PythonCall {
    pub fn new(method: &'static str, fields: Value) -> Self {
        Self { method, fields, arrays: Vec::new(), bytes: Vec::new() }
    }

    /// Attaches an array.
    pub fn with<T: Element>(self, name: &str, values: &[T]) -> Self {
        self.with_if(true, name, values)
    }

    pub fn with_if<T: Element>(mut self, is_wanted: bool, name: &str, values: &[T]) -> Self {
        if is_wanted {
            self.arrays.push(json!([name, T::DTYPE, values.len()]));
            self.bytes.extend(bytemuck::cast_slice::<T, u8>(values));
        }
        self
    }

    /// Returns the JSON message and the array bytes, for a call on `instance`.
    pub fn finish(self, instance: &PythonPlugin) -> (Value, Vec<u8>) {
        let message = json!({
            "id": instance.id,
            "plugin": instance.name,
            "step": instance.step,
            "method": self.method,
            "fields": self.fields,
            "arrays": self.arrays,
        });
        (message, self.bytes)
    }
}
