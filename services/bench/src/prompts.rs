//! The user's own prompts, from a file of lines or of JSON.

use std::fs;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value, json};

use crate::Error;

/// The body of a chat request.
pub type Body = Map<String, Value>;

/// A chat with one message from the user.
pub fn chat(content: impl Into<Value>) -> Body {
    Body::from_iter([("messages".into(), json!([{"role": "user", "content": content.into()}]))])
}

pub fn read(path: &Path) -> Result<Vec<Body>, Error> {
    let named_json = path
        .extension()
        .is_some_and(|own| ["json", "jsonl", "ndjson"].iter().any(|json| own.eq_ignore_ascii_case(json)));
    let text = fs::read_to_string(path).map_err(|cause| cause.to_string());
    text.and_then(|text| parse(&text, named_json)).map_err(|problem| Error::Prompts { path: path.into(), problem })
}

fn parse(text: &str, named_json: bool) -> Result<Vec<Body>, String> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.find('\0') {
        return Err(format!("line {} holds a NUL character; save the file as UTF-8 text", line_at(&text, at)));
    }
    let lines = || text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty());
    let json_line = lines().find(|(line, _)| looks_like_json(line)).map(|(_, number)| number);
    let prompts = match json_line {
        _ if named_json => from_json(&text)?,
        Some(number) => from_json(&text).map_err(|problem| {
            format!("line {number} looks like JSON, but {problem}; if that line is a prompt, write every prompt as a JSON string")
        })?,
        None => lines().map(|(line, _)| chat(line)).collect(),
    };
    if prompts.is_empty() { Err("there is no prompt in it".into()) } else { Ok(prompts) }
}

/// Lines such as `[INST] Hello` and `"Why?" she asked` do not.
fn looks_like_json(line: &str) -> bool {
    let opens = |bracket, next: &[char]| {
        line.strip_prefix(bracket).map(str::trim_start).is_some_and(|rest| rest.is_empty() || rest.starts_with(next))
    };
    opens('{', &['"', '\'', '}']) || opens('[', &['"', '\'', '{', ']']) || serde_json::from_str::<String>(line).is_ok()
}

fn from_json(text: &str) -> Result<Vec<Body>, String> {
    let broken = |cause| format!("the JSON is broken: {cause}");
    let mut prompts = Vec::new();
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(broken)?;
        for item in serde_json::from_str::<Vec<&RawValue>>(value.get()).unwrap_or_else(|_| vec![value]) {
            let start = item.get().as_ptr().addr() - text.as_ptr().addr();
            prompts.push(body(item).map_err(|problem| format!("line {} {problem}", line_at(text, start)))?);
        }
    }
    Ok(prompts)
}

fn body(item: &RawValue) -> Result<Body, &'static str> {
    match serde_json::from_str(item.get()) {
        Ok(Value::String(prompt)) if prompt.trim().is_empty() => Err("holds an empty prompt"),
        Ok(Value::String(prompt)) => Ok(chat(prompt)),
        Ok(Value::Object(body)) if body.get("messages").is_some_and(|messages| messages[0].is_object()) => Ok(body),
        _ => Err("holds neither a string nor a chat body with a list of \"messages\""),
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text[..offset].matches('\n').count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lines_that_only_begin_like_json_are_text() {
        let lines = ["[INST] Hello", "\"Why?\" she asked", "42", "{name} is a placeholder", "[1, 2] sorted?"];
        assert_eq!(parse(&lines.join("\n"), false).unwrap(), lines.map(chat));
    }

    #[test]
    fn a_chat_body_keeps_its_fields_also_over_several_lines() {
        let body = json!({"messages": [{"role": "system", "content": "a"}], "tools": []});
        assert_eq!(parse(&format!("{body:#}"), false).unwrap(), [body.as_object().unwrap().clone()]);
    }

    #[test]
    fn a_doubtful_file_is_refused_with_the_line() {
        for (text, named_json, expected) in [
            ("Hello\n\n{\"messages\": []}", false, "line 3 looks like JSON"),
            ("\"one\"\r\n\"two\r\n", false, "line 1 looks like JSON"),
            ("\"one\"\n{\"messages\": [}\n", true, "at line 2 column"),
            ("[\n\"one\",\n{\"prompt\": \"two\"}\n]", true, "line 3 holds neither"),
            ("\"one\"\n\" \"", true, "line 2 holds an empty prompt"),
            ("Hello", true, "at line 1 column"),
            ("H\0i\0", false, "line 1 holds a NUL"),
            ("\u{feff}\r\n \r\n", false, "no prompt"),
            ("[]", false, "no prompt"),
        ] {
            let problem = parse(text, named_json).unwrap_err();
            assert!(problem.contains(expected), "{text:?}: {problem}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_way_to_save_prompts_reads_the_same(
            prompts in prop::collection::vec("[a-zé猫]([a-z \"{,\\\\]{0,8}[a-z?])?", 1..5),
            mark in prop::sample::select(vec!["", "\u{feff}"]),
            end in prop::sample::select(vec!["\n", "\r\n", "\r", "\n\n", " \r\n\t\r\n"]),
        ) {
            let bodies: Vec<_> = prompts.iter().map(|prompt| chat(prompt.as_str())).collect();
            let (strings, objects) = (json!(prompts), json!(bodies));
            let lines = |list: &Value| list.as_array().unwrap().iter().map(|item| format!("{item}\n")).collect();
            for text in [prompts.join("\n"), lines(&strings), lines(&objects), strings.to_string(), format!("{objects:#}")] {
                let read = parse(&format!("{mark}{}", text.replace('\n', end)), false);
                prop_assert_eq!(read.as_ref(), Ok(&bodies));
            }
        }

        #[test]
        fn any_file_gives_prompts_or_a_message(text in "[\\[\\]{}\",:é1\\\\ \r\n]{0,24}", named_json: bool) {
            match parse(&text, named_json) {
                Ok(prompts) => prop_assert!(!prompts.is_empty()),
                Err(problem) => prop_assert!(problem.contains("line ") || problem.contains("no prompt")),
            }
        }
    }
}
