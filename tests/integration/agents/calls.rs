//! Reading calls, whole and as they arrive.

use proptest::prelude::*;
use rlhf_data::{CALL_FORMATS, Call, CallFormat};
use serde_json::{Value, json};

use crate::seeded;

fn tools() -> [Value; 1] {
    let properties = json!({"text": {"type": "string"}, "n": {"type": "integer"}});
    [json!({"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}})]
}

const WRITTEN: [&str; 6] = [
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"7\", \"n\": 7}}\n</tool_call>",
    "<tool_call>\n<function=f>\n<parameter=text>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>7</arg_value><arg_key>n</arg_key><arg_value>7</arg_value></tool_call>",
    "[TOOL_CALLS]f[ARGS]{\"text\": \"7\", \"n\": 7}",
    "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"text\": \"7\", \"n\": 7}",
    "{\"name\": \"f\", \"parameters\": {\"text\": \"7\", \"n\": 7}}",
];

#[test]
fn each_format_reads_a_call_and_says_what_is_wrong_with_a_broken_one() {
    let call = Call { name: "f".into(), arguments: serde_json::from_value(json!({"text": "7", "n": 7})).unwrap() };
    for (format, written) in CALL_FORMATS.iter().zip(WRITTEN) {
        let parsed = format.parse(written, &tools(), false);
        assert_eq!((&*parsed.content, parsed.calls), ("", vec![Ok(call.clone())]), "{}", format.name);
        let broken = &written[..written.len() - 2];
        assert!(matches!(format.parse(broken, &tools(), false).calls[..], [Err(_)]), "{}", format.name);
        assert_eq!(format.parse(broken, &tools(), true).calls, [], "{}", format.name);
        assert_eq!(format.parse("{\"name\": \"Ann\"}", &tools(), false).calls, [], "{}", format.name);
    }
    let (hermes, call) = (CallFormat::named("hermes").unwrap(), WRITTEN[0]);
    let thoughts = format!("<think>{call}</think>First.");
    let parsed = hermes.parse(&format!("{thoughts}\n{call}\n{call}"), &tools(), false);
    assert_eq!((parsed.content, parsed.calls.len()), (thoughts, 2));
    let turn = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.";
    let parsed = CallFormat::named("gpt-oss").unwrap().parse(turn, &tools(), false);
    assert_eq!((parsed.reasoning.as_deref(), &*parsed.content), (Some("Hm."), "Yes."));
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn what_is_streamed_is_a_start_of_the_content(
        format in 0..6usize,
        parts in prop::collection::vec((0..12usize, 0..100usize), 0..6),
        is_cut in any::<bool>(),
    ) {
        let pieces = ["é ", "\n", "<", "{", "<think>", "</think>", "[TOOL", "a"];
        let piece = |&(which, length): &(usize, usize)| match which {
            0..8 => pieces[which],
            8 => &WRITTEN[format][..length.min(WRITTEN[format].len())],
            _ => WRITTEN[format],
        };
        let (text, format) = (parts.iter().map(piece).collect::<String>(), &CALL_FORMATS[format]);
        let content = format.parse(&text, &tools(), is_cut).content;
        for (end, _) in text.char_indices() {
            let start = &text[..end];
            assert!(content.starts_with(format.settled(start)), "{}: {start:?} of {text:?}", format.name);
        }
    }
}
