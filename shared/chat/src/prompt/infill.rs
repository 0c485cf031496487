//! The prompt for a gap in a file, in the pattern of Qwen2.5-Coder and with llama-server's cuts.

use sublet_domain::{Error, Infill, Token, TokenCount};
use sublet_llama::Vocabulary;

/// No more bytes than this are tokenized for each token that may be kept of a text.
const BYTES_FOR_A_TOKEN: usize = 32;
/// Stands between the pieces of other files, for a model that has no token for that.
const SNIPPET: &str = "\n\n--- snippet ---\n\n";

/// How much of a file a prompt shows, and in which order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InfillConfig {
    /// The tokens around the gap, of which three quarters come before it.
    pub window: usize,
    /// The tokens of the context that other files leave to the reply.
    pub reserve: usize,
    /// Whether the suffix comes before the prefix.
    pub suffix_first: bool,
}

impl Default for InfillConfig {
    fn default() -> Self {
        Self { window: 2048, reserve: 0, suffix_first: false }
    }
}

/// The tokens of `infill`, for a model with a context of `context`.
pub fn prompt(
    infill: &Infill,
    vocabulary: &Vocabulary,
    config: InfillConfig,
    context: TokenCount,
) -> Result<Vec<Token>, Error> {
    let unable = || Error::Unsupported("the model has no tokens for filling in the middle".into());
    let marks = vocabulary.infill().ok_or_else(unable)?;
    let tokens = |text: &str| vocabulary.tokenize(text, false).map_err(|error| Error::Invalid(error.to_string()));
    // The last tokens of a text, and perhaps some more.
    let ending = |text: &str, count: usize| {
        tokens(&text[text.ceil_char_boundary(text.len().saturating_sub(count * BYTES_FOR_A_TOKEN))..])
    };
    // A window as large as the context would leave no room for the reply.
    let window = if config.window < context.get() { config.window } else { context.get() / 2 };

    let line = tokens(&infill.prompt)?;
    let (before, after) = (window / 4 * 3, (window / 4).saturating_sub(2 + line.len()));
    let prefix = [&[marks.prefix], last(&ending(&infill.prefix, before)?, before), &line].concat();
    let suffix = tokens(&infill.suffix[..infill.suffix.floor_char_boundary(after * BYTES_FOR_A_TOKEN)])?;
    let suffix = [&[marks.suffix], &suffix[..after.min(suffix.len())]].concat();
    let own = if config.suffix_first { [suffix, prefix] } else { [prefix, suffix] };
    let own: Vec<_> = vocabulary.frame().0.into_iter().chain(own.concat()).chain([marks.middle]).collect();

    let room = context.get().saturating_sub(window.max(own.len() + 1) + config.reserve);
    let heading = |mark: Token, name: &str| Ok::<_, Error>([vec![mark], ending(&format!("{name}\n"), room)?].concat());
    // From the end, since only that is kept.
    let (mut others, mut length) = (Vec::from_iter(marks.file.map(|mark| heading(mark, "filename")).transpose()?), 0);
    for (name, text) in infill.extra.iter().rev() {
        let head = marks.file.map_or_else(|| tokens(SNIPPET), |mark| heading(mark, name))?;
        others.push([head, ending(text, room)?].concat());
        length += others[others.len() - 1].len();
        if length >= room {
            break;
        }
    }
    others.extend(marks.repository.map(|mark| heading(mark, "myproject")).transpose()?);
    others.reverse();
    Ok([last(&others.concat(), room), &own].concat())
}

fn last(tokens: &[Token], count: usize) -> &[Token] {
    &tokens[tokens.len().saturating_sub(count)..]
}
