//! One type for each unit, with only the arithmetic that makes sense.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign};

use serde::{Deserialize, Serialize};

/// An entry of the model's vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Token(pub i32);

/// A length in tokens. Each row of a picture's embeddings counts as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TokenCount(pub u32);

/// A place in a sequence, as the rotary embedding sees it. With M-RoPE a picture takes fewer positions than tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(pub i32);

/// A size in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Bytes(pub u64);

impl TokenCount {
    /// The count of `length` items, saturating.
    pub fn of(length: usize) -> Self {
        Self(u32::try_from(length).unwrap_or(u32::MAX))
    }

    /// The count as an index or a slice length.
    pub const fn get(self) -> usize {
        self.0 as usize
    }
}

impl Bytes {
    /// `count` mebibytes, saturating.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// The size of `length` bytes.
    pub const fn of(length: usize) -> Self {
        Self(length as u64)
    }

    /// The size as a slice length.
    pub const fn get(self) -> usize {
        self.0 as usize
    }

    /// The size in mebibytes, rounded up.
    pub const fn as_mib(self) -> u64 {
        self.0.div_ceil(1 << 20)
    }

    /// What is left after `other`, or nothing.
    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

macro_rules! additive {
    ($unit:ident) => {
        impl Add for $unit {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        impl AddAssign for $unit {
            fn add_assign(&mut self, other: Self) {
                *self = *self + other;
            }
        }

        impl Sum for $unit {
            fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
                items.fold(Self(0), Add::add)
            }
        }
    };
}
additive!(TokenCount);
additive!(Bytes);

impl Add<TokenCount> for Position {
    type Output = Self;
    fn add(self, text: TokenCount) -> Self {
        Self(self.0.saturating_add_unsigned(text.0))
    }
}

impl fmt::Display for TokenCount {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} MiB", self.as_mib())
    }
}
