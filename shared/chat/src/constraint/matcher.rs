//! Follows a reply through a grammar, and says which tokens may come next.

use sublet_domain::{Error, Token};

use super::gbnf::{Grammar, Place};
use super::parser::Parser;
use super::shape::{Shape, Shapes};

/// A place in a grammar.
pub enum Matcher {
    /// One that was made from schemas.
    Lark(Box<Parser>, Option<Audit>),
    /// A request's own.
    Gbnf(Box<Grammar>, Place),
}

/// Holds a whole text to the far bounds of its schema, which the grammar leaves out.
pub struct Audit {
    shapes: Shapes,
    shape: Shape,
    text: Vec<u8>,
}

impl Audit {
    pub(super) fn new(shapes: Shapes, shape: Shape) -> Option<Self> {
        shapes.has_far_bounds().then(|| Self { shapes, shape, text: Vec::new() })
    }
}

impl Matcher {
    /// Whether `text` may come next. It is the spelling of `token`, if there is one.
    pub fn allows(&mut self, token: Option<Token>, text: &[u8]) -> bool {
        match self {
            Self::Lark(lark, _) => lark.allows(token, text),
            Self::Gbnf(grammar, place) => after(grammar, *place, token, text).is_some(),
        }
    }

    /// Tokens among which are all that may come next, if that is quicker than asking about each.
    pub fn contenders(&mut self) -> Option<Vec<Token>> {
        if let Self::Lark(lark, _) = self { Some(lark.contenders()) } else { None }
    }

    /// The same, where blanks may come first, and a text may also begin with one of `bytes`.
    pub fn contenders_after_blanks(&mut self, bytes: impl Iterator<Item = u8>) -> Option<Vec<Token>> {
        if let Self::Lark(lark, _) = self { Some(lark.contenders_after_blanks(bytes)) } else { None }
    }

    /// Goes on with `text`, if that is allowed.
    pub fn push(&mut self, token: Option<Token>, text: &[u8]) -> bool {
        match self {
            Self::Lark(lark, audit) => {
                audit.iter_mut().for_each(|audit| audit.text.extend_from_slice(text));
                lark.push(token, text)
            }
            Self::Gbnf(grammar, place) => {
                let Some(next) = after(grammar, *place, token, text).filter(|_| !grammar.is_exhausted()) else {
                    return false;
                };
                *place = next;
                grammar.renew();
                true
            }
        }
    }

    /// Whether the text so far is a whole sentence.
    pub fn is_complete(&mut self) -> bool {
        match self {
            Self::Lark(lark, _) => lark.is_complete(),
            Self::Gbnf(grammar, place) => grammar.is_complete(*place),
        }
    }

    /// Fails if the text, which is whole, breaks a bound that its grammar leaves out.
    pub fn finish(&self) -> Result<(), Error> {
        let Self::Lark(_, Some(Audit { shapes, shape, text })) = self else { return Ok(()) };
        if serde_json::from_slice(text).is_ok_and(|value| !shapes.contains(*shape, &value)) {
            let cause =
                "the reply breaks a `maxLength`, `maxItems` or a number's bound that is too large for a grammar";
            return Err(Error::Invalid(format!("response_format: {cause}")));
        }
        Ok(())
    }

    /// Goes back to the empty text.
    pub fn restart(&mut self) {
        match self {
            Self::Lark(lark, _) => lark.restart(),
            Self::Gbnf(grammar, place) => *place = grammar.start(),
        }
    }

    /// Fails if the grammar cannot be followed any further, after which its answers mean nothing.
    pub fn check(&self) -> Result<(), Error> {
        let fault = match self {
            Self::Lark(lark, _) => {
                lark.fault().map(|cause| format!("the schema cannot be followed any further in this reply: {cause}"))
            }
            Self::Gbnf(grammar, _) => grammar
                .is_exhausted()
                .then(|| "the grammar is too ambiguous: it reads the reply in too many ways".into()),
        };
        fault.map_or(Ok(()), |fault| Err(Error::Invalid(fault)))
    }
}

fn after(grammar: &mut Grammar, place: Place, token: Option<Token>, text: &[u8]) -> Option<Place> {
    match token {
        Some(token) => grammar.after_token(place, token, text),
        None => grammar.after_text(place, text),
    }
}
