//! What the engine asks of a runner.

use std::ops::Range;
use std::time::{Duration, Instant};

use sublet_domain::{Error, Token, TokenCount};
use sublet_ggml::HostCopy;
use sublet_llama::Row;
use sublet_scheduler::{Content, CopyId, Layout, Move, Page, SlotSize};

use super::outputs::Outputs;
use crate::engine::conversation::Conversation;
use crate::engine::fault::internal;
use crate::lessor::Lessor;

/// What a runner can do.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub layout: Layout,
    /// Whether tokens and a picture's rows may share a pass.
    pub mixes_rows: bool,
    /// Whether any slots may share a round, and not only neighbours.
    pub mixes_any_slots: bool,
    /// Whether a prompt can be read in several passes, and replied to.
    pub is_causal: bool,
    pub has_head: bool,
}

/// What a pass over a prompt gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Yield {
    Nothing,
    /// Those of the last row.
    Logits,
    /// Every row's final state. The conversation will not go on.
    States,
}

/// A round in which the runner's own head has drafted.
pub struct Drafted<'a> {
    /// Of each conversation.
    pub drafts: Vec<Vec<Token>>,
    /// How much of the round's time went to them.
    pub drafting: Duration,
    pub outputs: Outputs<'a>,
}

/// The rows that a round has of each conversation: its last token, and as many as the longest draft.
pub fn round_rows(drafts: &[Vec<Token>]) -> usize {
    1 + drafts.iter().map(Vec::len).max().unwrap_or(0)
}

/// One pass over each conversation's last token and its draft.
pub fn verify<'a>(
    runner: &'a mut (impl Runner + ?Sized),
    lessor: &'a mut Lessor,
    conversations: &[Conversation<'_>],
    drafts: &[Vec<Token>],
) -> Result<Outputs<'a>, Error> {
    let mut rows = Vec::new();
    for (conversation, draft) in conversations.iter().zip(drafts) {
        let (_, last, position) = conversation.last();
        // A recurrent model needs equally many rows of each slot, so a short draft is filled up.
        let tokens = [last].into_iter().chain(draft.iter().copied()).cycle().take(round_rows(drafts));
        rows.extend(tokens.enumerate().map(|(index, token)| Row::Token(token, position + TokenCount::of(index))));
    }
    runner.verify(lessor, conversations, &rows).map_err(internal)
}

/// A round in two steps.
pub fn draft_then_verify<'a>(
    runner: &'a mut (impl Runner + ?Sized),
    lessor: &'a mut Lessor,
    conversations: &[Conversation<'_>],
    depth: usize,
) -> Result<Drafted<'a>, Error> {
    let (began, drafts) = (Instant::now(), runner.draft(lessor, conversations, depth)?);
    Ok(Drafted { drafting: began.elapsed(), outputs: verify(runner, lessor, conversations, &drafts)?, drafts })
}

/// For parts that do not fit the runner.
pub fn misfit() -> sublet_llama::Error {
    sublet_llama::Error::new("cannot use a stored conversation", "it is not laid out as this model's cache is")
}

/// Outputs may lie in the arena, so they hold the lessor: no other tenant can run until they are dropped.
pub trait Runner {
    fn abilities(&self) -> Abilities;

    /// What copies of a slot would take now.
    fn size(&self, slot: usize) -> SlotSize;

    /// Makes those of the moves that belong to its layout.
    fn apply(&mut self, lessor: &mut Lessor, moves: &[Move]) -> sublet_llama::Result<()>;

    /// The bytes of a copy, in parts that only this runner understands.
    fn export(&self, copy: CopyId) -> Vec<HostCopy>;

    /// Takes in a copy that a runner of the same model and settings has exported.
    fn import(&mut self, copy: CopyId, content: Content, parts: Vec<HostCopy>) -> sublet_llama::Result<()>;

    /// Copies of pages that are on the device.
    fn export_pages(&mut self, _: &mut Lessor, _pages: &[Page]) -> sublet_llama::Result<Vec<HostCopy>> {
        Ok(Vec::new())
    }

    /// One pass over `cells` of a prompt. Its head follows.
    fn read<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
        conversation: Conversation<'_>,
        cells: Range<usize>,
        wanted: Yield,
    ) -> Result<Outputs<'a>, Error>;

    /// Waits for a pass that yields nothing, which may run on while the next is prepared. No other tenant may begin before.
    fn settle(&mut self) {}

    /// One pass over equally many `rows` of each conversation, from its last cell on. Each row is an output.
    fn verify<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
        conversations: &[Conversation<'_>],
        rows: &[Row<'_>],
    ) -> sublet_llama::Result<Outputs<'a>>;

    /// Of a slot's rows in that pass, only the first `rows` count.
    fn keep(&mut self, lessor: &mut Lessor, slot: usize, rows: usize) -> sublet_llama::Result<()>;

    /// Its head's `depth` guesses for each conversation. With a depth of zero the head only keeps up.
    fn draft(
        &mut self,
        lessor: &mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<Token>>, Error>;

    /// Its head's guesses, and the pass that verifies them.
    fn round<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Drafted<'a>, Error> {
        draft_then_verify(self, lessor, conversations, depth)
    }

    /// A lease is about to overwrite these pages, which must be as they were when it next uses them.
    fn set_aside(&mut self, _: &mut Lessor, _live: &[Page]) -> sublet_llama::Result<()> {
        Ok(())
    }
}
