//! A conversation's cells and the places of its checkpoints, as JSON.

use serde::{Deserialize, Serialize};
use sublet_domain::{Grid, MediaId, Token, TokenCount};
use sublet_scheduler::{Conversation, Landmark, Place, Sequence};

use crate::buffer::Buffer;
use crate::key::Key;
use crate::{Error, Result};

/// No context is longer.
const MOST_CELLS: usize = 1 << 24;
const LANDMARKS: [Landmark; 3] = [Landmark::Nothing, Landmark::User, Landmark::System];

pub struct Manifest {
    pub sequence: Sequence,
    /// In order of length.
    pub checkpoints: Vec<Place>,
}

#[derive(Serialize, Deserialize)]
struct Json {
    adapters: Vec<f32>,
    cells: Vec<Stretch>,
    checkpoints: Vec<(usize, u8)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stretch {
    Tokens(Vec<Token>),
    Grid { media: String, picture: u32, first_row: u32, rows: u32, columns: Option<u32>, bidirectional: bool },
}

pub fn landmark_number(landmark: Landmark) -> u8 {
    LANDMARKS.iter().position(|&known| known == landmark).unwrap_or(0) as u8
}

pub fn landmark(number: u8) -> Landmark {
    LANDMARKS.get(usize::from(number)).copied().unwrap_or(Landmark::Nothing)
}

impl Manifest {
    pub fn encode<C>(Conversation { sequence, checkpoints, .. }: &Conversation<C>) -> Vec<u8> {
        let (mut cells, mut done) = (Vec::new(), 0);
        for placed in sequence.grids_from(0) {
            let Grid { tokens, columns, bidirectional } = placed.grid;
            let (picture, first_row) = (placed.picture as u32, placed.first_row as u32);
            let media = Key(placed.media.0).to_string();
            cells.push(Stretch::Tokens(sequence.tokens()[done..placed.cells.start].into()));
            cells.push(Stretch::Grid { media, picture, first_row, rows: tokens.0, columns, bidirectional });
            done = placed.cells.end;
        }
        cells.push(Stretch::Tokens(sequence.tokens()[done..].into()));
        let checkpoints = checkpoints.iter().map(|it| (it.place.length, landmark_number(it.place.landmark))).collect();
        let json = Json { adapters: sequence.adapters().into(), cells, checkpoints };
        serde_json::to_vec(&json).expect("numbers and lists are JSON")
    }

    /// From the parts of its record.
    pub fn decode(parts: &[Buffer]) -> Result<Self> {
        let json = parts.first().and_then(|json| serde_json::from_slice(json).ok());
        json.and_then(Self::from_json).ok_or(Error::Damaged("its list of tokens is not valid"))
    }

    fn from_json(json: Json) -> Option<Self> {
        let mut sequence = Sequence::new(json.adapters);
        for stretch in json.cells {
            match stretch {
                Stretch::Tokens(tokens) if tokens.iter().all(|token| token.0 >= 0) => sequence.add_tokens(&tokens),
                Stretch::Grid { media, picture, first_row, rows: rows @ 1.., columns, bidirectional }
                    if sequence.len() + rows as usize <= MOST_CELLS && columns != Some(0) =>
                {
                    let grid = Grid { tokens: TokenCount(rows), columns, bidirectional };
                    sequence.add_grid(grid, MediaId(Key::from_hex(&media)?.0), picture as usize, first_row as usize);
                }
                _ => return None,
            }
        }
        let place = |&(length, number): &(usize, u8)| Place { length, landmark: landmark(number) };
        let checkpoints: Vec<_> = json.checkpoints.iter().map(place).collect();
        let is_inside = |place: &Place| (1..=sequence.len()).contains(&place.length);
        let is_valid = checkpoints.iter().all(is_inside) && checkpoints.is_sorted_by_key(|place| place.length);
        is_valid.then_some(Self { sequence, checkpoints })
    }
}
