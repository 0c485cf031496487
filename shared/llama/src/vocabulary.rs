//! A model's tokens: from text, and back to bytes.

use std::ffi::CStr;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use sublet_domain::Token;
use sublet_llama_sys as sys;

use crate::{Error, Model};

/// A model's vocabulary. Clones share it.
#[derive(Clone)]
pub struct Vocabulary(Arc<Tables>);

/// A token that is found by its spelling before the text around it is tokenized.
#[derive(Clone, Debug)]
pub struct SpecialToken {
    /// The token.
    pub token: Token,
    /// Its spelling.
    pub text: String,
    /// Whether it is a control token, which text yields only on request, and not one that was merely added.
    pub control: bool,
    eats_space_before: bool,
    eats_space_after: bool,
}

/// The tokens of a prompt that has a gap to fill.
#[derive(Clone, Copy, Debug)]
pub struct InfillTokens {
    /// Before the text that leads up to the gap.
    pub prefix: Token,
    /// Before the text that follows it.
    pub suffix: Token,
    /// Before the reply.
    pub middle: Token,
    /// Before the project's name.
    pub repository: Option<Token>,
    /// Before a file's name.
    pub file: Option<Token>,
}

struct Tables {
    model: Arc<Model>,
    /// Every token's bytes, end to end: a grammar reads all of them for one token.
    bytes: Vec<u8>,
    starts: Vec<u32>,
    control: Vec<bool>,
    ends: Vec<Token>,
    special: Vec<SpecialToken>,
    finder: AhoCorasick,
}

impl Vocabulary {
    /// Reads the vocabulary of `model`.
    pub fn new(model: Arc<Model>) -> Self {
        // SAFETY: the model is alive, and its vocabulary lives as long.
        let raw = unsafe { sys::llama_model_get_vocab(model.as_ptr()) };
        // SAFETY: as above.
        let size = unsafe { sys::llama_vocab_n_tokens(raw) };
        let (mut bytes, mut starts, mut control) = (Vec::new(), vec![0], Vec::new());
        let (mut ends, mut special) = (Vec::new(), Vec::new());
        let mut buffer = vec![0_u8; 256];
        for id in 0..size {
            let length = loop {
                // SAFETY: the id is in range, and the buffer has the stated length.
                let length = unsafe {
                    sys::llama_token_to_piece(raw, id, buffer.as_mut_ptr().cast(), buffer.len() as i32, 0, true)
                };
                match usize::try_from(length) {
                    Ok(length) => break length,
                    Err(_) => buffer.resize(length.unsigned_abs() as usize, 0),
                }
            };
            bytes.extend_from_slice(&buffer[..length]);
            starts.push(bytes.len() as u32);

            // SAFETY: the id is in range.
            let (attributes, is_end) =
                unsafe { (sys::llama_vocab_get_attr(raw, id), sys::llama_vocab_is_eog(raw, id)) };
            let is_control = attributes & (sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN) != 0;
            control.push(is_control);
            if is_end {
                ends.push(Token(id));
            }
            if is_control || attributes & sys::LLAMA_TOKEN_ATTR_USER_DEFINED != 0 {
                // SAFETY: the id is in range, and the vocabulary owns the string.
                let text = unsafe { CStr::from_ptr(sys::llama_vocab_get_text(raw, id)) }.to_string_lossy();
                special.extend((!text.is_empty()).then(|| SpecialToken {
                    token: Token(id),
                    text: text.into_owned(),
                    control: is_control,
                    eats_space_before: attributes & sys::LLAMA_TOKEN_ATTR_LSTRIP != 0,
                    eats_space_after: attributes & sys::LLAMA_TOKEN_ATTR_RSTRIP != 0,
                }));
            }
        }
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(special.iter().map(|token| &token.text))
            .expect("a vocabulary is far below the automaton's limit of two billion states");
        Self(Arc::new(Tables { model, bytes, starts, control, ends, special, finder }))
    }

    /// The number of tokens.
    pub fn size(&self) -> usize {
        self.0.control.len()
    }

    /// Whether `token` is one of them.
    pub fn contains(&self, token: Token) -> bool {
        usize::try_from(token.0).is_ok_and(|index| index < self.size())
    }

    /// The bytes of `token`, a control token's spelling included. A token outside the vocabulary has none.
    pub fn piece(&self, token: Token) -> &[u8] {
        if !self.contains(token) {
            return &[];
        }
        let index = token.0 as usize;
        &self.0.bytes[self.0.starts[index] as usize..self.0.starts[index + 1] as usize]
    }

    /// Whether `token` structures a conversation and is no part of its text.
    pub fn is_control(&self, token: Token) -> bool {
        self.contains(token) && self.0.control[token.0 as usize]
    }

    /// Whether `token` ends a reply.
    pub fn is_end_of_generation(&self, token: Token) -> bool {
        self.0.ends.contains(&token)
    }

    /// The tokens that end a reply.
    pub fn ends_of_generation(&self) -> &[Token] {
        &self.0.ends
    }

    /// The control tokens and the added ones.
    pub fn special_tokens(&self) -> &[SpecialToken] {
        &self.0.special
    }

    fn named(&self, getter: unsafe extern "C" fn(*const sys::llama_vocab) -> sys::llama_token) -> Option<Token> {
        // SAFETY: the getters passed here only read the vocabulary, which is alive.
        Some(Token(unsafe { getter(self.as_ptr()) })).filter(|&token| self.contains(token))
    }

    /// The token that begins a sequence, if there is one.
    pub fn bos(&self) -> Option<Token> {
        self.named(sys::llama_vocab_bos)
    }

    /// The token that ends a sequence, if there is one.
    pub fn eos(&self) -> Option<Token> {
        self.named(sys::llama_vocab_eos)
    }

    /// The tokens for filling a gap, if the model has them.
    pub fn infill(&self) -> Option<InfillTokens> {
        Some(InfillTokens {
            prefix: self.named(sys::llama_vocab_fim_pre)?,
            suffix: self.named(sys::llama_vocab_fim_suf)?,
            middle: self.named(sys::llama_vocab_fim_mid)?,
            repository: self.named(sys::llama_vocab_fim_rep),
            file: self.named(sys::llama_vocab_fim_sep),
        })
    }

    /// What a reranker expects before its query, between that and the document, and at the end.
    pub fn pair_frame(&self) -> [Vec<Token>; 3] {
        let adds = |flag: unsafe extern "C" fn(*const sys::llama_vocab) -> bool| {
            // SAFETY: the getters passed here only read the vocabulary, which is alive.
            unsafe { flag(self.as_ptr()) }
        };
        let start = self.bos().filter(|_| adds(sys::llama_vocab_get_add_bos));
        let separator = self.named(sys::llama_vocab_sep);
        let end = self.eos().or(separator).filter(|_| adds(sys::llama_vocab_get_add_eos));
        let separator = separator.filter(|_| adds(sys::llama_vocab_get_add_sep));
        [Vec::from_iter(start), end.into_iter().chain(separator).collect(), Vec::from_iter(end)]
    }

    /// What the model expects before a prompt, and after it.
    pub fn frame(&self) -> (Option<Token>, Option<Token>) {
        let raw = self.as_ptr();
        // SAFETY: the vocabulary is alive.
        let (kind, before, after, separator) = unsafe {
            let kind = sys::llama_vocab_type(raw);
            (kind, sys::llama_vocab_get_add_bos(raw), sys::llama_vocab_get_add_eos(raw), sys::llama_vocab_sep(raw))
        };
        if kind == sys::LLAMA_VOCAB_TYPE_WPM {
            return (self.bos(), Some(Token(separator)).filter(|&token| self.contains(token)));
        }
        (self.bos().filter(|_| before), self.eos().filter(|_| after))
    }

    /// The tokens that the model's makers say must never be generated.
    pub fn suppressed(&self) -> Vec<Token> {
        let mut count = 0;
        // SAFETY: the vocabulary is alive, and owns the `count` tokens that it points to.
        unsafe {
            let tokens = sys::llama_vocab_get_suppress_tokens(self.as_ptr(), &mut count);
            (0..count as usize).map(|index| Token(*tokens.add(index))).collect()
        }
    }

    /// The tokens of `text`, with no frame. Control tokens count as such only with `parse_control`.
    pub fn tokenize(&self, text: &str, parse_control: bool) -> Result<Vec<Token>, Error> {
        let mut tokens = Vec::new();
        self.tokenize_with(text, parse_control, &mut tokens, |plain, tokens| self.tokenize_plain(plain, tokens))?;
        Ok(tokens)
    }

    /// Appends the special tokens that `text` spells, and has `plain` append each stretch between them.
    ///
    /// llama.cpp can find them too, but in time that grows with the square of their number.
    pub fn tokenize_with(
        &self,
        text: &str,
        parse_control: bool,
        tokens: &mut Vec<Token>,
        mut plain: impl FnMut(&str, &mut Vec<Token>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let is_space = |character: char| character.is_ascii_whitespace() || character == '\x0b';
        let (mut from, mut eat_space) = (0, false);
        let found = self.0.finder.find_iter(text).map(|found| (found.range(), &self.0.special[found.pattern()]));
        for next in found.filter(|(_, special)| parse_control || !special.control).map(Some).chain([None]) {
            let mut stretch = &text[from..next.as_ref().map_or(text.len(), |(range, _)| range.start)];
            if eat_space {
                stretch = stretch.trim_start_matches(is_space);
            }
            if next.as_ref().is_some_and(|(_, special)| special.eats_space_before) {
                stretch = stretch.trim_end_matches(is_space);
            }
            if !stretch.is_empty() {
                plain(stretch, tokens)?;
            }
            if let Some((range, special)) = next {
                tokens.push(special.token);
                (from, eat_space) = (range.end, special.eats_space_after);
            }
        }
        Ok(())
    }

    /// Appends the tokens of `text`, in which control tokens stay text.
    pub fn tokenize_plain(&self, text: &str, tokens: &mut Vec<Token>) -> Result<(), Error> {
        // A longer text would hold more tokens than any context, so its end does not matter.
        let length = text.floor_char_boundary(i32::MAX as usize / 4);
        let (before, mut room) = (tokens.len(), length + 1);
        loop {
            tokens.resize(before + room, Token(0));
            // SAFETY: text and buffer have the stated lengths, and `Token` is a transparent `i32`.
            let count = unsafe {
                let buffer = tokens[before..].as_mut_ptr().cast();
                sys::sublet_tokenize(self.as_ptr().cast(), text.as_ptr().cast(), length as i32, buffer, room as i32)
            };
            tokens.truncate(before + count.max(0) as usize);
            match count {
                i32::MIN => return Err(Error::shim("the text cannot be tokenized")),
                0.. => return Ok(()),
                _ => room = count.unsigned_abs() as usize,
            }
        }
    }

    /// The model that it belongs to.
    pub fn model(&self) -> &Arc<Model> {
        &self.0.model
    }

    pub(crate) fn as_ptr(&self) -> *const sys::llama_vocab {
        // SAFETY: the model is alive.
        unsafe { sys::llama_model_get_vocab(self.0.model.as_ptr()) }
    }
}
