//! One round for all running replies: draft, verify, keep what the model confirms.
//!
//! Every token of a reply is sampled from the model's own logits, and a draft only decides whether the next row of logits
//! is valid. So the reply has the model's distribution, and with a seed the same tokens as without drafts.

use std::collections::BTreeMap;
use std::time::Instant;

use sublet_domain::{DrafterKind, Error, Finish, Token, TokenCount};
use sublet_llama::{Outputs, Row, Wanted};

use super::drafter::{Round, Turn};
use super::internal;
use super::logits::{SHORTLIST, sample};
use super::task::Task;
use super::worker::{Ending, Worker};
use crate::lessor::Tenant;

type Outcome = Option<Result<Finish, Error>>;

/// What replies must have in common to share a pass. Those that limit their drafts go apart, and hold no other back.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Terms {
    ceiling: usize,
    drafters: Vec<DrafterKind>,
    adapters: Vec<u32>,
}

impl Worker {
    pub(super) fn decode(&mut self) {
        let mut groups = BTreeMap::<Terms, Vec<usize>>::new();
        for slot in (0..self.slots.len()).filter(|&slot| self.is_decoding(slot)) {
            let Some(task) = self.slots[slot].task() else { continue };
            let ceiling = task.max_draft.min(self.limits.draft);
            let kinds = self.caches.drafters.iter().map(|drafter| drafter.kind());
            let drafters = kinds.filter(|kind| ceiling > 0 && task.drafters.contains(kind)).collect();
            let adapters = task.sequence.adapters().iter().map(|scale| scale.to_bits()).collect();
            groups.entry(Terms { ceiling, drafters, adapters }).or_default().push(slot);
        }
        let any_slots = self.caches.target.mixes_any_sequences();
        let passes = groups.iter().flat_map(|(terms, slots)| {
            slots.chunk_by(move |slot, next| any_slots || slot + 1 == *next).map(move |slots| (terms, slots))
        });
        for (terms, slots) in passes {
            if self.running_cells() > self.limits.cells {
                return;
            }
            let turns = self.plan_round(slots, terms);
            match self.run_round(slots, turns) {
                Ok(outcomes) => {
                    let ended = slots.iter().zip(outcomes).filter_map(|(&slot, outcome)| Some((slot, outcome?)));
                    ended.for_each(|(slot, outcome)| self.finish(slot, outcome));
                }
                Err(fault) => slots.iter().for_each(|&slot| self.abort(slot, fault.clone())),
            }
        }
    }

    fn plan_round(&mut self, slots: &[usize], terms: &Terms) -> Vec<Turn> {
        let tasks = || slots.iter().filter_map(|&slot| Some((slot, self.slots[slot].task()?)));
        let allowed = self.caches.drafters.iter_mut().filter(|drafter| terms.drafters.contains(&drafter.kind()));
        let offers = allowed.map(|drafter| {
            let kind = drafter.kind();
            let record = |(slot, task): (_, &Task)| drafter.has_guess(slot, task).then(|| task.acceptance[kind]);
            (kind, tasks().map(record).collect())
        });
        let mut turns = self.chooser.next(terms.ceiling, &offers.collect::<Vec<_>>());
        let room = (self.limits.cells - self.running_cells()) / slots.len();
        let mut deepest = 0;
        for turn in &mut turns {
            if let Round::Verify(depth) = &mut turn.round {
                *depth = room.min(*depth);
                deepest = deepest.max(*depth);
            }
        }
        self.make_room(slots.len() * (deepest + 1), slots[0]);
        turns
    }

    /// Gives the guesses of each turn, for each slot. Drafters without a turn keep up.
    fn draft(&mut self, slots: &[usize], turns: &mut [Turn]) -> Result<Vec<Vec<Vec<Token>>>, Error> {
        let tasks: Vec<_> = slots.iter().filter_map(|&slot| Some((slot, self.slots[slot].task()?))).collect();
        let mut guesses = Vec::with_capacity(turns.len());
        for drafter in &mut self.caches.drafters {
            let Some(turn) = turns.iter_mut().find(|turn| turn.kind == drafter.kind()) else {
                drafter.draft(&mut self.lessor, &tasks, 0)?;
                continue;
            };
            let (started, depth) = (Instant::now(), if let Round::Verify(depth) = turn.round { depth } else { 1 });
            guesses.push(drafter.draft(&mut self.lessor, &tasks, depth)?);
            turn.drafting = started.elapsed();
        }
        Ok(guesses)
    }

    fn run_round(&mut self, slots: &[usize], mut turns: Vec<Turn>) -> Result<Vec<Outcome>, Error> {
        let started = Instant::now();
        let guesses = self.draft(slots, &mut turns)?;
        let verified = turns.iter().zip(&guesses).find(|(turn, _)| turn.leads && turn.round != Round::Probe);
        let draft = |index: usize| verified.map_or(&[][..], |(_, drafts)| &drafts[index]);
        let rows = 1 + (0..slots.len()).map(|index| draft(index).len()).max().unwrap_or(0);

        self.batch.clear();
        for (index, &slot) in slots.iter().enumerate() {
            let Some(Task { sequence, .. }) = self.slots[slot].task() else { continue };
            let last = sequence.len() - 1;
            // A recurrent model needs equally many rows of each slot, so a short draft is filled up.
            let tokens = sequence.tokens()[last..].iter().chain(draft(index)).cycle().take(rows);
            for (offset, &token) in tokens.enumerate() {
                self.batch.push(slot, Row::Token(token, sequence.position(last + offset)), true);
            }
            self.batch.adapt(sequence.adapters());
        }
        self.lessor.use_for(Tenant::Target);
        let wanted =
            Wanted { shortlist: SHORTLIST, hidden: self.caches.has_head(), repeats: true, ..Wanted::default() };
        let mut outputs = self.caches.target.run(&mut self.batch, wanted).map_err(internal)?;

        let width = outputs.states().len() / (slots.len() * rows);
        let mut outcomes = Vec::with_capacity(slots.len());
        for (index, &slot) in slots.iter().enumerate() {
            let Some(task) = self.slots[slot].task_mut() else { continue };
            let first_new = task.sequence.len();
            let (kept, outcome) = accept(task, &self.ending, &mut outputs, index * rows, draft(index));
            for (turn, guess) in turns.iter().zip(guesses.iter().map(|drafts| &drafts[index])) {
                let record = &mut task.acceptance[turn.kind];
                if turn.round == Round::Probe && !guess.is_empty() {
                    record.record_probe(task.sequence.tokens().get(first_new) == guess.first());
                }
                if turn.leads && outcome.is_none() {
                    record.record(draft(index).len(), kept - 1);
                }
            }
            self.caches.slots[slot].read += kept;
            let hidden = &outputs.states()[index * rows * width..][..kept * width];
            self.caches.drafters.iter_mut().for_each(|drafter| drafter.follow_round(slot, hidden));
            outcomes.push(outcome);
        }
        if rows > 1 {
            for (slot, task) in slots.iter().filter_map(|&slot| Some((slot, self.slots[slot].task()?))) {
                self.caches.target.cut(slot, task.sequence.position(self.caches.slots[slot].read)).map_err(internal)?;
            }
        }
        self.chooser.record(&turns, started.elapsed());
        Ok(outcomes)
    }
}

/// Samples from the task's rows for as long as the draft has foreseen the result. Gives the rows that stay in the cache.
fn accept(
    task: &mut Task,
    ending: &Ending,
    outputs: &mut Outputs<'_>,
    first_row: usize,
    draft: &[Token],
) -> (usize, Outcome) {
    task.timings.drafted += TokenCount::of(draft.len());
    task.meter.draft(draft.len());
    let mut accepted = 0;
    loop {
        let sampled = match sample(&mut task.sampler, outputs, first_row + accepted) {
            Ok(sampled) => sampled,
            Err(error) => return (accepted + 1, Some(Err(error))),
        };
        let foreseen = draft.get(accepted) == Some(&sampled.token);
        task.timings.drafts_accepted += TokenCount(foreseen.into());
        if foreseen {
            task.meter.accepted(accepted);
        }
        if let Some(finish) = ending.emit(task, sampled) {
            return (accepted + 1, Some(Ok(finish)));
        }
        if !foreseen {
            return (accepted + 1, None);
        }
        accepted += 1;
    }
}
