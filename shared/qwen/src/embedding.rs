//! Looks tokens up in the embedding table, which stays in host memory.

use sublet_ggml::{Result, Row};

use crate::reader::Linear;

/// Below this many rows for each, threads cost more than they save.
const ROWS_PER_THREAD: usize = 128;

/// Has threads fill `values`, which has equally many for each of `rows`.
pub(crate) fn in_shares<T: Sync>(
    rows: &[T],
    threads: usize,
    values: &mut [f32],
    fill: impl Fn(&[T], &mut [f32]) -> Result<()> + Sync,
) -> Result<()> {
    let (width, share) = (values.len() / rows.len(), rows.len().div_ceil(threads.max(1)).max(ROWS_PER_THREAD));
    let (mut shares, fill) = (rows.chunks(share).zip(values.chunks_mut(share * width)), &fill);
    let own = shares.next();
    std::thread::scope(|scope| {
        let others: Vec<_> = shares.map(|(rows, values)| scope.spawn(move || fill(rows, values))).collect();
        own.into_iter().try_for_each(|(rows, values)| fill(rows, values))?;
        others.into_iter().try_for_each(|thread| thread.join().expect("a look-up does not panic"))
    })
}

/// Fills `embeddings` with a row for each of `rows`, whose tokens and widths have been checked.
pub(crate) fn embed(table: &Linear, scales: &[f32], rows: &[Row<'_>], threads: usize, embeddings: &mut [f32]) {
    let _ = in_shares(rows, threads, embeddings, |rows, embeddings| {
        look_up(table, scales, rows, embeddings);
        Ok(())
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
