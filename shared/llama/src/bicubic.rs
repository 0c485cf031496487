//! Pillow's bicubic scaling, to the bit, and from there to an encoder's floats. mtmd does the same on one core, with a
//! copy of the picture for each step.

use std::borrow::Cow;

use sublet_ggml::{in_bands, threads_for};

/// Weights are in fixed point.
const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// What the encoder takes for each byte of each colour.
pub(crate) type Levels = [[f32; 256]; 3];

/// The run of old pixels that a new one is made of, along one axis.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

/// Fills `scaled`, of `new` width and height, from `rgb`. Both are rows of packed colours.
pub(crate) fn scale(rgb: &[u8], old: [usize; 2], scaled: &mut [f32], new: [usize; 2], levels: &Levels) {
    let [across, down] = [0, 1].map(|axis| (old[axis] != new[axis]).then(|| taps(old[axis], new[axis])));
    let (old_row, new_row) = (old[0] * 3, new[0] * 3);
    in_bands(scaled, new_row, threads_for(scaled.len()), |first, band| {
        let rows = first..first + band.len() / new_row;
        let down = down.as_ref().map(|down| &down[rows.clone()]);
        let needed = down.and_then(|down| Some(down.first()?.first..down.last()?.end())).unwrap_or(rows);
        let mut source = Cow::from(&rgb[needed.start * old_row..needed.end * old_row]);
        if let Some(across) = &across {
            source = scale_across(&source, old_row, across).into();
        }
        let Some(down) = down else { return look_up(&source, levels, band) };
        let (mut sums, mut bytes) = (vec![0; new_row], vec![0; new_row]);
        for (taps, row) in down.iter().zip(band.chunks_exact_mut(new_row)) {
            sums.fill(HALF);
            let old_rows = source[(taps.first - needed.start) * new_row..].chunks_exact(new_row);
            for (&weight, old_row) in taps.weights.iter().zip(old_rows) {
                sums.iter_mut().zip(old_row).for_each(|(sum, &byte)| *sum += i32::from(byte) * weight);
            }
            bytes.iter_mut().zip(&sums).for_each(|(byte, &sum)| *byte = to_byte(sum));
            look_up(&bytes, levels, row);
        }
    });
}

fn scale_across(rgb: &[u8], row_length: usize, across: &[Taps]) -> Vec<u8> {
    let mut scaled = Vec::with_capacity(rgb.len() / row_length * across.len());
    for row in rgb.chunks_exact(row_length) {
        let pixels = row.as_chunks::<3>().0;
        scaled.extend(across.iter().map(|taps| {
            let [mut red, mut green, mut blue] = [HALF; 3];
            for (&weight, pixel) in taps.weights.iter().zip(&pixels[taps.first..]) {
                red += i32::from(pixel[0]) * weight;
                green += i32::from(pixel[1]) * weight;
                blue += i32::from(pixel[2]) * weight;
            }
            [to_byte(red), to_byte(green), to_byte(blue)]
        }));
    }
    scaled.into_flattened()
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

fn look_up(rgb: &[u8], [reds, greens, blues]: &Levels, floats: &mut [f32]) {
    for (pixel, &[red, green, blue]) in floats.as_chunks_mut().0.iter_mut().zip(rgb.as_chunks().0) {
        *pixel = [reds[red as usize], greens[green as usize], blues[blue as usize]];
    }
}

/// When shrinking, the filter widens to cover every old pixel.
fn taps(old: usize, new: usize) -> Vec<Taps> {
    let step = old as f64 / new as f64;
    let (reach, narrowing) = (2.0 * step.max(1.0), step.max(1.0).recip());
    let of_pixel = |pixel| {
        let centre = (pixel as f64 + 0.5) * step;
        let run = (centre - reach + 0.5) as usize..old.min((centre + reach + 0.5) as usize);
        let raw = run.clone().map(|tap| catmull_rom((tap as f64 - centre + 0.5) * narrowing));
        let total: f64 = raw.clone().sum();
        let weights = raw.map(|weight| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32);
        Taps { first: run.start, weights: weights.collect() }
    };
    (0..new).map(of_pixel).collect()
}

fn catmull_rom(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
        _ => 0.0,
    }
}

impl Taps {
    fn end(&self) -> usize {
        self.first + self.weights.len()
    }
}
