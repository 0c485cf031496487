//! Any JSON schema, with its patterns and bounds, becomes a grammar or is refused, in bounded time and space.
#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};

use self::constraint::schema::{Rigour, Schemas};

#[path = "../../../shared/chat/src/constraint"]
mod constraint {
    pub mod exponent;
    pub mod lark;
    pub mod pattern;
    pub mod schema;
    pub mod shape;
}

#[path = "../../../shared/chat/src/format/mod.rs"]
mod format;

static WORDS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    sublet_fuzz::words(&[
        include_str!("../../../shared/chat/src/constraint/schema.rs"),
        r##""#" "#/$defs/items" "#/properties/items" "^(a|[^b-d\s])*\d+$""##,
    ])
});

fuzz_target!(|text: &str| {
    constraint::pattern::Pattern::new(text);
    let Ok(schema) = serde_json::from_str(text) else { return };
    for rigour in [Rigour::Strict, Rigour::Loose] {
        let mut schemas = Schemas::default();
        if let Ok(shape) = schemas.read(&schema, rigour)
            && !schemas.shapes[shape].is_empty()
        {
            assert!(constraint::lark::of_json(&schemas.shapes, shape).len() < 64 << 20);
        }
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    sublet_fuzz::mutate_json(&WORDS, data, size, max_size, seed)
});
