//! Drafting with Gemma's assistant: a head that attends to the model's own cache, and so has nothing to catch up on.

use sublet_domain::{DrafterKind, Error, Token};
use sublet_llama::{Batch, Context, Row, Wanted};

use super::Drafter;
use crate::engine::internal;
use crate::engine::task::Task;
use crate::lessor::{Lessor, Tenant};

pub struct Assistant {
    context: Context,
    /// For each slot, the hidden state of the last cell that the model has read. A reply always reads one first.
    hidden: Vec<Vec<f32>>,
    batch: Batch,
}

impl Assistant {
    pub fn new(context: Context, slots: usize) -> Self {
        let hidden = vec![vec![0.0; context.model().output_width()]; slots];
        Self { context, hidden, batch: Batch::default() }
    }
}

impl Drafter for Assistant {
    fn kind(&self) -> DrafterKind {
        DrafterKind::Head
    }

    /// It was trained to make every guess of a round at the position of the first.
    fn draft(&mut self, lessor: &mut Lessor, tasks: &[(usize, &Task)], depth: usize) -> Result<Vec<Vec<Token>>, Error> {
        let mut drafts = vec![Vec::with_capacity(depth); tasks.len()];
        let mut hidden: Vec<f32> = tasks.iter().flat_map(|(slot, _)| &self.hidden[*slot]).copied().collect();
        for _ in 0..depth {
            self.batch.clear();
            for (&(slot, task), draft) in tasks.iter().zip(&drafts) {
                let last = task.sequence.len() - 1;
                let token = draft.last().copied().unwrap_or(task.sequence.tokens()[last]);
                self.batch.push(slot, Row::Token(token, task.sequence.position(last)), true);
            }
            lessor.use_for(Tenant::Drafter);
            let wanted = Wanted { shortlist: 1, hidden: true, repeats: true, ..Wanted::default() };
            let outputs = self.context.run_head(&mut self.batch, &[&hidden], wanted).map_err(internal)?;
            drafts.iter_mut().enumerate().for_each(|(index, draft)| draft.push(outputs.best(index)));
            outputs.states().clone_into(&mut hidden);
        }
        Ok(drafts)
    }

    fn follow_prompt(&mut self, _: &mut Lessor, slot: usize, _: &Task, _: usize, hidden: &[f32]) -> Result<(), Error> {
        self.follow_round(slot, hidden);
        Ok(())
    }

    fn follow_round(&mut self, slot: usize, hidden: &[f32]) {
        let last = &mut self.hidden[slot];
        let start = hidden.len() - last.len();
        last.copy_from_slice(&hidden[start..]);
    }
}
