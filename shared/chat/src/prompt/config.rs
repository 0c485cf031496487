//! The flags that shape prompts and replies. A request may change each of them but the template.

use serde_json::{Map, Value};
use sublet_domain::{Reasoning, SamplingChanges};

use super::infill::InfillConfig;

/// The server's defaults for templates, thinking and sampling.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatConfig {
    /// Replaces the model's chat template: Jinja source, or the name of one that llama.cpp has built in.
    pub chat_template: Option<String>,
    /// Whether the template runs as Jinja. If not, llama.cpp uses its nearest built-in one, which knows no tools.
    pub jinja: bool,
    /// Extra variables for the template.
    pub template_variables: Map<String, Value>,
    /// How the model thinks, unless a request says otherwise.
    pub reasoning: Reasoning,
    /// What the model is made to say before its thinking is cut off by the budget.
    pub reasoning_budget_message: String,
    /// Whether earlier turns keep their thinking. By default they do.
    pub preserve_reasoning: Option<bool>,
    /// Laid over the model file's own sampling defaults.
    pub sampling: SamplingChanges,
    /// Texts that end the content, unless a request has its own.
    pub stop: Vec<String>,
    /// How a gap in a file is shown.
    pub infill: InfillConfig,
}

impl Default for ChatConfig {
    fn default() -> Self {
        Self {
            chat_template: None,
            jinja: true,
            template_variables: Map::new(),
            reasoning: Reasoning::default(),
            reasoning_budget_message: String::new(),
            preserve_reasoning: None,
            sampling: SamplingChanges::default(),
            stop: Vec::new(),
            infill: InfillConfig::default(),
        }
    }
}
