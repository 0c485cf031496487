//! The encoder service: pictures in, embeddings out.
