//! The decoder service: the language model, its drafters and the arena.
