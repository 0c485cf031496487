//! One round for all running replies: draft, verify, keep what the model confirms.
//!
//! Every token of a reply is sampled from the model's own logits, and a draft only decides whether the next row of logits
//! is valid. So the reply has the model's distribution, and with a seed the same tokens as without drafts.

use std::collections::BTreeMap;
use std::time::Instant;

use sublet_domain::{Error, Finish, Token, TokenCount};
use sublet_llama::{Outputs, Row, Wanted};

use super::depth::Round;
use super::internal;
use super::logits::{SHORTLIST, sample};
use super::task::Task;
use super::worker::{Ending, Worker};
use crate::lessor::Tenant;

type Outcome = Option<Result<Finish, Error>>;

impl Worker {
    pub(super) fn decode(&mut self) {
        // Replies that have limited their drafts go apart, so that they hold no other back.
        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for slot in (0..self.slots.len()).filter(|&slot| self.is_decoding(slot)) {
            let ceiling = self.slots[slot].task().map_or(0, |task| task.max_draft.min(self.depths.len() - 1));
            groups.entry(ceiling).or_default().push(slot);
        }
        let any_slots = self.caches.target.mixes_any_sequences();
        let passes = groups.iter().flat_map(|(&ceiling, slots)| {
            slots.chunk_by(move |slot, next| any_slots || slot + 1 == *next).map(move |slots| (ceiling, slots))
        });
        for (ceiling, slots) in passes {
            if self.running_cells() > self.limits.cells {
                return;
            }
            let round = self.plan_round(slots, ceiling);
            match self.run_round(slots, round, ceiling) {
                Ok(outcomes) => {
                    let ended = slots.iter().zip(outcomes).filter_map(|(&slot, outcome)| Some((slot, outcome?)));
                    ended.for_each(|(slot, outcome)| self.finish(slot, outcome));
                }
                Err(fault) => slots.iter().for_each(|&slot| self.abort(slot, fault.clone())),
            }
        }
    }

    fn plan_round(&mut self, slots: &[usize], ceiling: usize) -> Round {
        let records: Vec<_> = slots.iter().filter_map(|&slot| Some(self.slots[slot].task()?.acceptance)).collect();
        let room = (self.limits.cells - self.running_cells()) / slots.len();
        let round = match self.depths[ceiling].next(&records) {
            Round::Verify(depth) => Round::Verify(depth.min(room)),
            Round::Probe => Round::Probe,
        };
        let depth = if let Round::Verify(depth) = round { depth } else { 0 };
        self.make_room(slots.len() * (depth + 1), slots[0]);
        round
    }

    fn run_round(&mut self, slots: &[usize], round: Round, ceiling: usize) -> Result<Vec<Outcome>, Error> {
        let started = Instant::now();
        let (guessed, verified) = match round {
            Round::Verify(depth) => (depth, depth),
            Round::Probe => (1, 0),
        };
        let tasks: Vec<_> = slots.iter().filter_map(|&slot| Some((slot, self.slots[slot].task()?))).collect();
        let drafts = match &mut self.caches.mtp {
            Some(mtp) => mtp.draft(&mut self.lessor, &tasks, guessed)?,
            None => vec![Vec::new(); tasks.len()],
        };
        let drafting = started.elapsed();

        self.batch.clear();
        for ((slot, task), draft) in tasks.into_iter().zip(&drafts) {
            let last = task.sequence.len() - 1;
            for (offset, &token) in task.sequence.tokens()[last..].iter().chain(&draft[..verified]).enumerate() {
                self.batch.push(slot, Row::Token(token, task.sequence.position(last + offset)), true);
            }
        }
        self.lessor.use_for(Tenant::Target);
        let wanted =
            Wanted { shortlist: SHORTLIST, hidden: self.caches.mtp.is_some(), repeats: true, ..Wanted::default() };
        let mut outputs = self.caches.target.run(&mut self.batch, wanted).map_err(internal)?;

        let rows = verified + 1;
        let width = outputs.states().len() / (slots.len() * rows);
        let mut outcomes = Vec::with_capacity(slots.len());
        for (index, (&slot, draft)) in slots.iter().zip(&drafts).enumerate() {
            let Some(task) = self.slots[slot].task_mut() else { continue };
            let (kept, outcome) = accept(task, &self.ending, &mut outputs, index * rows, &draft[..verified]);
            if round == Round::Probe {
                task.acceptance.record_probe(task.sequence.tokens().last() == draft.first());
            }
            self.caches.slots[slot].read += kept;
            if let Some(mtp) = &mut self.caches.mtp {
                mtp.observe(slot, &outputs.states()[index * rows * width..][..kept * width]);
            }
            outcomes.push(outcome);
        }
        if verified > 0 {
            for (slot, task) in slots.iter().filter_map(|&slot| Some((slot, self.slots[slot].task()?))) {
                self.caches.target.cut(slot, task.sequence.position(self.caches.slots[slot].read)).map_err(internal)?;
            }
        }
        self.depths[ceiling].record(round, started.elapsed(), drafting);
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
            task.acceptance.record(draft.len(), accepted);
            return (accepted + 1, None);
        }
        accepted += 1;
    }
}
