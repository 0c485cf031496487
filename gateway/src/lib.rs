//! HTTP dialects and the public gRPC service.
