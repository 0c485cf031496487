//! A conversation as the cache sees it: one cell for each token and each row of a picture, and where each lies.

use std::ops::Range;

use sublet_domain::{Grid, Media, MediaId, Position, Segment, Token, TokenCount};

/// Stands in the list of tokens for a row of a picture.
const ROW: Token = Token(-1);

/// A grid of picture rows, placed in a sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacedGrid {
    /// Its cells.
    pub cells: Range<usize>,
    /// Its shape.
    pub grid: Grid,
    /// Which of the prompt's pictures it belongs to.
    pub picture: usize,
    /// Its first row in that picture's embeddings.
    pub first_row: usize,
    /// What it shows.
    pub media: MediaId,
    position: Position,
}

impl PlacedGrid {
    /// With M-RoPE a grid takes as many positions as its longer side.
    fn positions(&self) -> TokenCount {
        let tokens = self.grid.tokens.0;
        TokenCount(self.grid.columns.map_or(tokens, |columns| columns.max(tokens.div_ceil(columns))))
    }
}

/// What a cell holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    /// A token.
    Token(Token, Position),
    /// A row of a picture.
    Row {
        /// Which of the prompt's pictures.
        picture: usize,
        /// Which row of its embeddings.
        row: usize,
        /// Its place in time, height and width.
        place: [Position; 3],
    },
}

/// The cells of a prompt, and of its reply so far.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    tokens: Vec<Token>,
    grids: Vec<PlacedGrid>,
    pictures: usize,
    prompt_len: usize,
    adapters: Vec<f32>,
}

/// Some cells of a sequence, as the prefix tree keeps them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Excerpt {
    start: usize,
    tokens: Box<[Token]>,
    grids: Box<[PlacedGrid]>,
    adapters: Box<[f32]>,
}

impl Excerpt {
    pub fn cells(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}

impl Sequence {
    /// An empty one, to be read with these scales of the LoRA adapters. They change every cell of the cache.
    pub fn new(adapters: Vec<f32>) -> Self {
        Self { adapters, ..Self::default() }
    }

    /// Adds text to the prompt.
    pub fn add_tokens(&mut self, tokens: &[Token]) {
        self.tokens.extend(tokens);
        self.prompt_len = self.len();
    }

    /// Adds a picture or a sound to the prompt, with the tokens that frame it.
    pub fn add_media(&mut self, media: &Media) {
        let (picture, mut first_row) = (self.pictures, 0);
        for segment in &media.layout {
            match *segment {
                Segment::Tokens(ref tokens) => self.tokens.extend(tokens),
                Segment::Rows(grid) => {
                    self.add_grid(grid, media.id, picture, first_row);
                    first_row += grid.tokens.get();
                }
            }
        }
        self.pictures += 1;
        self.prompt_len = self.len();
    }

    /// Adds one grid of a picture to the prompt, as [`PlacedGrid`] describes it.
    pub fn add_grid(&mut self, grid: Grid, media: MediaId, picture: usize, first_row: usize) {
        let (cells, position) = (self.len()..self.len() + grid.tokens.get(), self.position(self.len()));
        self.tokens.resize(cells.end, ROW);
        self.grids.push(PlacedGrid { cells, grid, picture, first_row, media, position });
        self.prompt_len = self.len();
    }

    /// The sequence that these excerpts were cut from, from its start on. None of it counts as a prompt.
    pub(crate) fn join<'a>(excerpts: impl Iterator<Item = &'a Excerpt>) -> Self {
        let mut joined = Self::default();
        for Excerpt { start, tokens, grids, adapters } in excerpts {
            joined.tokens.extend(tokens);
            joined.grids.extend(grids.iter().filter(|grid| grid.cells.start >= *start).cloned());
            adapters[..].clone_into(&mut joined.adapters);
        }
        joined
    }

    /// The scale of each LoRA adapter.
    pub fn adapters(&self) -> &[f32] {
        &self.adapters
    }

    /// The number of cells.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it has no cell.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The cells that came with the request.
    pub fn prompt_len(&self) -> usize {
        self.prompt_len.min(self.len())
    }

    /// Adds tokens to the reply.
    pub(crate) fn extend(&mut self, tokens: &[Token]) {
        self.tokens.extend(tokens);
    }

    /// Keeps the first `length` cells, or fewer so as not to end inside a grid.
    pub(crate) fn truncate(&mut self, length: usize) {
        let length = self.border_at_or_before(length);
        self.tokens.truncate(length);
        self.grids.retain(|grid| grid.cells.end <= length);
    }

    /// The tokens, with a value that is no token for each picture row.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// The grids that end after `cell`, in order.
    pub fn grids_from(&self, cell: usize) -> &[PlacedGrid] {
        &self.grids[self.grids.partition_point(|grid| grid.cells.end <= cell)..]
    }

    /// The last length up to `length` at which the cache can be cut. With M-RoPE all rows of a grid share a position in
    /// time, so the cache cannot part them.
    pub fn border_at_or_before(&self, length: usize) -> usize {
        self.grids_from(length).first().map_or(length, |grid| length.min(grid.cells.start))
    }

    /// The position of `cell`, which is no later row of a grid. It may lie past the end.
    pub fn position(&self, cell: usize) -> Position {
        match self.grids[..self.grids.partition_point(|grid| grid.cells.end <= cell)].last() {
            Some(grid) => grid.position + grid.positions() + TokenCount::of(cell - grid.cells.end),
            None => Position(0) + TokenCount::of(cell),
        }
    }

    /// What `cell` holds.
    pub fn cell(&self, cell: usize) -> Cell {
        match self.grids_from(cell).first().filter(|grid| grid.cells.contains(&cell)) {
            None => Cell::Token(self.tokens[cell], self.position(cell)),
            Some(placed) => {
                let row = cell - placed.cells.start;
                let index = TokenCount::of(row).0;
                let offsets = placed.grid.columns.map_or([index; 3], |columns| [0, index / columns, index % columns]);
                let place = offsets.map(|offset| placed.position + TokenCount(offset));
                Cell::Row { picture: placed.picture, row: placed.first_row + row, place }
            }
        }
    }

    /// How many cells both begin with. It never ends inside a grid.
    pub fn shared_with(&self, other: &Self) -> usize {
        self.border_at_or_before(self.agreement(0, &other.tokens, &other.grids, &other.adapters))
    }

    pub(crate) fn excerpt(&self, cells: Range<usize>) -> Excerpt {
        let grids = self.grids_from(cells.start).iter().take_while(|grid| grid.cells.start < cells.end);
        let (grids, adapters) = (grids.cloned().collect(), self.adapters[..].into());
        Excerpt { start: cells.start, tokens: self.tokens[cells].into(), grids, adapters }
    }

    /// The first cell of an excerpt that differs here, or its end. The cells before it are known to be the same.
    pub(crate) fn agrees_until(&self, excerpt: &Excerpt) -> usize {
        self.agreement(excerpt.start, &excerpt.tokens, &excerpt.grids, &excerpt.adapters)
    }

    fn agreement(&self, start: usize, tokens: &[Token], grids: &[PlacedGrid], adapters: &[f32]) -> usize {
        if self.adapters != adapters {
            return start;
        }
        let end = start + self.tokens[start..].iter().zip(tokens).take_while(|(ours, theirs)| ours == theirs).count();
        let differing = self.grids_from(start).iter().zip(grids).find(|(ours, theirs)| ours != theirs);
        differing.map_or(end, |(ours, theirs)| end.min(ours.cells.start).min(theirs.cells.start).max(start))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub enum Part {
        Text(Vec<Token>),
        Picture(Media),
    }

    pub fn text(tokens: Range<i32>) -> Part {
        Part::Text(tokens.map(Token).collect())
    }

    pub fn picture(id: u8, tokens: u32, columns: Option<u32>) -> Part {
        let layout = vec![Segment::Rows(Grid { tokens: TokenCount(tokens), columns, bidirectional: false })];
        Part::Picture(Media { id: MediaId([id; 32]), layout, data: Default::default(), clip: None })
    }

    pub fn prompt(parts: &[Part]) -> Sequence {
        let mut sequence = Sequence::default();
        for part in parts {
            match part {
                Part::Text(tokens) => sequence.add_tokens(tokens),
                Part::Picture(media) => sequence.add_media(media),
            }
        }
        sequence
    }

    #[test]
    fn with_mrope_a_picture_takes_as_many_positions_as_its_longer_side() {
        let sequence = prompt(&[text(0..3), picture(1, 40, Some(10)), text(3..4), picture(2, 40, Some(2))]);
        assert_eq!(sequence.cell(3 + 23), Cell::Row { picture: 0, row: 23, place: [3, 5, 6].map(Position) });
        assert_eq!(sequence.cell(43), Cell::Token(Token(3), Position(13)));
        assert_eq!(sequence.position(sequence.len()), Position(14 + 20));
    }

    #[test]
    fn without_mrope_each_row_takes_a_position() {
        let sequence = prompt(&[text(0..3), picture(1, 40, None), text(3..4)]);
        assert_eq!(sequence.cell(10), Cell::Row { picture: 0, row: 7, place: [Position(10); 3] });
        assert_eq!(sequence.cell(43), Cell::Token(Token(3), Position(43)));
    }

    #[test]
    fn a_shared_prefix_ends_before_the_first_picture_that_differs() {
        let with = |id, columns| prompt(&[text(0..3), picture(1, 8, None), picture(id, 8, columns), text(3..9)]);
        assert_eq!(with(2, None).shared_with(&with(2, None)), 25);
        assert_eq!(with(2, None).shared_with(&with(3, None)), 11);
        assert_eq!(with(2, Some(2)).shared_with(&with(2, Some(4))), 11);
    }

    #[test]
    fn a_cut_never_lands_inside_a_picture() {
        let mut sequence = prompt(&[text(0..3), picture(1, 8, Some(4)), text(3..9)]);
        sequence.truncate(11);
        assert_eq!(sequence.len(), 11);
        sequence.truncate(10);
        assert_eq!((sequence.len(), sequence.grids_from(0).len()), (3, 0));
    }
}
