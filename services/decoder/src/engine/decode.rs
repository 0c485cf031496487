//! One round for all running replies: draft, verify, keep what the model confirms.
//!
//! Every token of a reply is sampled from the model's own logits, and a draft only decides whether the next row of logits
//! is valid. So the reply has the model's distribution, and with a seed the same tokens as without drafts.

use std::collections::BTreeMap;
use std::time::Instant;

use sublet_domain::{DrafterKind, Error, Finish, Token};

use super::conversation::Conversation;
use super::device::Device;
use super::drafter::{Chooser, Round, Turn};
use super::roster::Roster;
use super::runner::{Drafted, Outputs, round_rows};
use super::task::Task;

/// What replies must have in common to share a pass. Those that limit their drafts go apart, and hold no other back.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Terms {
    ceiling: usize,
    drafters: Vec<DrafterKind>,
    adapters: Vec<u32>,
}

/// What a round has made of one reply.
struct Verdict {
    /// The rows that stay in the cache.
    kept: usize,
    tokens: Vec<Token>,
    outcome: Option<Result<Finish, Error>>,
}

/// Runs rounds, and learns from them which drafter to use, and how deep.
pub struct Rounds {
    chooser: Chooser,
    drafters: Vec<DrafterKind>,
    longest_draft: usize,
}

impl Rounds {
    pub fn new(chooser: Chooser, drafters: Vec<DrafterKind>, longest_draft: usize) -> Self {
        Self { chooser, drafters, longest_draft }
    }

    /// One round for each of `slots`. The cache has `room` for so many draft tokens of each.
    pub fn decode(&mut self, device: &mut Device, roster: &mut Roster, slots: &[usize], room: usize) {
        let mut groups = BTreeMap::<Terms, Vec<usize>>::new();
        slots.iter().for_each(|&slot| groups.entry(self.terms(roster, slot)).or_default().push(slot));
        let any_slots = device.abilities().mixes_any_slots;
        for (terms, slots) in &groups {
            for slots in slots.chunk_by(|slot, next| any_slots || slot + 1 == *next) {
                let turns = self.turns(device, roster, slots, terms, room);
                match self.round(device, roster, slots, turns) {
                    Ok(verdicts) => {
                        for (&slot, Verdict { kept, tokens, outcome }) in slots.iter().zip(verdicts) {
                            roster.record(slot, kept, &tokens, outcome);
                        }
                    }
                    Err(fault) => slots.iter().for_each(|&slot| roster.abort(slot, fault.clone())),
                }
            }
        }
    }

    fn terms(&self, roster: &Roster, slot: usize) -> Terms {
        let task = roster.task(slot);
        let ceiling = task.max_draft.min(self.longest_draft);
        let drafters = self.drafters.iter().copied().filter(|kind| ceiling > 0 && task.drafters.contains(kind));
        let adapters = roster.conversation(slot).sequence.adapters().iter().map(|scale| scale.to_bits());
        Terms { ceiling, drafters: drafters.collect(), adapters: adapters.collect() }
    }

    fn turns(
        &mut self,
        device: &mut Device,
        roster: &Roster,
        slots: &[usize],
        terms: &Terms,
        room: usize,
    ) -> Vec<Turn> {
        let offers = terms.drafters.iter().map(|&kind| {
            (kind, slots.iter().map(|&slot| device.offer(kind, roster.conversation(slot), slots.len())).collect())
        });
        let records: Vec<_> = slots.iter().map(|&slot| roster.task(slot).acceptance).collect();
        let mut turns = self.chooser.next(terms.ceiling, offers.collect(), &records);
        for turn in &mut turns {
            if let Round::Verify(depth) = &mut turn.round {
                *depth = room.min(*depth);
            }
        }
        turns
    }

    /// Gives the guesses of each turn, for each conversation. Drafters without a turn keep up. A head that leads guesses
    /// later, with the model's pass.
    fn draft(
        &self,
        device: &mut Device,
        conversations: &[Conversation<'_>],
        turns: &mut [Turn],
    ) -> Result<Vec<Vec<Vec<Token>>>, Error> {
        let mut guesses = Vec::with_capacity(turns.len());
        for &kind in &self.drafters {
            let Some(turn) = turns.iter_mut().find(|turn| turn.kind == kind) else {
                device.draft(kind, conversations, 0)?;
                continue;
            };
            let (began, depth) = (Instant::now(), if let Round::Verify(depth) = turn.round { depth } else { 1 });
            guesses.push(if joined_depth(turn).is_some() {
                Vec::new()
            } else {
                device.draft(kind, conversations, depth)?
            });
            turn.drafting = began.elapsed();
        }
        Ok(guesses)
    }

    fn round(
        &mut self,
        device: &mut Device,
        roster: &mut Roster,
        slots: &[usize],
        mut turns: Vec<Turn>,
    ) -> Result<Vec<Verdict>, Error> {
        let began = Instant::now();
        let conversations: Vec<_> = slots.iter().map(|&slot| roster.conversation(slot)).collect();
        let mut guesses = self.draft(device, &conversations, &mut turns)?;
        let leader = turns.iter().position(|turn| turn.leads && turn.round != Round::Probe);
        let (drafts, mut outputs) = match leader.and_then(|leader| Some((leader, joined_depth(&turns[leader])?))) {
            Some((leader, depth)) => {
                let Drafted { drafts, drafting, outputs } = device.round(&conversations, depth)?;
                (guesses[leader], turns[leader].drafting) = (drafts.clone(), drafting);
                (drafts, outputs)
            }
            None => {
                let drafts = leader.map_or_else(|| vec![Vec::new(); slots.len()], |leader| guesses[leader].clone());
                let outputs = device.verify(&conversations, &drafts)?;
                (drafts, outputs)
            }
        };
        let mut verdicts = Vec::with_capacity(slots.len());
        for (index, (&slot, draft)) in slots.iter().zip(&drafts).enumerate() {
            let task = roster.task_mut(slot);
            let verdict = accept(task, &mut outputs, index * round_rows(&drafts), draft);
            for (turn, guesses) in turns.iter().zip(&guesses) {
                task.acceptance.score(turn, index, &guesses[index], &verdict.tokens);
            }
            verdicts.push(verdict);
        }
        slots.iter().zip(&verdicts).try_for_each(|(&slot, verdict)| device.keep(slot, verdict.kept))?;
        self.chooser.record(&turns, began.elapsed(), verdicts.iter().map(|verdict| verdict.kept).sum());
        Ok(verdicts)
    }
}

/// How deep a turn drafts, if it is the runner's own head that drafts for this round.
fn joined_depth(turn: &Turn) -> Option<usize> {
    match turn.round {
        Round::Verify(depth @ 1..) if turn.leads && turn.kind == DrafterKind::Head => Some(depth),
        _ => None,
    }
}

/// Samples from the task's rows for as long as the draft has foreseen the result.
fn accept(task: &mut Task, outputs: &mut Outputs<'_>, first_row: usize, draft: &[Token]) -> Verdict {
    task.count_draft(draft.len());
    let mut tokens = Vec::with_capacity(draft.len() + 1);
    loop {
        let row = tokens.len();
        let sampled = match outputs.sample(&mut task.sampler, first_row + row) {
            Ok(sampled) => sampled,
            Err(error) => return Verdict { kept: row + 1, tokens, outcome: Some(Err(error)) },
        };
        let foreseen = draft.get(row) == Some(&sampled.token);
        if foreseen {
            task.count_accepted(row);
        }
        tokens.push(sampled.token);
        let finish = task.emit(sampled);
        if finish.is_some() || !foreseen {
            return Verdict { kept: row + 1, tokens, outcome: finish.map(Ok) };
        }
    }
}
