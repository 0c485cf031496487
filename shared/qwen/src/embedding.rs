//! Looks tokens up in the embedding table, which stays in host memory.

use sublet_ggml::{Row, in_bands};

use crate::reader::Linear;

/// With fewer rows for each, threads cost more than they save.
const ROWS_PER_THREAD: usize = 128;

/// How many of `threads` are worth starting to look up so many rows.
pub(crate) fn threads_for_rows(rows: usize, threads: usize) -> usize {
    threads.min(rows.div_ceil(ROWS_PER_THREAD))
}

/// Fills `embeddings` with a row for each of `rows`, whose tokens and widths have been checked.
pub(crate) fn embed(table: &Linear, scales: &[f32], rows: &[Row<'_>], threads: usize, embeddings: &mut [f32]) {
    let width = table.weights.shape()[0];
    in_bands(embeddings, width, threads_for_rows(rows.len(), threads), |first, band| {
        look_up(table, scales, &rows[first..][..band.len() / width], band);
    });
}

fn look_up(table: &Linear, scales: &[f32], rows: &[Row<'_>], embeddings: &mut [f32]) {
    let width = table.weights.shape()[0];
    for (row, embedding) in rows.iter().zip(embeddings.chunks_exact_mut(width)) {
        match *row {
            Row::Token(token, _) => table.weights.decode_row(token.0 as usize, embedding),
            Row::Embedding(values, _) => embedding.copy_from_slice(values),
        }
    }
    for lora in &table.adapters {
        let Some(scale) = scales.get(lora.adapter).map(|scale| scale * lora.scale).filter(|&scale| scale != 0.0) else {
            continue;
        };
        let rank = lora.a.shape()[0];
        let (mut a, mut b) = (vec![0.0; rank], vec![0.0; rank * width]);
        b.chunks_exact_mut(rank).enumerate().for_each(|(row, values)| lora.b.decode_row(row, values));
        for (row, embedding) in rows.iter().zip(embeddings.chunks_exact_mut(width)) {
            let Row::Token(token, _) = row else { continue };
            lora.a.decode_row(token.0 as usize, &mut a);
            for (value, b) in embedding.iter_mut().zip(b.chunks_exact(rank)) {
                *value += scale * a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
            }
        }
    }
}
