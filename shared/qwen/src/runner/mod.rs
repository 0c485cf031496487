//! Runs passes over conversations that the caller keeps as slots and lists of pages.

mod copies;

use std::sync::Arc;

use sublet_domain::{Bytes, Position, Token, TokenCount};
use sublet_ggml::{Computer, Error, Program, Result, Row, Runs, Scratch, Stager, Stash};
use sublet_kernels::Screen;
use sublet_vram::Arena;

use crate::Model;
use crate::cache::{Backing, Cache};
use crate::embedding::embed;
use crate::graphs::Ports;
use crate::ngrams::Content;
use crate::ops::embedding;
use crate::outputs::{Buffers, Outputs};
use crate::sequence::Sequence;
use crate::settings::Settings;
use crate::shape::{Output, Passes, Shape};
use crate::sizes::PAGE;
use crate::trail::Mark;

/// The programs that are kept, for rounds and for prefill. They share their scratch, so they cost only host memory.
const KEPT_ROUNDS: usize = 48;
const KEPT_PREFILLS: usize = 3;

/// Consecutive rows of one conversation.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    /// Where its recurrent state is.
    pub slot: usize,
    /// The cell of the first row. At zero the state is reset.
    pub start: usize,
    /// Tokens, an image's rows, or both.
    pub rows: &'a [Row<'a>],
    /// The pages of all its cells, up to the last row's.
    pub pages: &'a [u32],
    /// The tokens that its next pass is likely to read, with a negative one for an image's row.
    pub next: &'a [Token],
}

/// What a pass is for.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// What it gives.
    pub output: Output,
    /// At least this many of each output's best logits.
    pub shortlist: usize,
    /// The scale of each LoRA adapter. One that has none does not apply.
    pub scales: &'a [f32],
}

/// A conversation for the MTP head to go on with.
#[derive(Clone, Copy)]
pub struct Draft<'a> {
    /// Where its recurrent state is.
    pub slot: usize,
    /// The cell of `token`.
    pub start: usize,
    /// Its last token, which the model has not read yet.
    pub token: Token,
    /// That token's position.
    pub position: Position,
    /// Its pages, with room for the draft.
    pub pages: &'a [u32],
}

/// Where a slot's state is, among its rows.
#[derive(Clone, Copy, Default)]
struct Slot {
    /// The tokens of its last pass that left a state.
    snapshots: usize,
    /// How many of them have been taken back.
    back: usize,
}

/// A model with its cache. One thread owns it.
pub struct Runner {
    /// The most recently used comes last.
    programs: Vec<(Passes, Program, Ports)>,
    computer: Computer,
    buffers: Buffers,
    scratch: Scratch,
    stager: Stager,
    /// Holds the pages that a lease takes in.
    stash: Option<Stash>,
    lent_frames: usize,
    slots: Vec<Slot>,
    has_plain_attention: bool,
    cache: Cache,
    screen: Option<Screen>,
    settings: Settings,
    model: Arc<Model>,
}

fn refusal(cause: &str) -> Error {
    Error::new("cannot run the model", cause)
}

/// The passes of the next graph, with their sequences.
#[derive(Default)]
struct Plan<'a> {
    drafts: Vec<Shape>,
    model: Option<Shape>,
    sequences: Vec<Vec<Sequence<'a>>>,
    /// Those of the n-gram table that the model's pass reads.
    ngram_rows: Vec<usize>,
}

impl Draft<'_> {
    /// Stands for the token so many after its last, which only the device will know.
    fn row(&self, step: usize) -> Row<'static> {
        Row::Token(self.token, self.position + TokenCount::of(step))
    }
}

impl Runner {
    /// Scratch lies in the arena's first `pool_start` bytes, and the pages follow it.
    pub fn new(model: Arc<Model>, settings: &Settings, arena: Arc<Arena>, pool_start: Bytes) -> Result<Self> {
        let (backend, lent) = (model.backend, arena.region().size.saturating_sub(pool_start));
        let cache = model.cache(settings, &Backing::Arena(Arc::clone(&arena), pool_start))?;
        let lent_frames =
            cache.device_pool().map_or(0, |pool| lent.get().div_ceil(pool.strides()[1]).min(pool.shape()[1]));
        let stash = cache.device_pool().filter(|_| lent_frames > 0);
        let (mut computer, screen) = (Computer::new(backend)?, model.screened(settings).map(Screen::new).transpose()?);
        screen.iter().try_for_each(|screen| screen.fill(&mut computer))?;
        Ok(Self {
            programs: Vec::new(),
            computer,
            screen,
            buffers: Buffers::new(backend),
            scratch: Scratch::within(backend, pool_start, arena),
            stager: Stager::new(backend, Stager::FOR_STATES),
            stash: stash
                .map(|pool| Stash::new(pool.clone(), Bytes::of(lent_frames * pool.strides()[1])))
                .transpose()?,
            lent_frames,
            slots: vec![Slot::default(); settings.slots],
            has_plain_attention: settings.setting(&model, &cache).has_plain_attention(),
            cache,
            settings: settings.clone(),
            model,
        })
    }

    /// The model.
    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    fn first_row(&self, slot: usize) -> usize {
        slot * self.settings.rows_per_slot()
    }

    fn current_row(&self, slot: usize) -> usize {
        self.first_row(slot) + self.slots[slot].back
    }

    /// Runs one pass. Only with [`Output::Every`] may it have several parts, which are then equally long. After a failure
    /// the parts' slots hold no state.
    pub fn run(&mut self, parts: &[Part<'_>], wanted: Wanted<'_>) -> Result<Outputs<'_>> {
        let mut plan = Plan::default();
        self.plan_model(&mut plan, parts, wanted)?;
        self.execute(plan, &parts.iter().flat_map(|part| part.rows).copied().collect::<Vec<_>>())
    }

    /// After a pass with [`Output::Every`]: only the slot's first `rows` count.
    pub fn keep(&mut self, slot: usize, rows: usize) {
        let slot = &mut self.slots[slot];
        assert!((1..=slot.snapshots).contains(&rows), "the last pass left no state after {rows} rows");
        slot.back = slot.snapshots - rows;
    }

    /// The MTP head's `depth` guesses for each conversation. The cells that it writes are written anew when the model
    /// reads those tokens.
    pub fn draft(&mut self, drafts: &[Draft<'_>], depth: usize) -> Result<Vec<Vec<Token>>> {
        if depth == 0 || drafts.is_empty() {
            return Ok(vec![Vec::new(); drafts.len()]);
        }
        let plan = self.plan_drafts(drafts, depth)?;
        Ok(self.execute(plan, &drafts.iter().map(|draft| draft.row(0)).collect::<Vec<_>>())?.drafts())
    }

    /// Whether [`Self::round`] can run. Only the host reads an n-gram table, or an adapter of the embeddings.
    pub fn joins_rounds(&self) -> bool {
        self.model.ngrams.is_none() && self.model.trunk.embedding.adapters.is_empty()
    }

    /// [`Self::draft`], and then [`Self::run`] over each conversation's last token and its draft, as one graph.
    pub fn round(&mut self, drafts: &[Draft<'_>], depth: usize, wanted: Wanted<'_>) -> Result<Outputs<'_>> {
        assert!(self.joins_rounds() && wanted.output == Output::Every);
        let mut plan = self.plan_drafts(drafts, depth)?;
        let rows: Vec<_> = drafts.iter().flat_map(|draft| (0..=depth).map(|step| draft.row(step))).collect();
        let parts = drafts.iter().zip(rows.chunks(depth + 1));
        let parts = parts.map(|(&Draft { slot, start, pages, .. }, rows)| Part { slot, start, rows, pages, next: &[] });
        self.plan_model(&mut plan, &parts.collect::<Vec<_>>(), wanted)?;
        self.execute(plan, &rows.iter().copied().step_by(depth + 1).collect::<Vec<_>>())
    }

    fn plan_drafts<'a>(&self, drafts: &[Draft<'a>], depth: usize) -> Result<Plan<'a>> {
        let (mut plan, slots) = (Plan::default(), self.slots.len());
        let fits = (1..=slots).contains(&drafts.len()) && drafts.iter().all(|draft| draft.slot < slots);
        if self.cache.hidden.is_none() || depth == 0 || !fits {
            return Err(refusal("the runner has no head for so many drafts"));
        }
        for step in 0..depth {
            let sequence = |draft @ &Draft { slot, start, pages, .. }: &Draft<'a>| {
                let guessed = self.first_row(slots) + slot;
                let from = if step == 0 { self.current_row(slot) } else { guessed };
                self.sequence(start + step, pages, [from, guessed], &[draft.row(step)], 1)
            };
            let sequences = drafts.iter().map(sequence).collect::<Result<Vec<_>>>()?;
            if step == 0 {
                self.ask_for_ngrams(&sequences, &[]);
            }
            plan.drafts.push(self.shape(&sequences, Wanted { output: Output::Every, shortlist: 1, scales: &[] }));
            plan.sequences.push(sequences);
        }
        Ok(plan)
    }

    fn plan_model<'a>(&mut self, plan: &mut Plan<'a>, parts: &[Part<'a>], wanted: Wanted<'_>) -> Result<()> {
        let tokens = parts.first().map_or(0, |part| part.rows.len());
        let (most_parts, most_tokens, snapshots) = match wanted.output {
            Output::Every => (self.settings.slots, self.settings.rows_per_slot(), tokens),
            _ => (1, self.settings.max_rows, 1),
        };
        let is_like_first = |part: &Part<'_>| part.rows.len() == tokens && part.slot < self.slots.len();
        if !(1..=most_tokens).contains(&tokens) || parts.len() > most_parts || !parts.iter().all(is_like_first) {
            return Err(refusal("the pass does not fit the runner"));
        }
        let mut sequences = Vec::with_capacity(parts.len());
        for &Part { slot, start, pages, rows, .. } in parts {
            let from = self.current_row(slot);
            if start == 0 {
                self.cache.state_row(from).into_iter().for_each(|span| span.tensor.zero(span.bytes));
            }
            self.slots[slot] = Slot { snapshots, back: 0 };
            sequences.push(self.sequence(start, pages, [from, self.first_row(slot)], rows, snapshots)?);
        }
        plan.ngram_rows = self.ask_for_ngrams(&sequences, parts[0].next);
        plan.model = Some(self.shape(&sequences, wanted));
        plan.sequences.push(sequences);
        Ok(())
    }

    /// It goes from one row of states to others, whose trails it writes.
    fn sequence<'a>(
        &self,
        start: usize,
        pages: &'a [u32],
        [from, to]: [usize; 2],
        rows: &[Row<'_>],
        snapshots: usize,
    ) -> Result<Sequence<'a>> {
        let (sizes, most) = (&self.model.sizes, self.cache.pages);
        let is_readable = |row: &Row<'_>| match *row {
            Row::Token(token, _) => (0..sizes.vocabulary as i32).contains(&token.0),
            Row::Embedding(values, _) => values.len() == sizes.width,
        };
        if !rows.iter().all(is_readable) {
            return Err(refusal("a token is unknown, or a row is not as wide as the model"));
        }
        let has_room = |pages: &&[u32]| pages.len() <= most && pages.iter().all(|&page| (page as usize) < most);
        let pages = pages.get(..(start + rows.len()).div_ceil(PAGE)).filter(has_room);
        let pages = pages.ok_or_else(|| refusal("a conversation lacks pages"))?;
        let mut marks = self.cache.trails.as_ref().map_or_else(Vec::new, |trails| trails.read(from));
        let trail = marks.len();
        marks.extend(rows.iter().map(Mark::of));
        if let Some(trails) = &self.cache.trails {
            (0..snapshots).for_each(|back| trails.write(to + back, &marks[..marks.len() - back]));
        }
        Ok(Sequence { start, pages, from, to, marks, trail })
    }

    fn shape(&self, sequences: &[Sequence<'_>], Wanted { output, shortlist, scales }: Wanted<'_>) -> Shape {
        let (sizes, cells) = (&self.model.sizes, sequences[0].cells());
        let spans =
            sequences.iter().filter(|_| self.has_plain_attention).map(|sequence| sizes.span(sequence.cells().end));
        Shape {
            output,
            sequences: sequences.len(),
            tokens: cells.len(),
            spans: spans.collect(),
            reach: self.settings.reach(sizes, output, cells.end),
            shortlist,
            scales: scales.into(),
        }
    }

    /// `rows` are those of the first pass.
    fn execute(&mut self, plan: Plan<'_>, rows: &[Row<'_>]) -> Result<Outputs<'_>> {
        let (Plan { drafts, model, sequences, ngram_rows }, table) = (plan, &self.model.trunk.embedding);
        let token = |row: &Row<'_>| if let Row::Token(token, _) = row { Some(token.0) } else { None };
        let has_kernel = table.adapters.is_empty() && embedding::kernel(&table.weights, &self.settings.forms).is_some();
        let tokens = rows.iter().map(token).collect::<Option<Vec<_>>>().filter(|_| has_kernel || !drafts.is_empty());
        self.make_current(Passes { drafts, model, reads_tokens: tokens.is_some() })?;

        let (passes, program, ports) = self.programs.last_mut().expect("one was made current");
        let threads = if passes.is_round() { self.settings.threads } else { self.settings.prompt_threads };
        // Opening a page may move another, so all are opened before any pass is told where they are.
        sequences.iter().flatten().for_each(|sequence| self.cache.open_for_writing(sequence.pages, sequence.cells()));
        for ((shape, feeds), sequences) in passes.shapes().zip(&ports.feeds).zip(&sequences) {
            feeds.write(&mut self.computer, program, shape, sequences, &self.cache)?;
            if let Some((input, table)) = feeds.ngram_rows.zip(self.model.ngrams.as_ref()) {
                let (count, mut read) = (program.node(input).elements(), Ok(()));
                self.computer
                    .write(program, input, count, |to| read = table.read(&ngram_rows, threads as usize, to))?;
                read?;
            }
        }
        let (count, scales) = (program.node(ports.input).elements(), passes.model.as_ref().map(|it| &it.scales[..]));
        match tokens {
            Some(tokens) => self.computer.write(program, ports.input, count, |to| to.copy_from_slice(&tokens))?,
            None => self.computer.write(program, ports.input, count, |to| {
                embed(&self.model.trunk.embedding, scales.unwrap_or_default(), rows, threads as usize, to)
            })?,
        }
        self.buffers.run(&mut self.computer, program, ports, threads)
    }

    /// Has the disk fetch the sequences' rows of the n-gram table, and then those of the tokens that come `next`. A draft
    /// reads no rows, but the model will, when it verifies the draft.
    fn ask_for_ngrams(&self, sequences: &[Sequence<'_>], next: &[Token]) -> Vec<usize> {
        let Some(table) = &self.model.ngrams else { return Vec::new() };
        let rows: Vec<_> = sequences.iter().flat_map(|it| table.rows(&it.contents(), it.trail)).collect();
        table.prefetch(rows.clone());
        if !next.is_empty() {
            let mut contents = sequences[0].contents();
            let first = contents.len();
            contents.extend(next.iter().map(|&token| if token.0 < 0 { Content::Image } else { Content::Token(token) }));
            table.prefetch(table.rows(&contents, first));
        }
        rows
    }

    fn make_current(&mut self, passes: Passes) -> Result<()> {
        if let Some(index) = self.programs.iter().rposition(|(known, ..)| *known == passes) {
            self.programs[index..].rotate_left(1);
            return Ok(());
        }
        let is_round = passes.is_round();
        let (most, runs) = if is_round { (KEPT_ROUNDS, Runs::Often) } else { (KEPT_PREFILLS, Runs::Seldom) };
        let mut alike = self.programs.iter().enumerate().filter(|(_, (known, ..))| known.is_round() == is_round);
        if let Some((oldest, _)) = alike.next().filter(|_| alike.count() + 1 >= most) {
            self.programs.remove(oldest);
        }
        let (graph, ports) =
            self.model.graph(self.settings.setting(&self.model, &self.cache), self.screen.as_ref(), &passes);
        let _in_arena = self.scratch.enter();
        self.programs.push((passes, self.computer.prepare(graph, runs)?, ports));
        Ok(())
    }
}
