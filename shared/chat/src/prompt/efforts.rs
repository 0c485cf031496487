//! The levels of `reasoning_effort` that a template knows, and which of them stands for each of the others.

/// The levels that clients send, lowest first.
const LEVELS: [&str; 7] = ["minimal", "low", "medium", "high", "xhigh", "max", "ultra"];
/// The level at which Qwen4 does not think.
pub const OFF: &str = "off";

#[derive(Clone, Copy, Debug, Default)]
pub struct Efforts {
    known: [bool; LEVELS.len()],
    pub has_off: bool,
}

impl Efforts {
    /// `prompt` renders the template `source` at a level, unless that is refused.
    pub fn learn(source: &str, prompt: &dyn Fn(&str) -> Option<String>) -> Self {
        if !source.contains("reasoning_effort") {
            return Self::default();
        }
        // Some templates take every level that they do not know for their default.
        let unknown = prompt("qzLevel");
        let is_named = |level: &str| ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{level}{quote}")));
        let is_known = |level| prompt(level).is_some_and(|text| Some(text) != unknown || is_named(level));
        Self { known: LEVELS.map(is_known), has_off: is_named(OFF) && is_known(OFF) }
    }

    /// The lowest known level that is at least `asked`, or else the highest. That is how SGLang maps them for Qwen4.
    pub fn nearest<'a>(&self, asked: &'a str) -> &'a str {
        let Some(rank) = LEVELS.iter().position(|level| level.eq_ignore_ascii_case(asked)) else { return asked };
        let mut choices = (rank..LEVELS.len()).chain((0..rank).rev());
        choices.find(|&rank| self.known[rank]).map_or(asked, |rank| LEVELS[rank])
    }
}
