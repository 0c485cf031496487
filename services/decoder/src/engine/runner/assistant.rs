//! Drafting with Gemma's assistant: a head that attends to the model's own cache, and so has nothing to catch up on.

use sublet_domain::{Error, Token};
use sublet_llama::{Batch, Row, Wanted};

use super::head::Head;
use crate::engine::conversation::Conversation;
use crate::engine::fault::internal;
use crate::lessor::Lessor;
use crate::sequences::Sequences;

pub struct Assistant {
    head: Sequences,
    /// For each slot, the hidden state of the last cell that the model has read. A reply always reads one first.
    hidden: Vec<Vec<f32>>,
    batch: Batch,
}

impl Assistant {
    pub fn new(head: Sequences, slots: usize) -> Self {
        let hidden = vec![vec![0.0; head.context().model().output_width()]; slots];
        Self { head, hidden, batch: Batch::default() }
    }
}

impl Head for Assistant {
    /// It was trained to make every guess of a round at the position of the first.
    fn draft(
        &mut self,
        lessor: &mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<Token>>, Error> {
        let mut drafts = vec![Vec::with_capacity(depth); conversations.len()];
        let mut hidden: Vec<f32> = conversations.iter().flat_map(|it| &self.hidden[it.slot]).copied().collect();
        for _ in 0..depth {
            self.batch.clear();
            for (conversation, draft) in conversations.iter().zip(&drafts) {
                let (_, last, position) = conversation.last();
                self.batch.push(conversation.slot, Row::Token(draft.last().copied().unwrap_or(last), position), true);
            }
            let wanted = Wanted { hidden: true, repeats: true, ..Wanted::default() };
            let outputs = self.head.run_head(lessor, &mut self.batch, &[&hidden], wanted).map_err(internal)?;
            drafts.iter_mut().enumerate().for_each(|(index, draft)| draft.push(outputs.best(index)));
            outputs.states().clone_into(&mut hidden);
        }
        Ok(drafts)
    }

    fn follow_round(&mut self, slot: usize, hidden: &[f32]) {
        let last = &mut self.hidden[slot];
        let start = hidden.len() - last.len();
        last.copy_from_slice(&hidden[start..]);
    }
}
