//! Sublet's own runner: conversations are lists of pages, and the head follows inside each pass.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use sublet_domain::{Error, Token};
use sublet_ggml::{HostCopy, Row};
use sublet_qwen::{Draft, Output, PAGE, Part, Settings, Wanted};
use sublet_scheduler::{Content, CopyId, Layout, Move, Page, Pages, SlotSize};

use super::interface::{Abilities, Drafted, Runner, Yield, draft_then_verify, misfit};
use super::outputs::{Outputs, SHORTLIST};
use super::step_time::StepTime;
use crate::engine::conversation::Conversation;
use crate::engine::fault::internal;
use crate::lessor::{Lessor, Occupant, Tenant};

/// Pages go to host memory this many at a time, which a staging buffer holds with the usual cache types.
const SAVED_AT_ONCE: usize = 128;

pub struct Own {
    runner: Occupant<sublet_qwen::Runner>,
    /// Whether the live pages of the arena's shared part wait in host memory.
    is_aside: bool,
    copies: HashMap<CopyId, HostCopy>,
    pages: Pages,
    has_head: bool,
    joins_rounds: bool,
    /// By the number of conversations.
    step_times: HashMap<usize, StepTime>,
}

impl Own {
    pub fn new(runner: sublet_qwen::Runner, settings: &Settings) -> Self {
        let (lent, page_size, state_size) = (runner.lent_pages(), runner.page_bytes(), runner.state_bytes());
        if lent > 0 {
            tracing::debug!("a lease takes in {lent} of the cache's {} pages", settings.pages);
        }
        Self {
            joins_rounds: runner.joins_rounds(),
            step_times: HashMap::new(),
            runner: Occupant::new(Tenant::Target, runner),
            is_aside: false,
            copies: HashMap::new(),
            pages: Pages { count: settings.pages, cells: PAGE, lent, page_size, state_size },
            has_head: settings.head,
        }
    }

    /// The runner with all its pages, and the copies. Pages come back no sooner than they must, so that the encoder keeps
    /// its weights in the arena from one picture to the next.
    fn enter<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
    ) -> (&'a mut sublet_qwen::Runner, &'a mut HashMap<CopyId, HostCopy>) {
        let runner = self.runner.enter(lessor);
        if std::mem::take(&mut self.is_aside) {
            runner.put_back();
        }
        (runner, &mut self.copies)
    }

    fn save_pages(&mut self, lessor: &mut Lessor, saves: &[(Page, CopyId)]) -> sublet_ggml::Result<()> {
        let (runner, copies) = self.enter(lessor);
        for saves in saves.chunks(SAVED_AT_ONCE) {
            let (pages, names): (Vec<_>, Vec<_>) = saves.iter().copied().unzip();
            copies.extend(names.into_iter().zip(runner.save_pages(&pages)?));
        }
        Ok(())
    }
}

fn page_save(next: &Move) -> Option<(Page, CopyId)> {
    if let Move::SavePage { page, copy } = *next { Some((page, copy)) } else { None }
}

fn wanted<'a>(output: Output, conversation: &Conversation<'a>) -> Wanted<'a> {
    Wanted { output, shortlist: SHORTLIST, scales: conversation.sequence.adapters() }
}

fn drafts<'a>(conversations: &[Conversation<'a>]) -> Vec<Draft<'a>> {
    let draft = |conversation: &Conversation<'a>| {
        let (start, token, position) = conversation.last();
        Draft { slot: conversation.slot, start, token, position, pages: conversation.pages }
    };
    conversations.iter().map(draft).collect()
}

impl Runner for Own {
    fn abilities(&self) -> Abilities {
        let (layout, has_head) = (Layout::Paged(self.pages), self.has_head);
        Abilities { layout, mixes_rows: true, mixes_any_slots: true, is_causal: true, has_head }
    }

    fn size(&self, _: usize) -> SlotSize {
        SlotSize { state: self.pages.state_size, ..SlotSize::default() }
    }

    fn apply(&mut self, lessor: &mut Lessor, moves: &[Move]) -> sublet_ggml::Result<()> {
        for alike in moves.chunk_by(|one, next| page_save(one).and(page_save(next)).is_some()) {
            match alike[0] {
                Move::SavePage { .. } => {
                    self.save_pages(lessor, &Vec::from_iter(alike.iter().filter_map(page_save)))?
                }
                Move::SaveState { slot, copy } => {
                    let (runner, copies) = self.enter(lessor);
                    copies.insert(copy, runner.save_state(slot)?);
                }
                Move::RestorePage { page, copy } => {
                    let (runner, copies) = self.enter(lessor);
                    runner.restore_page(page, &copies[&copy]);
                }
                Move::Resume { slot, checkpoint: Some(copy), .. } => {
                    let (runner, copies) = self.enter(lessor);
                    runner.restore_state(slot, &copies[&copy]);
                }
                Move::Drop(copy) => drop(self.copies.remove(&copy)),
                _ => {}
            }
        }
        Ok(())
    }

    fn export(&self, copy: CopyId) -> Vec<HostCopy> {
        vec![self.copies[&copy].clone()]
    }

    fn import(&mut self, copy: CopyId, content: Content, parts: Vec<HostCopy>) -> sublet_ggml::Result<()> {
        let size = if content == Content::Page { self.pages.page_size } else { self.pages.state_size };
        match <[_; 1]>::try_from(parts) {
            Ok([bytes]) if bytes.size() == size => drop(self.copies.insert(copy, bytes)),
            _ => return Err(misfit()),
        }
        Ok(())
    }

    fn export_pages(&mut self, lessor: &mut Lessor, pages: &[Page]) -> sublet_ggml::Result<Vec<HostCopy>> {
        self.enter(lessor).0.save_pages(pages)
    }

    fn read<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
        conversation: Conversation<'_>,
        cells: Range<usize>,
        wants: Yield,
    ) -> Result<Outputs<'a>, Error> {
        let rows = cells.clone().map(|cell| conversation.row(cell)).collect::<Result<Vec<_>, _>>()?;
        let later = &conversation.sequence.tokens()[cells.end..];
        let next = &later[..later.len().min(cells.len())];
        let part = Part { slot: conversation.slot, start: cells.start, rows: &rows, pages: conversation.pages, next };
        let output = match wants {
            Yield::Nothing => Output::Nothing,
            Yield::Logits => Output::Last,
            Yield::States => Output::Embeddings,
        };
        self.enter(lessor).0.run(&[part], wanted(output, &conversation)).map(Outputs::Own).map_err(internal)
    }

    fn verify<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
        conversations: &[Conversation<'_>],
        rows: &[Row<'_>],
    ) -> sublet_ggml::Result<Outputs<'a>> {
        let parts = conversations.iter().zip(rows.chunks(rows.len() / conversations.len()));
        let parts =
            parts.map(|(it, rows)| Part { slot: it.slot, start: it.last().0, rows, pages: it.pages, next: &[] });
        self.enter(lessor).0.run(&parts.collect::<Vec<_>>(), wanted(Output::Every, &conversations[0])).map(Outputs::Own)
    }

    fn keep(&mut self, lessor: &mut Lessor, slot: usize, rows: usize) -> sublet_ggml::Result<()> {
        self.enter(lessor).0.keep(slot, rows);
        Ok(())
    }

    fn draft(
        &mut self,
        lessor: &mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<Token>>, Error> {
        if depth == 0 {
            return Ok(vec![Vec::new(); conversations.len()]);
        }
        self.enter(lessor);
        // It has the model's pages and scratch, but its time is the drafter's.
        self.runner.enter_as(Tenant::Drafter, lessor).draft(&drafts(conversations), depth).map_err(internal)
    }

    fn round<'a>(
        &'a mut self,
        lessor: &'a mut Lessor,
        conversations: &[Conversation<'_>],
        depth: usize,
    ) -> Result<Drafted<'a>, Error> {
        if !self.joins_rounds {
            return draft_then_verify(self, lessor, conversations, depth);
        }
        let (began, mut step) = (Instant::now(), self.step_times.remove(&conversations.len()).unwrap_or_default());
        if step.is_due() {
            self.draft(lessor, conversations, 1)?;
            step.record(began.elapsed());
        }
        let (timing, drafting) = (began.elapsed(), step.of_round(depth));
        self.step_times.insert(conversations.len(), step);
        lessor.count_as_drafting(drafting);
        let round = self.enter(lessor).0.round(&drafts(conversations), depth, wanted(Output::Every, &conversations[0]));
        let outputs = round.map_err(internal)?;
        Ok(Drafted { drafts: outputs.drafts(), drafting: timing + drafting, outputs: Outputs::Own(outputs) })
    }

    fn set_aside(&mut self, lessor: &mut Lessor, live: &[Page]) -> sublet_ggml::Result<()> {
        if !self.is_aside && !live.is_empty() {
            tracing::debug!("setting {} live pages aside for a lease", live.len());
            self.runner.enter(lessor).set_aside(live)?;
            self.is_aside = true;
        }
        Ok(())
    }
}
