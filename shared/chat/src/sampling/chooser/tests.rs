//! The shortlist must never change a choice, and must be enough for the usual settings.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::sampling::{Shortlist, scores};

const SIZE: usize = 300;
const CONTEXT: TokenCount = TokenCount(4096);

struct Row {
    logits: Vec<f32>,
    best: Vec<(Token, f32)>,
    floor: f32,
    is_summed: bool,
    copied: bool,
}

impl Row {
    fn new(logits: &[f32], listed: usize) -> Self {
        // Reversed, so that the shortlist breaks ties the other way than the chooser does.
        let mut best: Vec<_> = (0..logits.len()).rev().map(|id| (Token(id as i32), logits[id])).collect();
        best.sort_by(|one, other| other.1.total_cmp(&one.1));
        let floor = best[listed].1;
        best.truncate(listed);
        best.reverse();
        Self { logits: logits.to_vec(), best, floor, is_summed: true, copied: false }
    }

    /// As the stock runner's, whose sum is not known.
    fn unsummed(logits: &[f32], listed: usize) -> Self {
        Self { is_summed: false, ..Self::new(logits, listed) }
    }
}

impl Logits for Row {
    fn shortlist(&mut self, count: usize) -> Shortlist<'_> {
        let (left_out, candidates) = self.best.split_at(self.best.len().saturating_sub(count));
        Shortlist { candidates, floor: left_out.last().map_or(self.floor, |&(_, logit)| logit) }
    }

    fn log_total(&mut self) -> Option<f64> {
        self.is_summed.then(|| self.logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() + 2e-6)
    }

    fn all(&mut self) -> &[f32] {
        self.copied = true;
        &self.logits
    }
}

fn chooser(settings: &Sampling, biases: &[(Token, f32)]) -> Chooser {
    Chooser::new(settings, biases.to_vec(), SIZE, CONTEXT, None).unwrap()
}

fn random_row(random: &mut StdRng, steps: u32) -> Vec<f32> {
    (0..SIZE).map(|_| random.random_range(0..steps) as f32 / steps as f32 * 12.0 - 4.0).collect()
}

/// As a trained model's: the best few tokens have most of the weight.
fn peaked_row(random: &mut StdRng) -> Vec<f32> {
    (0..SIZE).map(|_| -2.5 * random.random_range(1e-4..1_f32).ln()).collect()
}

fn one_of<T: Clone + std::fmt::Debug + 'static>(values: &[T]) -> impl Strategy<Value = T> + use<T> {
    proptest::sample::select(values.to_vec())
}

prop_compose! {
    fn settings()(
        seed in 0..1000_i64,
        temperature in one_of(&[0.0, 0.7, 1.5]),
        top_k in one_of(&[0, 1, 5, 20, 40, 1000]),
        (top_p, min_p, typical_p) in (one_of(&[1.0, 0.9]), one_of(&[0.0, 0.05]), one_of(&[1.0, 1.0, 0.8])),
        (repeat_penalty, presence_penalty) in (one_of(&[1.0, 1.3, 0.7]), one_of(&[0.0, 1.5, -1.0])),
        (frequency_penalty, dry_multiplier) in (one_of(&[0.0, 0.5]), one_of(&[0.0, 0.8])),
        (xtc_probability, top_n_sigma) in (one_of(&[0.0, 0.0, 0.5]), one_of(&[-1.0, -1.0, 1.0])),
        samplers in prop_oneof![Just(Sampling::default().samplers), Just(Sampling::default().samplers).prop_shuffle()],
    ) -> Sampling {
        Sampling {
            seed, temperature, top_k, top_p, min_p, typical_p, repeat_penalty, presence_penalty, frequency_penalty,
            dry_multiplier, xtc_probability, top_n_sigma, samplers, ..Sampling::default()
        }
    }
}

/// Bans the multiples of a number, and lists some of those among its contenders, in no order and some twice.
struct Listing(i32);

impl Filter for Listing {
    fn allows(&mut self, token: Token) -> bool {
        token.0 % self.0 != 0
    }

    fn contenders(&mut self) -> Option<Vec<Token>> {
        Some((0..SIZE as i32).rev().filter(|id| id % self.0 != 0).chain(0..20).map(Token).collect())
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_shortlist_or_a_list_of_contenders_gives_the_tokens_of_the_whole_row(
        settings in settings(),
        biases in proptest::collection::vec(((0..SIZE as i32).prop_map(Token), one_of(&[-3.0, f32::NEG_INFINITY, 6.0])), 0..3),
        steps in one_of(&[40, 1 << 20]),
        banned_every in one_of(&[2, 7, 1000]),
    ) {
        let mut random = StdRng::seed_from_u64(settings.seed as u64);
        let (mut short, mut whole) = (chooser(&settings, &biases), chooser(&settings, &biases));
        let mut narrowed = chooser(&settings, &biases);
        let mut allowed = |token: Token| token.0 % banned_every != 0;
        let logits = random_row(&mut random, steps);
        for _ in 0..20 {
            let token = short.choose(&mut Row::new(&logits, 64), &mut allowed).unwrap();
            prop_assert_eq!(token, whole.choose(&mut Row::new(&logits, 0), &mut allowed).unwrap());
            prop_assert_eq!(token, narrowed.choose(&mut Row::new(&logits, 0), &mut Listing(banned_every)).unwrap());
            prop_assert_eq!(short.survivors(), whole.survivors());
            prop_assert_eq!(narrowed.survivors(), whole.survivors());
            narrowed.accept(token);
            short.accept(token);
            whole.accept(token);
        }
    }

    #[test]
    fn so_it_does_with_no_top_k_and_a_peaked_row(
        settings in settings(), listed in 1..100_usize, min_keep in one_of(&[0, 0, 3]), banned in 0..SIZE as i32,
        is_summed in any::<bool>(),
    ) {
        let (settings, bans) = (Sampling { top_k: 0, min_keep, ..settings }, [(Token(banned), f32::NEG_INFINITY)]);
        let (mut short, mut whole) = (chooser(&settings, &bans), chooser(&settings, &bans));
        let logits = peaked_row(&mut StdRng::seed_from_u64(settings.seed as u64));
        for _ in 0..20 {
            let token = short.choose(&mut Row { is_summed, ..Row::new(&logits, listed) }, &mut Everything).unwrap();
            prop_assert_eq!(token, whole.choose(&mut Row::unsummed(&logits, 0), &mut Everything).unwrap());
            prop_assert_eq!(short.survivors(), whole.survivors());
            let [(own, others), (wanted, wanted_others)] =
                [Row::new(&logits, listed), Row::unsummed(&logits, 0)].map(|mut row| scores::of_model(&mut row, token, 5).unwrap());
            let agree = |((token, one), (other, wanted)): (&(Token, f32), &(Token, f32))| token == other && (one - wanted).abs() < 1e-5;
            prop_assert!((own - wanted).abs() < 1e-5 && others.len() == 5 && others.iter().zip(&wanted_others).all(agree));
            short.accept(token);
            whole.accept(token);
        }
    }

    #[test]
    fn the_split_chain_chooses_as_the_unsplit_one_does(settings in settings()) {
        // Without `top_k` first, the order of the candidates is llama.cpp's own business.
        let seed = settings.seed as u32;
        let stages = settings.samplers.iter().map(|&kind| Stage::new(kind, &settings, seed, None));
        let mut stages: Vec<_> = stages.chain([Stage::draw(seed)]).map(Result::unwrap).collect();
        let mut split = chooser(&settings, &[]);
        let logits = random_row(&mut StdRng::seed_from_u64(seed.into()), 1 << 24);
        for _ in 0..20 {
            let mut all: Vec<_> =
                (0..).zip(&logits).map(|(id, &logit)| Candidate { token: Token(id), logit, probability: 0.0 }).collect();
            let place = Stage::apply(&mut stages, &mut all, false).unwrap();
            let token = split.choose(&mut Row::new(&logits, 64), &mut |_| true).unwrap();
            prop_assert_eq!(token, all[place].token);
            split.accept(token);
            stages.iter_mut().for_each(|stage| stage.accept(token));
        }
    }
}

#[test]
fn the_usual_settings_never_copy_the_row() {
    let qwen = Sampling { top_k: 20, presence_penalty: 1.5, ..Sampling::default() };
    let greedy = Sampling { top_k: 0, temperature: 0.0, ..Sampling::default() };
    let mut random = StdRng::seed_from_u64(1);
    for settings in [Sampling::default(), qwen, greedy] {
        let mut chooser = chooser(&Sampling { seed: 1, ..settings }, &[(Token(7), f32::NEG_INFINITY)]);
        for _ in 0..100 {
            let mut row = Row::new(&random_row(&mut random, 1 << 20), 64);
            let token = chooser.choose(&mut row, &mut |_| true).unwrap();
            chooser.accept(token);
            assert!(!row.copied);
        }
    }
}

#[test]
fn top_p_or_min_p_alone_and_logprobs_seldom_copy_the_row() {
    let mut random = StdRng::seed_from_u64(1);
    for (top_p, min_p, presence_penalty) in [(0.95, 0.0, 0.0), (0.8, 0.0, 1.5), (1.0, 0.05, 0.0)] {
        let settings = Sampling { seed: 1, top_k: 0, top_p, min_p, presence_penalty, ..Sampling::default() };
        let mut chooser = chooser(&settings, &[(Token(7), f32::NEG_INFINITY)]);
        let copies = (0..100).filter(|_| {
            let mut row = Row::new(&peaked_row(&mut random), 80);
            let token = chooser.choose(&mut row, &mut Everything).unwrap();
            chooser.accept(token);
            scores::of_model(&mut row, token, 5).unwrap();
            row.copied
        });
        assert!(copies.count() <= 20, "{settings:?}");
    }
}

#[test]
fn min_p_after_top_p_spares_the_row_however_long_the_nucleus_is() {
    let logits: Vec<_> = (0..SIZE).map(|rank| -0.9 * (rank as f32).ln_1p()).collect();
    for (min_p, is_copied) in [(0.05, false), (0.0, true)] {
        for mut row in [Row::new(&logits, 80), Row::unsummed(&logits, 80)] {
            let mut chooser = chooser(&Sampling { top_k: 0, top_p: 0.95, min_p, ..Sampling::default() }, &[]);
            chooser.choose(&mut row, &mut Everything).unwrap();
            assert_eq!(row.copied, is_copied);
        }
    }
}

#[test]
fn a_nucleus_whose_edge_the_devices_sum_cannot_tell_is_that_of_the_exact_sum() {
    let logits: Vec<_> = (0..100_000).map(|id| -1.1 * ((id * 7919 % 100_000) as f32).ln_1p()).collect();
    let mut row = Row::new(&logits, 80);
    for top_p in [0.6, 0.8, 0.9, 0.99] {
        let settings = Sampling { top_k: 0, top_p, min_p: 0.0, temperature: 1.0, ..Sampling::default() };
        let mut chooser = Chooser::new(&settings, Vec::new(), logits.len(), CONTEXT, None).unwrap();
        chooser.choose(&mut row, &mut Everything).unwrap();
        let mut wanted = distribution(&logits, &settings, &[]).into_iter().map(|(token, _)| token);
        assert!(chooser.survivors().iter().map(|survivor| survivor.token).eq(&mut wanted), "{top_p}");
    }
}

/// The tokens that can follow `history`, best first, with their probabilities. It takes the stages by their definitions.
fn distribution(logits: &[f32], with: &Sampling, history: &[Token]) -> Vec<(Token, f64)> {
    let penalised = |(token, &logit): (Token, &f32)| {
        let times = history.iter().filter(|&&earlier| earlier == token).count() as f32;
        let scaled = if logit > 0.0 { logit / with.repeat_penalty } else { logit * with.repeat_penalty };
        let lowered = scaled - with.presence_penalty - times * with.frequency_penalty;
        (token, f64::from(if times > 0.0 { lowered } else { logit }).exp())
    };
    let total = |weights: &[(Token, f64)]| weights.iter().map(|(_, weight)| weight).sum::<f64>();
    let mut kept: Vec<_> = (0..).map(Token).zip(logits).map(penalised).collect();
    kept.sort_by(|one, other| other.1.total_cmp(&one.1));
    kept.truncate(if with.top_k > 0 { with.top_k as usize } else { usize::MAX });
    let (mut missing, least) = (f64::from(with.top_p) * total(&kept), f64::from(with.min_p) * kept[0].1);
    kept.retain(|&(_, weight)| {
        missing -= weight;
        missing + weight > 0.0 && weight >= least
    });
    kept.iter_mut().for_each(|(_, weight)| *weight = weight.powf(f64::from(with.temperature).recip()));
    let total = total(&kept);
    kept.into_iter().map(|(token, weight)| (token, weight / total)).collect()
}

/// Whether Pearson's test takes `counts` for draws from `distribution`. It errs about once in a thousand.
fn fits(counts: &[usize], distribution: &[(Token, f64)]) -> bool {
    let (draws, count) = (counts.iter().sum::<usize>(), |token: Token| counts[token.0 as usize]);
    let misfit = |&(token, chance): &(Token, f64)| (count(token) as f64 / draws as f64 - chance).powi(2) / chance;
    let (chi_squared, freedom) = (draws as f64 * distribution.iter().map(misfit).sum::<f64>(), distribution.len() - 1);
    distribution.iter().map(|&(token, _)| count(token)).sum::<usize>() == draws
        && chi_squared < freedom as f64 + 4.0 * (2.0 * freedom as f64).sqrt()
}

#[test]
fn tokens_have_the_distribution_of_the_whole_row_on_every_path() {
    const DRAWS: usize = 8000;
    let token_of = |rank: usize| rank * 7 % SIZE;
    let mut logits = vec![0.0; SIZE];
    (0..SIZE).for_each(|rank| logits[token_of(rank)] = 6.0 - 1.5 * (rank as f32 + 3.0).ln());
    let history = [0, 1, 1, 1, 4, 30, 200].map(|rank| Token(token_of(rank) as i32));
    let open = || Sampling { seed: 1, top_k: 0, top_p: 1.0, min_p: 0.0, temperature: 1.0, ..Sampling::default() };
    let penalised = || Sampling { presence_penalty: 0.8, frequency_penalty: 0.3, repeat_penalty: 1.1, ..open() };
    for (settings, is_copied) in [
        (Sampling { top_k: 20, temperature: 0.7, ..open() }, false),
        (Sampling { top_k: 20, top_p: 0.9, min_p: 0.02, ..penalised() }, false),
        (Sampling { top_p: 0.5, temperature: 1.3, ..open() }, false),
        (Sampling { top_p: 0.85, ..open() }, false),
        (Sampling { top_p: 0.4, ..penalised() }, false),
        (Sampling { top_p: 0.99, min_p: 0.05, ..open() }, false),
        (Sampling { min_p: 0.03, temperature: 0.8, ..open() }, false),
        (Sampling { top_k: 100, ..open() }, true),
        (Sampling { top_p: 0.95, ..penalised() }, true),
        (Sampling { min_p: 0.004, ..open() }, true),
        (Sampling { top_k: 20, presence_penalty: -1.0, ..open() }, true),
        (Sampling { temperature: 1.2, ..open() }, true),
    ] {
        let (mut chooser, mut row, mut counts) = (chooser(&settings, &[]), Row::new(&logits, 80), [0; SIZE]);
        chooser.read_prompt(&history);
        (0..DRAWS).for_each(|_| counts[chooser.choose(&mut row, &mut Everything).unwrap().0 as usize] += 1);
        assert_eq!(row.copied, is_copied, "{settings:?}");
        assert!(fits(&counts, &distribution(&logits, &settings, &history)), "{settings:?}");
        let colder = Sampling { temperature: 0.85 * settings.temperature, ..settings };
        assert!(!fits(&counts, &distribution(&logits, &colder, &history)), "{colder:?}");
    }
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    for (bad, listed) in [(f32::NAN, 0), (f32::NAN, 64), (f32::INFINITY, 0), (f32::INFINITY, 64)] {
        let mut logits = vec![0.0; SIZE];
        logits[5] = bad;
        let result = chooser(&Sampling::default(), &[]).choose(&mut Row::new(&logits, listed), &mut |_| true);
        assert!(matches!(result, Err(Error::Internal(_))), "{result:?}");
    }
}

#[test]
fn banning_every_token_is_an_error() {
    let bans: Vec<_> = (0..SIZE as i32).map(|id| (Token(id), f32::NEG_INFINITY)).collect();
    for (top_k, mirostat) in [(40, 0), (0, 0), (40, 1), (40, 2)] {
        let mut chooser = chooser(&Sampling { top_k, mirostat, ..Sampling::default() }, &bans);
        let result = chooser.choose(&mut Row::new(&[0.0; SIZE], 64), &mut |_| true);
        assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
    }
}

#[test]
fn a_tiny_temperature_and_a_huge_bias_take_the_best_token() {
    for temperature in [1e-30, 1e-5, 0.5] {
        let mut chooser = chooser(&Sampling { temperature, ..Sampling::default() }, &[(Token(9), f32::MAX); 2]);
        assert_eq!(chooser.choose(&mut Row::new(&[1.0; SIZE], 64), &mut |_| true), Ok(Token(9)));
    }
}
