//! The stock runner: llama.cpp's own graph, and its one run of cells for all slots.

use std::ops::Range;

use sublet_domain::{Error, Position, Token, TokenCount};
use sublet_ggml::HostCopy;
use sublet_llama::{Batch, Row, Wanted};
use sublet_scheduler::{Content, CopyId, Layout, Move, SlotSize};

use super::head::Head;
use super::interface::{Abilities, Runner, Yield, misfit};
use super::outputs::Outputs;
use crate::engine::conversation::Conversation;
use crate::engine::fault::internal;
use crate::lessor::Lessor;
use crate::sequences::Sequences;

pub struct Stock {
    target: Sequences,
    head: Option<Box<dyn Head>>,
    batch: Batch,
    round: Round,
}

/// What the last round ran.
#[derive(Default)]
struct Round {
    /// Its slots, with the position of their first rows.
    slots: Vec<(usize, Position)>,
    /// The rows of each.
    rows: usize,
    /// The hidden state of every row, if a head wants them.
    hidden: Vec<f32>,
}

impl Stock {
    pub fn new(target: Sequences, head: Option<Box<dyn Head>>) -> Self {
        Self { target, head, batch: Batch::default(), round: Round::default() }
    }
}

impl Runner for Stock {
    fn abilities(&self) -> Abilities {
        let context = self.target.context();
        Abilities {
            layout: Layout::Unified { reversible: !context.model().is_irreversible() },
            mixes_rows: context.mixes_rows(),
            mixes_any_slots: context.mixes_any_sequences(),
            is_causal: context.is_causal(),
            has_head: self.head.is_some(),
        }
    }

    fn size(&self, slot: usize) -> SlotSize {
        let sequence = self.head.as_ref().map(|head| head.size(slot)).unwrap_or_default();
        self.target.size(slot) + SlotSize { sequence, ..SlotSize::default() }
    }

    fn apply(&mut self, _: &mut Lessor, moves: &[Move]) -> sublet_llama::Result<()> {
        moves.iter().try_for_each(|&next| {
            self.target.apply(next)?;
            self.head.iter_mut().try_for_each(|head| head.apply(next))
        })
    }

    /// The model's part, and then the head's.
    fn export(&self, copy: CopyId) -> Vec<HostCopy> {
        self.target.export(copy).into_iter().chain(self.head.iter().flat_map(|head| head.export(copy))).collect()
    }

    fn import(&mut self, copy: CopyId, content: Content, parts: Vec<HostCopy>) -> sublet_llama::Result<()> {
        let (own, heads) = parts.split_first().ok_or_else(misfit)?;
        self.target.import(copy, content, own.clone());
        self.head.iter_mut().try_for_each(|head| head.import(copy, content, heads))
    }

    fn read<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
        conversation: Conversation<'_>,
        cells: Range<usize>,
        wants: Yield,
    ) -> Result<Outputs<'a>, Error> {
        let (Conversation { slot, sequence, .. }, embeddings) = (conversation, wants == Yield::States);
        self.batch.clear();
        self.batch.adapt(sequence.adapters());
        for cell in cells.clone() {
            self.batch.push(slot, conversation.row(cell)?, wants == Yield::Logits && cell + 1 == cells.end);
        }
        let grid = sequence.grids_from(cells.start).first().filter(|placed| placed.cells.contains(&cells.start));
        let bidirectional = grid.is_some_and(|placed| placed.grid.bidirectional);
        let head = self.head.as_mut().filter(|_| !embeddings);
        let wanted = Wanted { lingers: true, hidden: head.is_some(), embeddings, bidirectional, repeats: false };
        let outputs = self.target.run(lessor, &mut self.batch, wanted).map_err(internal)?;
        head.map_or(Ok(()), |head| head.follow_prompt(lessor, conversation, outputs.states()))?;
        Ok(Outputs::Stock(outputs))
    }

    fn verify<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
        conversations: &[Conversation<'_>],
        rows: &[Row<'_>],
    ) -> sublet_llama::Result<Outputs<'a>> {
        self.round.rows = rows.len() / conversations.len();
        self.round.slots.clear();
        self.batch.clear();
        self.batch.adapt(conversations[0].sequence.adapters());
        for (conversation, rows) in conversations.iter().zip(rows.chunks(self.round.rows)) {
            self.round.slots.push((conversation.slot, conversation.last().2));
            rows.iter().for_each(|&row| self.batch.push(conversation.slot, row, true));
        }
        let wanted = Wanted { hidden: self.head.is_some(), repeats: true, ..Wanted::default() };
        let outputs = self.target.run(lessor, &mut self.batch, wanted)?;
        outputs.states().clone_into(&mut self.round.hidden);
        Ok(Outputs::Stock(outputs))
    }

    fn settle(&mut self) {
        self.target.settle();
    }

    fn keep(&mut self, _: &mut Lessor, slot: usize, kept: usize) -> sublet_llama::Result<()> {
        let Round { slots, rows, hidden } = &self.round;
        let index = slots.iter().position(|it| it.0 == slot).expect("the slot was in the last round");
        if let Some(head) = &mut self.head {
            let width = hidden.len() / (slots.len() * rows);
            head.follow_round(slot, &hidden[index * rows * width..][..kept * width]);
        }
        if kept < *rows { self.target.cut(slot, slots[index].1 + TokenCount::of(kept)) } else { Ok(()) }
    }

    fn draft(
        &mut self,
        lessor: &mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<Token>>, Error> {
        self.head.as_mut().expect("only a runner with a head drafts").draft(lessor, conversations, depth)
    }
}
