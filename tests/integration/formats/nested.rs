//! Tests of Parquet's lists and structs: null padding, and limits on size and depth.

use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::types::Int32Type;
use arrow_array::{
    Array, ArrayRef, BooleanArray, DictionaryArray, Int32Array, ListArray, RecordBatch, StringArray, StructArray,
};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterVersion};
use serde_json::json;

use crate::common::Sandbox;
use crate::rows;

const VERSIONS: [WriterVersion; 2] = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0];

/// Returns a Parquet file that has this column, and a `prompt` column of the same length.
fn parquet_file(name: &str, column: ArrayRef, version: WriterVersion) -> Vec<u8> {
    let prompts: ArrayRef = Arc::new(StringArray::from(vec!["?"; column.len()]));
    let batch = RecordBatch::try_from_iter([("prompt", prompts), (name, column)]).unwrap();
    let properties = WriterProperties::builder().set_writer_version(version).set_compression(Compression::SNAPPY);
    let properties = properties.set_data_page_row_count_limit(7).set_write_batch_size(7).build();
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

/// Splits `items` into a list column whose rows have these lengths.
fn lists(items: ArrayRef, lengths: &[usize]) -> ArrayRef {
    let shape =
        ListArray::from_iter_primitive::<Int32Type, _, _>(lengths.iter().map(|&length| Some(vec![None; length])));
    let field = Arc::new(arrow_schema::Field::new_list_field(items.data_type().clone(), true));
    Arc::new(ListArray::new(field, shape.offsets().clone(), items, None))
}

#[test]
fn a_tool_schema_drops_the_null_keys_that_parquet_adds_from_other_rows() {
    let sandbox = Sandbox::new();
    let numbers = |values: [Option<i32>; 2]| Arc::new(Int32Array::from(values.to_vec())) as ArrayRef;
    let tools = StructArray::try_from(vec![("a", numbers([Some(1), None])), ("default", numbers([None, Some(2)]))]);
    sandbox.write("rows.parquet", parquet_file("tools", lists(Arc::new(tools.unwrap()), &[1, 1]), VERSIONS[0]));
    let tools: Vec<_> = rows(&sandbox, "rows.parquet").into_iter().filter_map(|row| row.tools).collect();
    assert_eq!(tools, [json!([{"a": 1}]), json!([{"default": 2}])]);
}

#[test]
fn ragged_lists_are_read_across_pages() {
    let sandbox = Sandbox::new();
    let mut texts = ListBuilder::new(StringBuilder::new());
    let row = |index: usize| {
        (!index.is_multiple_of(5))
            .then(|| (0..index * index % 23).map(|item| (item % 4 > 0).then(|| "x".repeat(item))).collect::<Vec<_>>())
    };
    for index in 0..60 {
        texts.append_option(row(index));
    }
    let texts: ArrayRef = Arc::new(texts.finish());
    for version in VERSIONS {
        sandbox.write("rows.parquet", parquet_file("extra_info", texts.clone(), version));
        let got: Vec<_> = rows(&sandbox, "rows.parquet").iter().map(|row| row.extra_as_json()).collect();
        let want: Vec<_> = (0..60).map(|index| json!(row(index))).collect();
        assert_eq!(got, want);
    }
}

#[test]
fn an_oversized_row_is_rejected_before_it_is_decoded() {
    let sandbox = Sandbox::new();
    let flags = lists(Arc::new(BooleanArray::from(vec![true; 2_200_030])), &[9, 0, 21, 2_200_000]);
    let repeated = |count: usize| {
        let one: ArrayRef = Arc::new(StringArray::from(vec!["x".repeat(1 << 16)]));
        Arc::new(DictionaryArray::new(Int32Array::from(vec![0; count]), one)) as ArrayRef
    };
    for version in VERSIONS {
        for (column, fragments) in [
            (flags.clone(), ["row 4:", "16 MiB"]),
            (lists(repeated(300), &[1, 2, 297]), ["row 3:", "16 MiB"]),
            (repeated(8300), ["decompresses", "512 MiB"]),
        ] {
            sandbox.write("rows.parquet", parquet_file("extra_info", column, version));
            sandbox.run_expecting_error("data show rows.parquet", &fragments);
        }
    }
}

#[test]
fn columns_are_nested_no_deeper_than_json_may_be() {
    let sandbox = Sandbox::new();
    let nested = |levels: usize| {
        let wrap = |inner: ArrayRef, level: usize| match level % 2 {
            0 => lists(inner, &[1]),
            _ => Arc::new(StructArray::try_from(vec![("in", inner)]).unwrap()),
        };
        parquet_file("extra_info", (0..levels).fold(Arc::new(Int32Array::from(vec![7])) as ArrayRef, wrap), VERSIONS[0])
    };
    let writing = std::thread::Builder::new().stack_size(64 << 20).spawn(move || [63, 64].map(nested));
    let [deepest, too_deep] = writing.unwrap().join().unwrap();
    sandbox.write("deepest.parquet", deepest);
    assert!(sandbox.run("data show --json deepest.parquet").stdout.contains("{\"in\":[7]}"));
    sandbox.write("deep.parquet", too_deep);
    sandbox.run_expecting_error("data show deep.parquet", &["deep.parquet", "limit of 64"]);
}
