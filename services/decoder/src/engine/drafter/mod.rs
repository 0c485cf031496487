//! The drafters that stand beside either runner, and the choice among all. A wrong guess costs time and nothing else.

mod allowance;
mod choice;
mod depth;
mod model;
mod ngram;
mod records;
mod turn;

pub use choice::Chooser;
pub use depth::{MOST_BEHIND, Round};
pub use model::{DraftModel, Limits};
pub use ngram::Ngram;
pub use records::Records;
pub use turn::Turn;
