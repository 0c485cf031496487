//! The decoder's models, opened the same way to be measured and to serve, and the choice of their runner.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use sublet_domain::{DrafterKind, Token, TokenCount};
use sublet_llama::{Backend, Model, ModelSettings, RopeScaling, RopeSettings, Vocabulary};
use sublet_qwen::{Forms, Opened, PAGE, Settings};

use crate::config::{ModelConfig, Sizes};
use crate::error::Error;

/// Set to `1`, it gives every model to the stock runner.
const STOCK_RUNNER_VARIABLE: &str = "SUBLET_STOCK_RUNNER";

/// Models of one family pad their vocabularies differently, by up to this many tokens.
const PADDING: usize = 128;

const FOREIGN_HEAD: &str = "its MTP head belongs to another model; --spec-type draft-simple drafts with a whole model";

/// Whether models are opened with their weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Measure,
    Serve,
}

/// The model, and those that draft for it.
#[derive(Clone)]
pub(crate) struct Models {
    /// The model as llama.cpp has it. Beside Sublet's own runner, that is only its vocabulary and its header.
    pub text: Arc<Model>,
    /// The context that it was trained for, or that the scaling of its positions is meant for.
    pub trained_context: TokenCount,
    pub own: Option<Own>,
    /// Why the stock runner has a model of an architecture that Sublet's own may run.
    pub why_stock: Option<String>,
    /// The stock runner's head, which may be a part of the model itself.
    pub head: Option<Arc<Model>>,
    pub draft_model: Option<Arc<Model>>,
}

/// A model of Sublet's own runner, with its head.
#[derive(Clone)]
pub(crate) struct Own {
    pub model: Arc<sublet_qwen::Model>,
    pub forms: Forms,
}

impl Models {
    pub fn open(config: &ModelConfig, purpose: Purpose) -> Result<Self, Error> {
        let (began, backend) = (Instant::now(), Backend::init(&config.device)?);
        if backend.is_gpu() {
            tracing::info!("started CUDA in {:.2?}", began.elapsed());
        }
        // A large vocabulary takes a good part of the time that the weights do.
        let outline = config.forms.as_ref().filter(|forms| forms.cover_a_model()).map(|_| {
            let path = config.weights.path.clone();
            thread::spawn(move || Model::outline(backend, path))
        });
        let open = |settings: &ModelSettings| match purpose {
            Purpose::Measure => Model::unloaded(backend, settings).map(Arc::new),
            Purpose::Serve => Model::load(backend, settings).map(Arc::new),
        };
        let (weights, draft_weights) = (&config.weights, config.draft_weights.as_ref());
        let opened = match purpose {
            _ if std::env::var_os(STOCK_RUNNER_VARIABLE).is_some_and(|value| value == "1") => {
                Opened::Declined(format!("{STOCK_RUNNER_VARIABLE} is set"))
            }
            _ if config.reranks => Opened::Declined("it is to rerank".into()),
            Purpose::Measure => sublet_qwen::Model::unloaded(backend, weights, draft_weights)?,
            Purpose::Serve => sublet_qwen::Model::load(backend, weights, draft_weights)?,
        };
        let (own, why_stock) = match opened {
            Opened::Own(model) => (Some(Own::check(model.into(), config)), None),
            Opened::Foreign => (None, None),
            Opened::Declined(why) => (None, Some(why)),
        };
        let text = match (&own, outline.map(|thread| thread.join().expect("reading a header does not panic"))) {
            (Some(_), Some(outline)) => Arc::new(outline?),
            (Some(_), None) => Arc::new(Model::outline(backend, &weights.path)?),
            (None, _) => open(weights)?,
        };
        let head = (own.is_none() && text.has_mtp_head()).then(|| Arc::clone(&text));
        let took_file = own.as_ref().is_some_and(|own| own.model.took_head_file());
        let trained_context = scaled_context(&text, weights.rope);
        let mut models = Self { text, trained_context, own, why_stock, head, draft_model: None };
        if let Some(settings) = draft_weights.filter(|_| !took_file) {
            let refusal = |cause| Error::DraftModel { path: settings.path.clone(), cause };
            models.add_drafter(open(settings)?).map_err(refusal)?;
        }
        Ok(models)
    }

    fn add_drafter(&mut self, draft: Arc<Model>) -> Result<(), String> {
        let architecture = draft.architecture();
        if matches!(&*architecture, "eagle3" | "dflash") {
            return Err(format!("Sublet does not have the drafter draft-{architecture}"));
        }
        let shape = |model: &Model| (model.output_width(), model.vocabulary_size());
        if draft.has_mtp_head() && (self.own.is_some() || shape(&draft) != shape(&self.text)) {
            return Err(FOREIGN_HEAD.into());
        }
        if draft.is_assistant() && self.own.is_some() {
            return Err("the assistant belongs to another model".into());
        }
        let [ours, theirs] = [&self.text, &draft].map(|model| Vocabulary::new(Arc::clone(model)));
        // A base model and its tuned sibling may name their control tokens differently.
        let differs = |&token: &Token| {
            ours.piece(token) != theirs.piece(token) && !ours.is_control(token) && !theirs.is_control(token)
        };
        let differing = (0..ours.size().min(theirs.size())).map(|id| Token(id as i32)).filter(differs).count();
        let apart = differing + ours.size().abs_diff(theirs.size());
        if apart > PADDING {
            return Err(format!("its vocabulary differs from the model's in {apart} tokens"));
        }
        let place = if draft.is_assistant() || draft.has_mtp_head() { &mut self.head } else { &mut self.draft_model };
        *place = Some(draft);
        Ok(())
    }

    /// The drafters that these models and the settings offer.
    pub fn drafters(&self, config: &ModelConfig) -> Vec<DrafterKind> {
        let has_head = self.head.is_some() || self.own.as_ref().is_some_and(|own| own.model.has_head());
        let offered = [has_head, self.draft_model.is_some(), config.ngram.is_some()];
        DrafterKind::ALL.into_iter().zip(offered).filter_map(|(kind, offered)| offered.then_some(kind)).collect()
    }

    /// The form of each operation. The stock runner has none to choose.
    pub fn forms(&self) -> Forms {
        self.own.as_ref().map(|own| own.forms.clone()).unwrap_or_default()
    }
}

/// To be asked before a context is made, since llama.cpp then changes its own figure under YaRN.
fn scaled_context(model: &Model, rope: RopeSettings) -> TokenCount {
    /// The highest `--ctx-size`.
    const LONGEST: f32 = (1 << 24) as f32;
    let Some(scale) = rope.scale.filter(|&scale| scale < 1.0 && rope.scaling != Some(RopeScaling::None)) else {
        return model.trained_context();
    };
    let own =
        || model.metadata(&format!("{}.rope.scaling.original_context_length", model.architecture()))?.parse().ok();
    let original = rope.original_context.or_else(own).unwrap_or(model.trained_context().0);
    TokenCount((original as f32 / scale).round().min(LONGEST) as u32)
}

impl Own {
    /// Runs the self-check, unless the settings have its result.
    fn check(model: Arc<sublet_qwen::Model>, config: &ModelConfig) -> Self {
        let check = || model.self_check(config.cache, config.draft_cache, config.flash_attention);
        Self { forms: config.forms.clone().unwrap_or_else(check), model }
    }

    pub fn settings(&self, config: &ModelConfig, sizes: Sizes) -> Settings {
        Settings {
            pages: sizes.context.get().div_ceil(PAGE),
            far_pages: sizes.host_context.get() / PAGE,
            slots: sizes.slots as usize,
            max_rows: sizes.rows(),
            draft_depth: sizes.draft_depth as usize,
            head: sizes.draft_depth > 0 && self.model.has_head(),
            screens: sizes.screens,
            embeddings: config.embeddings,
            cache: config.cache,
            head_cache: config.draft_cache,
            flash_attention: config.flash_attention,
            threads: config.threads,
            prompt_threads: config.prompt_threads,
            forms: self.forms.clone(),
        }
    }
}
