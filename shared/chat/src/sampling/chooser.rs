//! The chain of samplers, split so that it can run on a shortlist.
//!
//! The chain starts with stages that change each logit on its own: biases and penalties. Then, usually, a stage keeps
//! only the best few. If those stages raise no logit, and that many stay above the shortlist's floor, no token outside
//! the shortlist can be among them. Either way the rest of the chain sees the same tokens in the same order.
//! `min_p` keeps those near the best, and `top_p` a share of the whole row's weight, which the device has summed.

use std::collections::BTreeMap;

use sublet_domain::{Error, SamplerKind, Sampling, Token, TokenCount};
use sublet_llama::{Candidate, Stage, Vocabulary};

use super::logits::{self, Logits};
use super::nucleus::{Nucleus, weight};
use super::rank::best;
use super::row;
use super::token_set::TokenSet;

/// The lowest temperature that is not zero, and the highest logit. Their quotient is still a number.
const COLDEST: f32 = 1e-6;
const HIGHEST_LOGIT: f32 = 1e30;
/// Each breaker costs a pass over the vocabulary.
const MOST_BREAKERS: usize = 64;
const MOST_SAMPLERS: usize = 32;
/// The infill sampler compares each candidate with each.
const MOST_FOR_INFILL: i32 = 128;
/// The device's sum of a row's weights is off by less than this share.
const SUM_ERROR: f64 = 1e-5;
/// `top_p` and `min_p` mostly keep fewer tokens than this.
const USUAL_SURVIVORS: usize = 12;

/// Says which tokens may be chosen.
pub(super) trait Filter {
    fn allows(&mut self, token: Token) -> bool;

    /// Tokens among which are all that it allows, if it can tell without looking at each.
    fn contenders(&mut self) -> Option<Vec<Token>> {
        None
    }

    fn allows_all(&self) -> bool {
        false
    }
}

pub(super) struct Everything;

impl Filter for Everything {
    fn allows(&mut self, _: Token) -> bool {
        true
    }

    fn allows_all(&self) -> bool {
        true
    }
}

/// Which tokens can matter to the stages that compare them.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Keep {
    All,
    Best(usize),
    /// Cutting it out takes the place of the first stage.
    Nucleus(Nucleus),
    /// Those whose logits are within this distance of the best.
    Near(f32),
}

impl<F: FnMut(Token) -> bool> Filter for F {
    fn allows(&mut self, token: Token) -> bool {
        self(token)
    }
}

pub(super) struct Chooser {
    biases: BTreeMap<Token, f32>,
    /// The penalties that come before any stage that compares tokens.
    lead: Vec<Stage>,
    /// Whether biases and `lead` raise no logit.
    only_lowers: bool,
    /// The most tokens whose logits they change.
    most_changed: usize,
    /// The tokens that have a bias, or that `lead` has been shown. No other's logit is changed.
    changeable: TokenSet,
    keep: Keep,
    rest: Vec<Stage>,
    /// How many tokens the penalties look back.
    memory: usize,
    candidates: Vec<Candidate>,
    /// A whole row, after biases and `lead`.
    row: Vec<f32>,
}

impl Chooser {
    pub(super) fn new(
        settings: &Sampling,
        bias_list: Vec<(Token, f32)>,
        size: usize,
        context: TokenCount,
        vocabulary: Option<&Vocabulary>,
    ) -> Result<Self, Error> {
        let settings = &checked(settings, context)?;
        // All ones would tell llama.cpp to pick a seed of its own.
        let seed =
            if settings.seed < 0 { rand::random::<u32>() >> 1 } else { (settings.seed as u32).min(u32::MAX - 1) };
        let order = if settings.mirostat == 0 { &settings.samplers[..] } else { &[SamplerKind::Temperature] };
        let active: Vec<_> = order.iter().copied().filter(|&kind| has_effect(kind, settings)).collect();
        let is_penalty = |kind: &&SamplerKind| matches!(kind, SamplerKind::Penalties | SamplerKind::Dry);
        let (lead, rest) = active.split_at(active.iter().take_while(is_penalty).count());

        let draw = match settings.mirostat {
            0 if order.contains(&SamplerKind::AdaptiveP) => Stage::new(SamplerKind::AdaptiveP, settings, seed, None),
            0 => Stage::draw(seed),
            _ => Stage::mirostat(settings, seed, size),
        };
        let stage = |&kind: &SamplerKind| Stage::new(kind, settings, seed, vocabulary);
        let failed = |error: sublet_llama::Error| Error::Internal(error.to_string());

        let mut biases = BTreeMap::new();
        for (token, bias) in bias_list {
            *biases.entry(token).or_insert(0.0) += bias.min(HIGHEST_LOGIT);
        }
        let lowers = |kind: &SamplerKind| match kind {
            SamplerKind::Dry => settings.dry_multiplier >= 0.0,
            _ => settings.repeat_penalty >= 1.0 && settings.presence_penalty.min(settings.frequency_penalty) >= 0.0,
        };
        let reach = |kind: &SamplerKind| match kind {
            SamplerKind::Dry => settings.dry_penalty_last_n as usize,
            _ => settings.repeat_last_n as usize,
        };
        let keep = which_matter(rest, settings, size);
        let rest = &rest[usize::from(matches!(keep, Keep::Nucleus(_)))..];
        let mut changeable = TokenSet::new(size);
        biases.keys().for_each(|&token| changeable.insert(token));
        Ok(Self {
            changeable,
            most_changed: biases.len() + lead.iter().map(reach).sum::<usize>(),
            only_lowers: biases.values().all(|&bias| bias <= 0.0) && lead.iter().all(lowers),
            biases,
            lead: lead.iter().map(stage).collect::<Result<_, _>>().map_err(failed)?,
            keep,
            rest: rest.iter().map(stage).chain([draw]).collect::<Result<_, _>>().map_err(failed)?,
            memory: settings.repeat_last_n.max(settings.dry_penalty_last_n) as usize,
            candidates: Vec::new(),
            row: Vec::new(),
        })
    }

    pub(super) fn read_prompt(&mut self, tokens: &[Token]) {
        tokens[tokens.len().saturating_sub(self.memory)..].iter().for_each(|&token| self.accept(token));
    }

    pub(super) fn accept(&mut self, token: Token) {
        self.lead.iter_mut().chain(&mut self.rest).for_each(|stage| stage.accept(token));
        if !self.lead.is_empty() {
            self.changeable.insert(token);
        }
    }

    /// Draws one of the tokens that `allowed` lets through.
    pub(super) fn choose(&mut self, logits: &mut dyn Logits, allowed: &mut dyn Filter) -> Result<Token, Error> {
        let likely = match self.keep {
            // Penalties may push as many down, and a ban or two.
            Keep::Best(count) => count * if self.lead.is_empty() { 1 } else { 2 } + 2,
            _ => USUAL_SURVIVORS,
        };
        if !self.gather_from_shortlist(logits, likely, allowed)?
            && !self.gather_from_shortlist(logits, usize::MAX, allowed)?
        {
            self.gather_from_row(logits, allowed)?;
        }
        if self.candidates.is_empty() {
            return Err(Error::Invalid("the grammar and the logit biases leave no token to choose".into()));
        }
        let drawn =
            Stage::apply(&mut self.rest, &mut self.candidates, matches!(self.keep, Keep::Best(_) | Keep::Nucleus(_)));
        let drawn = drawn.map(|place| self.candidates[place]).filter(|candidate| !candidate.probability.is_nan());
        let drawn = drawn.ok_or_else(|| Error::Invalid("the sampling settings leave no token to choose".into()))?;
        Ok(drawn.token)
    }

    /// Takes `token` as the only choice.
    pub(super) fn impose(&mut self, token: Token) -> Token {
        self.candidates.clear();
        self.candidates.push(Candidate { token, logit: 0.0, probability: 1.0 });
        token
    }

    /// What the last token was drawn from.
    pub(super) fn survivors(&self) -> &[Candidate] {
        &self.candidates
    }

    fn gather_from_shortlist(
        &mut self,
        logits: &mut dyn Logits,
        length: usize,
        allowed: &mut dyn Filter,
    ) -> Result<bool, Error> {
        let is_nucleus = matches!(self.keep, Keep::Nucleus(_));
        // What a filter takes from the weight outside the shortlist cannot be known.
        if !self.only_lowers || self.keep == Keep::All || is_nucleus && !allowed.allows_all() {
            return Ok(false);
        }
        let log_total = is_nucleus.then(|| logits.log_total()).flatten();
        let shortlist = logits.shortlist(length);
        logits::check(shortlist.candidates.iter().map(|&(_, logit)| logit))?;
        self.candidates = self.adjusted(shortlist.candidates.iter().copied());
        // A token at the floor may tie with one outside the shortlist.
        let sure = self.candidates.iter().copied().filter(|candidate| candidate.logit > shortlist.floor);
        let count = if let Keep::Best(count) = self.keep { count } else { self.candidates.len() };
        let mut ranked = best(sure, count, |token| allowed.allows(token));
        let Some(top) = ranked.first().map(|best| best.logit) else { return Ok(false) };
        let size = match self.keep {
            Keep::Nucleus(nucleus) => {
                let listed: f64 = self.candidates.iter().map(|candidate| weight(candidate.logit, top)).sum();
                let totals = log_total.map_or(listed..=f64::INFINITY, |log_total| {
                    let all = (log_total - f64::from(top)).exp();
                    let unlisted = all - shortlist.candidates.iter().map(|&(_, logit)| weight(logit, top)).sum::<f64>();
                    let changed = self.most_changed.min(self.changeable.tokens().len()) as f64;
                    let least_unlisted = (unlisted - changed * weight(shortlist.floor, top)).max(0.0);
                    listed + least_unlisted - SUM_ERROR * all..=listed + unlisted + SUM_ERROR * all
                });
                nucleus.sure_size(&ranked, &totals)
            }
            Keep::Near(distance) => {
                // Its stage leaves them in the order in which they come, and the draw follows that.
                ranked.sort_unstable_by_key(|candidate| candidate.token);
                (top - distance > shortlist.floor).then_some(ranked.len())
            }
            _ => (ranked.len() == count).then_some(count),
        };
        ranked.truncate(size.unwrap_or(0));
        self.candidates = ranked;
        Ok(size.is_some())
    }

    /// The candidates after biases and `lead`, in the same order.
    fn adjusted(&mut self, logits: impl Iterator<Item = (Token, f32)>) -> Vec<Candidate> {
        let bias = |token| self.biases.get(&token).unwrap_or(&0.0);
        let biased = logits.map(|(token, logit)| Candidate { token, logit: logit + bias(token), probability: 0.0 });
        let mut candidates = biased.collect();
        Stage::apply(&mut self.lead, &mut candidates, false);
        candidates.iter_mut().for_each(|candidate| candidate.logit = bounded(candidate.logit));
        candidates
    }

    fn gather_from_row(&mut self, logits: &mut dyn Logits, allowed: &mut dyn Filter) -> Result<(), Error> {
        let log_total = (matches!(self.keep, Keep::Nucleus(_)) && allowed.allows_all()).then(|| logits.log_total());
        let given = logits.all();
        logits::check(given.iter().copied())?;
        let with_logit = |&token: &Token| Some((token, *given.get(token.0 as usize)?));
        let contenders = allowed.contenders().map(|mut tokens| {
            tokens.sort();
            tokens.dedup();
            tokens
        });
        let apart: Vec<_> =
            contenders.as_deref().unwrap_or(self.changeable.tokens()).iter().filter_map(with_logit).collect();
        let adjusted = self.adjusted(apart.iter().copied());
        if let (Keep::Best(count), Some(_)) = (self.keep, &contenders) {
            self.candidates = best(adjusted.into_iter(), count, |token| allowed.allows(token));
            return Ok(());
        }
        self.row.clear();
        match contenders {
            Some(_) => self.row.resize(given.len(), f32::NEG_INFINITY),
            None => self.row.extend(given.iter().map(|&logit| logit.min(HIGHEST_LOGIT))),
        }
        adjusted.iter().for_each(|candidate| self.row[candidate.token.0 as usize] = candidate.logit);
        if let Keep::Best(count) = self.keep {
            let all =
                self.row.iter().zip(0..).map(|(&logit, id)| Candidate { token: Token(id), logit, probability: 0.0 });
            self.candidates = best(all, count, |token| allowed.allows(token));
            return Ok(());
        }
        if !allowed.allows_all() {
            let possible = self.row.iter_mut().zip(0..).filter(|(logit, _)| **logit > f32::NEG_INFINITY);
            possible.filter(|&(_, id)| !allowed.allows(Token(id))).for_each(|(logit, _)| *logit = f32::NEG_INFINITY);
        }
        let top = row::top(&self.row);
        match self.keep {
            Keep::Nucleus(nucleus) => {
                let totals = log_total.flatten().and_then(|log_total| {
                    let all = (log_total - f64::from(top)).exp();
                    let moved =
                        apart.iter().zip(&adjusted).map(|(old, new)| weight(new.logit, top) - weight(old.1, top));
                    let total = all + moved.sum::<f64>();
                    let error = SUM_ERROR * all.max(total);
                    // If most of the weight has been banned, the device's sum says little of the rest.
                    (all < 10.0 * total).then_some(total - error..=total + error)
                });
                nucleus.cut(&self.row, top, totals, &mut self.candidates);
            }
            Keep::Near(distance) => row::gather(&self.row, top - distance, &mut self.candidates),
            _ => row::gather(&self.row, f32::MIN, &mut self.candidates),
        }
        Ok(())
    }
}

fn bounded(logit: f32) -> f32 {
    // Absurd penalties can make a logit that is no number. That bans the token.
    if logit.is_nan() { f32::NEG_INFINITY } else { logit.min(HIGHEST_LOGIT) }
}

fn has_effect(kind: SamplerKind, with: &Sampling) -> bool {
    match kind {
        SamplerKind::Penalties => {
            with.repeat_last_n > 0
                && (with.repeat_penalty, with.presence_penalty, with.frequency_penalty) != (1.0, 0.0, 0.0)
        }
        SamplerKind::Dry => with.dry_multiplier != 0.0 && with.dry_penalty_last_n > 0,
        SamplerKind::TopNSigma => with.top_n_sigma > 0.0,
        SamplerKind::TopK => with.top_k > 0,
        SamplerKind::TypP => with.typical_p < 1.0,
        SamplerKind::TopP => with.top_p < 1.0,
        SamplerKind::MinP => with.min_p > 0.0,
        SamplerKind::Xtc => with.xtc_probability > 0.0 && with.xtc_threshold <= 0.5,
        SamplerKind::Temperature | SamplerKind::Infill => true,
        // It draws, so it runs last wherever it is named.
        SamplerKind::AdaptiveP => false,
    }
}

fn which_matter(stages: &[SamplerKind], with: &Sampling, size: usize) -> Keep {
    use SamplerKind::{MinP, Temperature, TopK, TopNSigma, TopP};
    let decisive = stages.iter().find(|kind| !matches!(kind, TopNSigma | TopK | TopP | MinP));
    if decisive == Some(&Temperature) && with.temperature <= 0.0 && with.dynatemp_range <= 0.0 {
        return Keep::Best(1);
    }
    // With a little to spare for rounding.
    let near = (with.min_keep <= 1 && with.min_p < 1.0).then(|| 0.01 - with.min_p.ln());
    match stages.first() {
        Some(TopK) => Keep::Best(size.min(with.top_k as usize)),
        Some(TopP) => {
            let reach = near.filter(|_| stages.get(1) == Some(&MinP)).unwrap_or(f32::INFINITY);
            Keep::Nucleus(Nucleus { share: with.top_p, least: with.min_keep.max(1) as usize, reach })
        }
        Some(MinP) => near.map_or(Keep::All, Keep::Near),
        _ => Keep::All,
    }
}

/// The settings within the ranges that llama.cpp's stages can bear.
fn checked(settings: &Sampling, context: TokenCount) -> Result<Sampling, Error> {
    let refuse = |message: String| Err(Error::Invalid(message));
    if !(settings.repeat_penalty.is_normal() && settings.repeat_penalty > 0.0) {
        return refuse("repeat_penalty must be greater than 0".into());
    }
    if settings.mirostat > 2 {
        return refuse("mirostat must be 0, 1 or 2".into());
    }
    if settings.dry_sequence_breakers.len() > MOST_BREAKERS {
        return refuse(format!("dry_sequence_breakers may have at most {MOST_BREAKERS} entries"));
    }
    if settings.samplers.len() > MOST_SAMPLERS {
        return refuse(format!("samplers may have at most {MOST_SAMPLERS} entries"));
    }
    let first = settings.samplers.iter().find(|kind| matches!(kind, SamplerKind::TopK | SamplerKind::Infill));
    let is_narrowed = first == Some(&SamplerKind::TopK) && (1..=MOST_FOR_INFILL).contains(&settings.top_k);
    if settings.samplers.contains(&SamplerKind::Infill) && !is_narrowed {
        return refuse(format!("the infill sampler must follow a top_k of 1 to {MOST_FOR_INFILL}"));
    }
    // The stages allocate their whole window at once.
    let window = |tokens: i32| u32::try_from(tokens).unwrap_or(u32::MAX).min(context.0) as i32;
    Ok(Sampling {
        temperature: if settings.temperature < COLDEST { 0.0 } else { settings.temperature },
        dynatemp_range: if settings.mirostat == 0 { settings.dynatemp_range } else { 0.0 },
        repeat_last_n: window(settings.repeat_last_n),
        dry_penalty_last_n: window(settings.dry_penalty_last_n),
        ..settings.clone()
    })
}

#[cfg(test)]
mod tests;
