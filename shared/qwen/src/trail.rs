//! The last few cells of each state. Qwen4 hashes a token with those before it, and rotates a pool's key by its first cell.

use sublet_domain::Token;
use sublet_ggml::{Backend, Result, Row, Store, Stored, Type};

use crate::ngrams::Content;

/// One cell. All zeros stand for none, so a state that is reset has an empty trail.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    pub content: Content,
    /// In time, height and width.
    pub place: [i32; 3],
}

const WORDS: usize = 4;

impl Mark {
    pub fn of(row: &Row<'_>) -> Self {
        match *row {
            Row::Token(token, position) => Self { content: Content::Token(token), place: [position.0; 3] },
            Row::Embedding(_, place) => Self { content: Content::Image, place: place.map(|position| position.0) },
        }
    }

    fn words(self) -> [i32; WORDS] {
        let content = match self.content {
            Content::Nothing => 0,
            Content::Token(token) => token.0 + 1,
            Content::Image => -1,
        };
        [content, self.place[0], self.place[1], self.place[2]]
    }

    fn from_words([content, place @ ..]: [i32; WORDS]) -> Self {
        let content = match content {
            0 => Content::Nothing,
            1.. => Content::Token(Token(content - 1)),
            _ => Content::Image,
        };
        Self { content, place }
    }
}

/// They lie in host memory, a row for each row of states, and are saved and restored with those.
pub(crate) struct Trails(pub Stored);

impl Trails {
    pub fn new(backend: Backend, length: usize, rows: usize) -> Result<Self> {
        let store = Store::new(backend.host());
        let words = store.add(Type::I32, &[WORDS * length, rows]);
        store.allocate()?;
        words.zero(0..words.bytes());
        Ok(Self(words))
    }

    /// The oldest first.
    pub fn read(&self, row: usize) -> Vec<Mark> {
        let mut words = vec![[0; WORDS]; self.0.shape()[0] / WORDS];
        self.0.read(row * self.0.strides()[1], bytemuck::cast_slice_mut(&mut words));
        words.into_iter().map(Mark::from_words).collect()
    }

    /// Keeps the last of `marks`.
    pub fn write(&self, row: usize, marks: &[Mark]) {
        let words: Vec<_> = marks[marks.len() - self.0.shape()[0] / WORDS..].iter().map(|mark| mark.words()).collect();
        self.0.write(row * self.0.strides()[1], bytemuck::cast_slice(&words));
    }
}
