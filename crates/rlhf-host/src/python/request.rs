//! A call of a Python plugin: a few fields as JSON, and its arrays end to end as raw bytes.

use bytemuck::NoUninit;
use serde_json::{Value, json};

pub struct Request {
    method: &'static str,
    fields: Value,
    /// Each one's name, type and length.
    arrays: Vec<Value>,
    bytes: Vec<u8>,
}

pub trait Element: NoUninit {
    /// As NumPy names it.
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

impl Request {
    pub fn new(method: &'static str, fields: Value) -> Self {
        Self { method, fields, arrays: Vec::new(), bytes: Vec::new() }
    }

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

    pub fn finish(self, id: &Value) -> (Value, Vec<u8>) {
        (json!({"id": id, "method": self.method, "fields": self.fields, "arrays": self.arrays}), self.bytes)
    }
}
