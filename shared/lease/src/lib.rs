//! The lease as a pure state machine.
