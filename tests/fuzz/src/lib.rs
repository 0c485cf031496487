//! Mutates JSON as a tree, since nearly every change of its bytes only breaks the syntax.

use fastrand::Rng;
use serde_json::{Value, json};

/// The string literals in `sources` that look like the names of fields and kinds.
pub fn words(sources: &[&'static str]) -> Vec<&'static str> {
    let is_name = |text: &&str| (1..40).contains(&text.len()) && !text.contains([' ', '\n', '{']);
    let mut words: Vec<_> = sources.iter().flat_map(|source| source.split('"')).filter(is_name).collect();
    words.sort_unstable();
    words.dedup();
    words
}

/// A custom mutator for libFuzzer. One time in eight it leaves the work to the byte-wise one.
pub fn mutate_json(words: &[&str], data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let rng = &mut Rng::with_seed(seed.into());
    if rng.u8(..8) > 0 {
        let mut root = serde_json::from_slice(&data[..size]).unwrap_or_else(|_| json!({}));
        mutate(&mut root, words, rng);
        let text = root.to_string();
        if text.len() <= max_size {
            data[..text.len()].copy_from_slice(text.as_bytes());
            return text.len();
        }
    }
    libfuzzer_sys::fuzzer_mutate(data, size, max_size)
}

fn mutate(node: &mut Value, words: &[&str], rng: &mut Rng) {
    let count = node.as_object().map(|fields| fields.len()).or(node.as_array().map(Vec::len)).unwrap_or(0);
    let child = (count > 0).then(|| rng.usize(..count));
    match (node, child, rng.u8(..10)) {
        (Value::Object(fields), Some(at), 0..6) => mutate(fields.values_mut().nth(at).expect("counted"), words, rng),
        (Value::Array(items), Some(at), 0..6) => mutate(&mut items[at], words, rng),
        (Value::Object(fields), _, 0..9) => drop(fields.insert(word(words, rng), fresh(words, rng))),
        (Value::Array(items), Some(at), 6) => items.push(items[at].clone()),
        (Value::Array(items), _, 0..9) => items.push(fresh(words, rng)),
        (Value::String(text), _, 0..4) => {
            let (mut bytes, length) = (text.clone().into_bytes(), text.len());
            bytes.resize(length + 16, 0);
            let length = libfuzzer_sys::fuzzer_mutate(&mut bytes, length, length + 16);
            *text = String::from_utf8_lossy(&bytes[..length]).into_owned();
        }
        (node, ..) => *node = fresh(words, rng),
    }
}

fn word(words: &[&str], rng: &mut Rng) -> String {
    words[rng.usize(..words.len())].to_owned()
}

fn fresh(words: &[&str], rng: &mut Rng) -> Value {
    match rng.u8(..12) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => rng.i64(-2..40).into(),
        3 => (rng.i64(..) >> rng.u32(..64)).into(),
        4 => [json!(u64::MAX), json!(i64::MIN), json!(u32::MAX), json!(0.5), json!(-1e308)][rng.usize(..5)].clone(),
        5 => f64::from_bits(rng.u64(..)).into(),
        6 => json!([fresh(words, rng)]),
        7 => json!({ word(words, rng): fresh(words, rng) }),
        8 => json!({ "type": word(words, rng) }),
        _ => word(words, rng).into(),
    }
}
