//! The sublet.v1 protocol and its conversions to domain types.
