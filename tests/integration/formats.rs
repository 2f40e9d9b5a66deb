//! Tests of the data readers on encodings that the sample files lack, on their size limits, and on corrupted files.

mod nested;

use std::io::Write;
use std::sync::Arc;

use arrow_array::{ArrayRef, Float64Array, RecordBatch, StringArray};
use arrow_schema::DataType;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use proptest::prelude::*;
use serde_json::json;

use crate::common::{Sandbox, repository};
use crate::{prompts_and_ground_truths, seeded_proptest_config};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

fn parquet(codec: Compression, text: &DataType) -> Vec<u8> {
    let questions = arrow_cast::cast(&StringArray::from(vec!["Café, or tea?", "Two"]), text).unwrap();
    let answers: ArrayRef = Arc::new(Float64Array::from(vec![12.0, 2.5]));
    let batch = RecordBatch::try_from_iter([("Question", questions), ("Answer", answers)]).unwrap();
    let properties = WriterProperties::builder().set_compression(codec).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn compression_encoding_and_header_variations_give_the_same_rows() {
    let sandbox = Sandbox::new();
    let lines = "{\"question\": \"Café, or tea?\", \"answer\": 12}\n{\"question\": \"Two\", \"answer\": 2.5}\n";
    let csv = "question,answer\n\"Café, or tea?\",12\nTwo,2.5\n";
    let tsv = "question\tanswer\r\nCafé, or tea?\t12\r\nTwo\t2.5\r\n";
    sandbox.write("plain.jsonl", lines);
    let want = sandbox.data_show_json("plain.jsonl");
    assert_eq!(want[0]["reward_model"]["ground_truth"], "12");
    let (first, second) = lines.split_at(lines.find('\n').unwrap() + 1);
    let files: [(&str, Vec<u8>); 14] = [
        ("a.jsonl.gz", gzip(lines.as_bytes())),
        ("members.jsonl.gz", [gzip(first.as_bytes()), gzip(second.as_bytes())].concat()),
        ("B.JSONL", utf16(lines, u16::to_be_bytes)),
        ("lines.json", lines.replace("question", "Question").into()),
        ("c.csv.gz", gzip(csv.as_bytes())),
        ("titled.csv", format!("My sums,\n,\n{},\n\n", csv.replace("question,answer", " Question , ANSWER ")).into()),
        ("hinted.csv", "sep=;\nquestion;answer;\nCafé, or tea?;12;\n;;\nTwo;2.5;\n".into()),
        ("d.tsv", tsv.into()),
        ("excel.txt", utf16(tsv, u16::to_le_bytes)),
        ("brotli.parquet", parquet(Compression::BROTLI(Default::default()), &DataType::Utf8View)),
        ("lz4.parquet", parquet(Compression::LZ4, &DataType::Binary)),
        ("raw.PARQUET", parquet(Compression::LZ4_RAW, &DataType::LargeUtf8)),
        ("e.parquet.gz", gzip(&parquet(Compression::SNAPPY, &DataType::Utf8))),
        ("no_extension", parquet(Compression::SNAPPY, &DataType::Utf8)),
    ];
    for (name, bytes) in files.iter() {
        sandbox.write(name, bytes);
    }
    sandbox.write("parts/2.jsonl", first);
    sandbox.write("parts/10.csv", "Problem,Answer\nTwo,2.5");
    for name in files.iter().map(|(name, _)| *name).chain(["parts", "parts/*"]) {
        assert_eq!(
            prompts_and_ground_truths(&sandbox.data_show_json(name)),
            prompts_and_ground_truths(&want),
            "{name}"
        );
    }
    let list =
        "train --dry-run model.path=models/llama data.train_files=[parts,d.tsv] data.batch_size=1 --plugin exact_match";
    assert!(sandbox.run(list).stderr.contains("data: 4 prompts"));
}

#[test]
fn ambiguous_or_oversized_files_are_rejected_with_the_cause() {
    let sandbox = Sandbox::new();
    let bomb = gzip(&vec![b'\n'; 8 << 20]).repeat(70);
    let cut = gzip(json!({"prompt": "?"}).to_string().repeat(100).as_bytes());
    for (name, bytes, cause) in [
        ("twice.csv", b"prompt,Prompt\na,b".to_vec(), "`Prompt`"),
        ("both.jsonl", json!({"question": "a", "problem": "b"}).to_string().into(), "data.prompt_key"),
        ("python.csv", b"prompt\n\"[{'role': 'user', 'content': 'a'}]\"".to_vec(), "json.dumps"),
        ("open.csv", b"prompt,answer\na,\"1\nb,2\n".to_vec(), "quote"),
        ("sheet.csv", b"PK\x03\x04".to_vec(), "workbook"),
        ("cut.jsonl.gz", cut[..cut.len() - 12].to_vec(), "gzip"),
        ("deep.jsonl", format!("{{\"prompt\": {}", "[".repeat(100_000)).into(), "limit"),
        ("wide.jsonl", json!({"prompt": "x".repeat(17 << 20)}).to_string().into(), "16 MiB"),
        ("wide.csv", format!("prompt\n{}", "x".repeat(17 << 20)).into(), "16 MiB"),
        ("bomb.jsonl.gz", bomb, "limit"),
    ] {
        sandbox.write(name, bytes);
        sandbox.run_expecting_error(&format!("data show {name}"), &[name, cause]);
    }
}

const SAMPLES: [&str; 8] = [
    "clean.parquet",
    "ok/codec_none.parquet",
    "ok/dictionary.parquet",
    "offline/smollm2_ids.parquet",
    "ok/array.json",
    "offline/small_ids.jsonl",
    "offline/verl_dump/1.jsonl",
    "ok/semicolon.csv",
];

proptest! {
    #![proptest_config(seeded_proptest_config(1500))]

    #[test]
    fn a_corrupted_file_gives_rows_or_an_error_that_names_it(
        sample in prop::sample::select(&SAMPLES[..]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop::option::of(any::<u8>())), 1..4),
    ) {
        let mut bytes = std::fs::read(repository("tests/data/inputs").join(sample)).unwrap();
        for (index, byte) in edits {
            let index = index.index(bytes.len());
            match byte {
                Some(byte) => bytes[index] = byte,
                None => drop(bytes.drain(index..bytes.len().min(index + 3))),
            }
        }
        let file = tempfile::NamedTempFile::with_suffix(sample.replace('/', "_")).unwrap();
        std::fs::write(&file, bytes).unwrap();
        let name = file.path().to_str().unwrap();
        match rlhf_data::read_rows(name, &Default::default()) {
            Ok(rows) => assert!(!rows.is_empty()),
            Err(error) => assert!(format!("{error:#}").contains(name), "{error:#}"),
        }
    }
}

proptest! {
    #![proptest_config(seeded_proptest_config(200))]

    #[test]
    fn quoted_csv_text_is_read_unchanged(
        texts in prop::collection::vec("[a-cé ,;\t\"\n]{0,8}x[a-c ,;\"\n]{0,4}", 1..5),
        delimiter in "[,;\t]",
    ) {
        let cells: String =
            texts.iter().map(|text| format!("\"{}\"{delimiter}1\r\n", text.replace('"', "\"\""))).collect();
        let file = tempfile::NamedTempFile::with_suffix(".csv").unwrap();
        std::fs::write(&file, format!("question{delimiter}answer\r\n{cells}")).unwrap();
        let rows = rlhf_data::read_rows(file.path().to_str().unwrap(), &Default::default()).unwrap();
        assert_eq!(rows.into_iter().map(|mut row| row.prompt.remove(0).content).collect::<Vec<_>>(), texts);
    }
}
