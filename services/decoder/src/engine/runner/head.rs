//! What the stock runner asks of a head, which drafts from the model's hidden states.

use sublet_domain::{Bytes, Error, Token};
use sublet_ggml::HostCopy;
use sublet_scheduler::{Content, CopyId, Move};

use crate::engine::conversation::Conversation;
use crate::lessor::Lessor;

pub trait Head {
    /// Guesses the `depth` tokens that follow each conversation's last. With a depth of zero it only keeps up.
    fn draft(
        &mut self,
        lessor: &mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<Token>>, Error>;

    /// The model has read the chunk of a prompt that has these hidden states.
    fn follow_prompt(&mut self, _: &mut Lessor, conversation: Conversation<'_>, hidden: &[f32]) -> Result<(), Error> {
        self.follow_round(conversation.slot, hidden);
        Ok(())
    }

    /// A round has kept the cells that have these hidden states.
    fn follow_round(&mut self, slot: usize, hidden: &[f32]);

    /// Does to its own cache what has been done to the model's.
    fn apply(&mut self, _: Move) -> sublet_llama::Result<()> {
        Ok(())
    }

    /// Its parts of a copy.
    fn export(&self, _: CopyId) -> Vec<HostCopy> {
        Vec::new()
    }

    fn import(&mut self, _: CopyId, _: Content, _parts: &[HostCopy]) -> sublet_llama::Result<()> {
        Ok(())
    }

    /// What a copy of a slot's cache would take.
    fn size(&self, _slot: usize) -> Bytes {
        Bytes(0)
    }
}
