//! Converts Arrow arrays to JSON values, so that rows from every file format are interpreted by the same code.

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, StructArray};
use arrow_cast::cast;
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::DataType;
use serde_json::{Map, Value, json};

use crate::record::NOT_FINITE;

pub fn to_json(array: &ArrayRef) -> Result<Vec<Value>> {
    let mut values: Vec<Value> = match array.data_type() {
        DataType::Null => vec![Value::Null; array.len()],
        DataType::Boolean => array.as_boolean().iter().map(Value::from).collect(),
        DataType::Int8 => numbers::<Int8Type>(array, Value::from),
        DataType::Int16 => numbers::<Int16Type>(array, Value::from),
        DataType::Int32 => numbers::<Int32Type>(array, Value::from),
        DataType::Int64 => numbers::<Int64Type>(array, Value::from),
        DataType::UInt8 => numbers::<UInt8Type>(array, Value::from),
        DataType::UInt16 => numbers::<UInt16Type>(array, Value::from),
        DataType::UInt32 => numbers::<UInt32Type>(array, Value::from),
        DataType::UInt64 => numbers::<UInt64Type>(array, Value::from),
        DataType::Float16 => numbers::<Float16Type>(array, |half| float(half.into())),
        // Widening through the shortest decimal form keeps 0.1 from becoming 0.10000000149.
        DataType::Float32 => {
            numbers::<Float32Type>(array, |single| float(single.to_string().parse().unwrap_or(f64::NAN)))
        }
        DataType::Float64 => numbers::<Float64Type>(array, float),
        DataType::Utf8 => array.as_string::<i32>().iter().map(Value::from).collect(),
        DataType::LargeUtf8 => array.as_string::<i64>().iter().map(Value::from).collect(),
        DataType::Utf8View => array.as_string_view().iter().map(Value::from).collect(),
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => {
            // Some writers store strings as binary. True binary data, such as an image, is replaced by its length.
            let text = |bytes: &[u8]| str::from_utf8(bytes).map_or_else(|_| json!({"bytes": bytes.len()}), Value::from);
            let bytes = cast(array, &DataType::LargeBinary)?;
            bytes.as_binary::<i64>().iter().map(|bytes| bytes.map(text).unwrap_or_default()).collect()
        }
        DataType::Decimal32(..) | DataType::Decimal64(..) | DataType::Decimal128(..) | DataType::Decimal256(..) => {
            let trim_zeros = |text: String| {
                if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
            };
            display_values(array)?.into_iter().map(trim_zeros).map(Value::from).collect()
        }
        // Formatting in a named zone would need a time zone database, so the instant is shown in UTC.
        DataType::Timestamp(unit, Some(_)) => to_json(&cast(array, &DataType::Timestamp(*unit, None))?)?,
        DataType::ListView(_) => lists(array.as_list_view::<i32>().iter())?,
        DataType::LargeListView(_) => lists(array.as_list_view::<i64>().iter())?,
        DataType::Map(..) => {
            let object = |entries: StructArray| {
                let keys = display_values(entries.column(0))?.into_iter();
                anyhow::Ok(Value::Object(keys.zip(to_json(entries.column(1))?).collect()))
            };
            array.as_map().iter().map(|entries| entries.map_or(Ok(Value::Null), object)).collect::<Result<_>>()?
        }
        DataType::List(_) => lists(array.as_list::<i32>().iter())?,
        DataType::LargeList(_) => lists(array.as_list::<i64>().iter())?,
        DataType::FixedSizeList(..) => lists(array.as_fixed_size_list().iter())?,
        DataType::Struct(fields) => {
            let mut records = vec![Map::new(); array.len()];
            for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                for (record, value) in records.iter_mut().zip(to_json(column)?) {
                    record.insert(field.name().clone(), value);
                }
            }
            records.into_iter().map(Value::Object).collect()
        }
        DataType::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            let entries = to_json(dictionary.values())?;
            let entry = |key: &Value| entries.get(key.as_u64()? as usize).cloned();
            to_json(&dictionary.keys().slice(0, array.len()))?
                .iter()
                .map(|key| entry(key).unwrap_or_default())
                .collect()
        }
        _ => display_values(array)?.into_iter().map(Value::from).collect(),
    };
    for (row, value) in values.iter_mut().enumerate() {
        if array.is_null(row) {
            *value = Value::Null;
        }
    }
    Ok(values)
}

fn numbers<T: ArrowPrimitiveType>(array: &ArrayRef, convert: impl Fn(T::Native) -> Value) -> Vec<Value> {
    array.as_primitive::<T>().values().iter().copied().map(convert).collect()
}

/// Formats each value as Arrow displays it. This is used for dates, times and other types that JSON lacks.
fn display_values(array: &ArrayRef) -> Result<Vec<String>> {
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new())
        .with_context(|| format!("its type {} is not supported; store it as text", array.data_type()))?;
    Ok((0..array.len()).map(|row| formatter.value(row).to_string()).collect())
}

fn float(number: f64) -> Value {
    if number.is_finite() { number.into() } else { format!("{NOT_FINITE}{number}").into() }
}

fn lists(items: impl Iterator<Item = Option<ArrayRef>>) -> Result<Vec<Value>> {
    items.map(|list| list.map_or(Ok(Value::Null), |list| to_json(&list).map(Value::Array))).collect()
}
