//! The hidden state that each sequence keeps for its next pass. The MTP head reads a token with the state before it.

use sublet_ggml::{Stored, Tensor};

use super::Ops;

impl<'g> Ops<'g> {
    fn kept_states(&self) -> &'g Stored {
        self.setting.cache.hidden.as_ref().expect("a runner with a head keeps hidden states")
    }

    /// The head's own state follows in each row.
    fn hidden_columns(&self) -> Tensor<'g> {
        self.stored(self.kept_states()).narrow(0, 0, self.setting.sizes.residual())
    }

    /// Each sequence's state from before this pass, `[residual, sequences]`.
    pub fn kept_hidden(&self) -> Tensor<'g> {
        self.hidden_columns().rows(self.inputs.from).beside(self.kept_states())
    }

    /// For each row of `hidden`, the state one token earlier.
    pub fn hidden_before(&self, hidden: Tensor<'g>) -> Tensor<'g> {
        let (width, tokens, sequences) = (hidden.shape()[0], self.shape.tokens, self.shape.sequences);
        if tokens == 1 {
            return self.kept_hidden();
        }
        let earlier = hidden.reshape(&[width, tokens, sequences]).narrow(1, 0, tokens - 1);
        self.kept_hidden().reshape(&[width, 1, sequences]).concat(earlier, 1).reshape(&[width, tokens * sequences])
    }

    /// Keeps the states of the tokens that leave one behind. What reads the earlier ones must have been scheduled.
    pub fn keep_hidden(&self, hidden: Tensor<'g>) {
        let count = self.shape.sequences * self.shape.snapshots();
        let last = hidden.narrow(1, self.shape.rows() - count, count);
        self.hidden_columns().set_rows(self.inputs.to_in_order, last).schedule();
    }
}
