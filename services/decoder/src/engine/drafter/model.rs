//! Drafting with a smaller model. It reads the conversation's tokens, and passes over the rows of pictures.

use std::ops::Range;

use sublet_domain::{Bytes, DrafterKind, Error, Position, Token, TokenCount};
use sublet_llama::{Batch, Context, Extent, Row, Wanted};

use super::{Drafter, MOST_BEHIND, Saved};
use crate::engine::internal;
use crate::engine::sequence::Sequence;
use crate::engine::task::Task;
use crate::lessor::{Lessor, Tenant};

pub struct DraftModel {
    context: Context,
    /// For each slot, the cells of its sequence that have been read.
    written: Vec<usize>,
    /// The two vocabularies may differ in their padding. Tokens from here on count as the first.
    shared_tokens: usize,
    max_rows: usize,
    deepest: usize,
    batch: Batch,
}

fn position(sequence: &Sequence, cell: usize) -> Position {
    Position(0) + TokenCount::of(sequence.tokens_before(cell))
}

impl DraftModel {
    pub fn new(context: Context, target_vocabulary: usize, slots: usize, max_rows: usize, deepest: usize) -> Self {
        let shared_tokens = target_vocabulary.min(context.model().vocabulary_size());
        Self { context, written: vec![0; slots], shared_tokens, max_rows, deepest, batch: Batch::default() }
    }

    fn shared(&self, token: Token) -> Token {
        if (token.0 as usize) < self.shared_tokens { token } else { Token(0) }
    }

    /// Runs the batch, and gives the likeliest token of each of its `outputs`.
    fn run(&mut self, lessor: &mut Lessor, outputs: usize, repeats: bool) -> Result<Vec<Token>, Error> {
        lessor.use_for(Tenant::Drafter);
        let wanted = Wanted { shortlist: 1, repeats, ..Wanted::default() };
        let results = self.context.run(&mut self.batch, wanted).map_err(internal)?;
        let best: Vec<_> = (0..outputs).map(|index| results.best(index)).collect();
        Ok(best.into_iter().map(|token| self.shared(token)).collect())
    }

    /// Reads a slot's next `cells` in one pass. With `guess`, the last is a token, and it gives the one after.
    fn read(
        &mut self,
        lessor: &mut Lessor,
        slot: usize,
        sequence: &Sequence,
        cells: Range<usize>,
        guess: bool,
    ) -> Result<Vec<Token>, Error> {
        let tokens: Vec<_> = sequence.tokens()[cells.clone()].iter().filter(|token| token.0 >= 0).collect();
        let start = position(sequence, cells.start);
        self.written[slot] = cells.end;
        self.batch.clear();
        for (index, &&token) in tokens.iter().enumerate() {
            let row = Row::Token(self.shared(token), start + TokenCount::of(index));
            self.batch.push(slot, row, guess && index + 1 == tokens.len());
        }
        if tokens.is_empty() {
            return Ok(Vec::new());
        }
        self.run(lessor, guess.into(), guess && tokens.len() <= self.deepest + 1)
    }

    /// Reads one pass's worth towards the cell `end`, so that no step takes long however far behind it is.
    fn catch_up(&mut self, lessor: &mut Lessor, slot: usize, sequence: &Sequence, end: usize) -> Result<(), Error> {
        let start = self.written[slot];
        self.read(lessor, slot, sequence, start..end.min(start + self.max_rows), false).map(drop)
    }

    /// Adds guesses to drafts that have their first, and takes them out of the cache again.
    fn extend(
        &mut self,
        lessor: &mut Lessor,
        drafts: &mut [(usize, Position, &mut Vec<Token>)],
        depth: usize,
    ) -> Result<(), Error> {
        let is_recurrent = self.context.model().is_recurrent();
        let snapshots =
            drafts.iter().filter(|_| is_recurrent).map(|(slot, ..)| self.context.snapshot(*slot, Extent::Irreversible));
        let snapshots = snapshots.collect::<Result<Vec<_>, _>>().map_err(internal)?;
        for step in 0..depth - 1 {
            self.batch.clear();
            for (slot, start, draft) in drafts.iter() {
                self.batch.push(*slot, Row::Token(draft[step], *start + TokenCount::of(step)), true);
            }
            let guesses = self.run(lessor, drafts.len(), true)?;
            drafts.iter_mut().zip(guesses).for_each(|((.., draft), guess)| draft.push(guess));
        }
        for ((slot, ..), snapshot) in drafts.iter().zip(&snapshots) {
            self.context.restore(*slot, snapshot).map_err(internal)?;
        }
        drafts.iter().try_for_each(|(slot, start, _)| self.context.cut(*slot, *start).map_err(internal))
    }
}

impl Drafter for DraftModel {
    fn kind(&self) -> DrafterKind {
        DrafterKind::Model
    }

    fn has_guess(&mut self, slot: usize, task: &Task) -> bool {
        task.sequence.len() - self.written[slot] <= self.max_rows
    }

    /// Each slot catches up in a pass of its own, since a recurrent model needs equally many rows of each.
    fn draft(&mut self, lessor: &mut Lessor, tasks: &[(usize, &Task)], depth: usize) -> Result<Vec<Vec<Token>>, Error> {
        let mut drafts = vec![Vec::new(); tasks.len()];
        let mut begun = Vec::new();
        for (&(slot, task), draft) in tasks.iter().zip(&mut drafts) {
            let (sequence, end) = (&task.sequence, task.sequence.len());
            if depth > 0 && self.has_guess(slot, task) {
                *draft = self.read(lessor, slot, sequence, self.written[slot]..end, true)?;
                begun.push((slot, position(sequence, end), draft));
            } else if end - self.written[slot] > MOST_BEHIND.min(self.max_rows) {
                self.catch_up(lessor, slot, sequence, end - 1)?;
            }
        }
        if depth > 1 {
            let any_slots = self.context.mixes_any_sequences();
            for together in begun.chunk_by_mut(|one, next| any_slots || one.0 + 1 == next.0) {
                self.extend(lessor, together, depth)?;
            }
        }
        Ok(drafts)
    }

    fn follow_prompt(
        &mut self,
        lessor: &mut Lessor,
        slot: usize,
        task: &Task,
        read: usize,
        _: &[f32],
    ) -> Result<(), Error> {
        self.catch_up(lessor, slot, &task.sequence, read)
    }

    /// A state that cannot go back and has no checkpoint starts over, and catches up beside the reply.
    fn cut(
        &mut self,
        slot: usize,
        sequence: &Sequence,
        length: usize,
        checkpoint: Option<&Saved>,
    ) -> Result<(), Error> {
        if self.written[slot] <= length {
            return Ok(());
        }
        match checkpoint.filter(|saved| saved.cache.is_some()) {
            Some(saved) => self.restore(slot, saved)?,
            None => self.written[slot] = if self.context.model().is_irreversible() { 0 } else { length },
        }
        self.context.cut(slot, position(sequence, self.written[slot])).map_err(internal)
    }

    fn clear(&mut self, slot: usize) {
        self.context.clear(slot);
        self.written[slot] = 0;
    }

    fn save(&mut self, slot: usize, extent: Extent) -> Result<Saved, Error> {
        let needed = extent == Extent::Whole || self.context.model().is_irreversible();
        let cache = needed.then(|| self.context.snapshot(slot, extent)).transpose().map_err(internal)?;
        Ok(Saved { cache, written: self.written[slot], hidden: Vec::new() })
    }

    fn saved_size(&self, slot: usize) -> Bytes {
        self.context.snapshot_size(slot, Extent::Whole)
    }

    fn restore(&mut self, slot: usize, saved: &Saved) -> Result<(), Error> {
        self.written[slot] = saved.written;
        saved.cache.iter().try_for_each(|cache| self.context.restore(slot, cache).map_err(internal))
    }
}
