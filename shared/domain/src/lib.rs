//! Requests, events, units and errors, with no I/O.

mod chat;
mod drafter;
mod error;
mod media;
mod model;
mod reply;
mod request;
mod sampling;
mod units;

pub use chat::*;
pub use drafter::*;
pub use error::*;
pub use media::*;
pub use model::*;
pub use reply::*;
pub use request::*;
pub use sampling::*;
pub use units::*;
