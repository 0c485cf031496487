//! A set of tokens that is quick to add to and to go through.

use sublet_domain::Token;

pub(super) struct TokenSet {
    tokens: Vec<Token>,
    bits: Vec<u64>,
}

impl TokenSet {
    /// It leaves out tokens that a vocabulary of this size cannot have.
    pub fn new(size: usize) -> Self {
        Self { tokens: Vec::new(), bits: vec![0; size.div_ceil(64)] }
    }

    pub fn insert(&mut self, token: Token) {
        let id = token.0.cast_unsigned() as usize;
        if let Some(word) = self.bits.get_mut(id / 64).filter(|word| **word & 1 << (id % 64) == 0) {
            *word |= 1 << (id % 64);
            self.tokens.push(token);
        }
    }

    /// In the order of their arrival.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }
}
