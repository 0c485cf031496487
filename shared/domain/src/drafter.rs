//! What can guess the tokens that the model then verifies.

use std::str::FromStr;

use crate::Error;

/// A kind of drafter. A server has at most one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DrafterKind {
    /// A head that reads the model's hidden states: its MTP head, or Gemma's assistant.
    Head,
    /// A smaller model with the same vocabulary.
    Model,
    /// What followed the same tokens earlier in the conversation.
    Ngram,
}

impl DrafterKind {
    /// Every kind, in the order of its number.
    pub const ALL: [Self; 3] = [Self::Head, Self::Model, Self::Ngram];

    /// llama.cpp's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Head => "draft-mtp",
            Self::Model => "draft-simple",
            Self::Ngram => "ngram-simple",
        }
    }

    /// The kinds that `names` lists. `none` takes back those before it.
    pub fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Vec<Self>, Error> {
        let mut kinds = Vec::new();
        for name in names.into_iter().map(str::trim) {
            if name == "none" { kinds.clear() } else { kinds.push(name.parse()?) }
        }
        kinds.sort();
        kinds.dedup();
        Ok(kinds)
    }
}

impl FromStr for DrafterKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = match name {
            "mtp" => Some(Self::Head),
            "ngram-mod" | "ngram-map-k" | "ngram-map-k4v" | "ngram-cache" => Some(Self::Ngram),
            _ => Self::ALL.into_iter().find(|kind| kind.name() == name),
        };
        found.ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("Sublet does not have the drafter {name:.40}; it has {known} and none"))
        })
    }
}
