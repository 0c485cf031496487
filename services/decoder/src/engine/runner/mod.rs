//! The two runners behind one interface. Each is a model with its cache, and with its head if that drafts.

mod assistant;
mod head;
mod interface;
mod mtp;
mod outputs;
mod own;
mod step_time;
mod stock;

pub use assistant::Assistant;
pub use head::Head;
pub use interface::{Abilities, Drafted, Runner, Yield, round_rows, verify};
pub use mtp::Mtp;
pub use outputs::Outputs;
pub use own::Own;
pub use stock::Stock;
