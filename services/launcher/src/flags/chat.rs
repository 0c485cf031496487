//! Templates, thinking and the length of replies.

use std::io;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::{Map, Value};
use sublet_decoder::{ChatConfig, Embeddings, InfillConfig, TextConfig};
use sublet_domain::{Reasoning, ReasoningFormat, SamplingChanges, TokenCount};

use super::read_text;
use super::values::{Auto, Switch, limit, on_off_auto};
use crate::Error;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Chat")]
pub struct ChatFlags {
    /// Maximum tokens in a reply; -1 is the end of the context
    #[arg(short, long, alias = "predict", env = "LLAMA_ARG_N_PREDICT", value_name = "N", default_value = "-1", value_parser = limit)]
    n_predict: Auto<u32>,
    /// A stop string, for requests that have none; may be repeated
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    reverse_prompt: Vec<String>,
    /// Run the chat template as Jinja
    #[arg(long, env = "LLAMA_ARG_JINJA", switch("on"))]
    jinja: bool,
    /// Jinja source, or the name of a template built into llama.cpp [default: the model's]
    #[arg(long, env = "LLAMA_ARG_CHAT_TEMPLATE", value_name = "TEMPLATE", overrides_with = "chat_template_file")]
    chat_template: Option<String>,
    /// A file that holds the template
    #[arg(long, env = "LLAMA_ARG_CHAT_TEMPLATE_FILE", value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// Extra variables for the template, as a JSON object
    #[arg(long, env = "LLAMA_ARG_CHAT_TEMPLATE_KWARGS", value_name = "JSON", value_parser = object)]
    chat_template_kwargs: Vec<Map<String, Value>>,
    /// Whether the model thinks
    #[arg(long, env = "LLAMA_ARG_REASONING", value_name = "on|off|auto", default_value = "auto", value_parser = on_off_auto)]
    reasoning: Auto<bool>,
    /// Where thinking goes: `none` leaves it in the content, `deepseek` moves it to reasoning_content
    #[arg(long, env = "LLAMA_ARG_THINK", value_name = "FORMAT", default_value = "auto")]
    reasoning_format: Format,
    /// Maximum thinking tokens; -1 is no limit
    #[arg(long, env = "LLAMA_ARG_THINK_BUDGET", value_name = "N", value_parser = clap::value_parser!(i32).range(-1..))]
    reasoning_budget: Option<i32>,
    /// The text that is inserted when that budget runs out
    #[arg(long, env = "LLAMA_ARG_THINK_BUDGET_MESSAGE", value_name = "TEXT")]
    reasoning_budget_message: Option<String>,
    /// The template's reasoning_effort
    #[arg(long, env = "LLAMA_ARG_REASONING_EFFORT", value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// Keep the thinking of earlier turns in the prompt
    #[arg(long, env = "LLAMA_ARG_REASONING_PRESERVE", switch("on"))]
    reasoning_preserve: bool,
    /// Put an infill's suffix before its prefix, as some models were trained
    #[arg(long, switch("off"))]
    spm_infill: bool,
    /// Use the prefix cache
    #[arg(long, env = "LLAMA_ARG_CACHE_PROMPT", switch("on"))]
    cache_prompt: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    Auto,
    None,
    Deepseek,
    DeepseekLegacy,
}

impl ChatFlags {
    /// Whether a flag turns thinking on, and does not leave it to the template.
    pub fn thinks(&self) -> bool {
        let variable = || self.chat_template_kwargs.iter().rev().find_map(|all| all.get("enable_thinking")?.as_bool());
        self.reasoning.0.or_else(variable) == Some(true)
    }

    pub fn config(
        &self,
        sampling: SamplingChanges,
        embeddings: Embeddings,
        batch: Option<u32>,
    ) -> Result<TextConfig, Error> {
        let from_file = self.chat_template_file.as_deref().map(read_template);
        let chat = ChatConfig {
            chat_template: from_file.transpose()?.or_else(|| self.chat_template.clone()),
            jinja: self.jinja,
            template_variables: self.chat_template_kwargs.iter().flat_map(Map::clone).collect(),
            reasoning: Reasoning {
                enabled: self.reasoning.0,
                effort: self.reasoning_effort.clone(),
                budget: self.reasoning_budget,
                format: match self.reasoning_format {
                    Format::Auto => None,
                    Format::None => Some(ReasoningFormat::Inline),
                    Format::Deepseek => Some(ReasoningFormat::Separate),
                    Format::DeepseekLegacy => Some(ReasoningFormat::Legacy),
                },
            },
            reasoning_budget_message: self.reasoning_budget_message.clone().unwrap_or_default(),
            preserve_reasoning: (!self.reasoning_preserve).then_some(false),
            sampling,
            stop: self.reverse_prompt.clone(),
            infill: InfillConfig {
                window: batch.map_or(InfillConfig::default().window, |tokens| tokens as usize),
                reserve: 2 * self.n_predict.0.unwrap_or(0) as usize,
                suffix_first: self.spm_infill,
            },
        };
        Ok(TextConfig {
            chat,
            max_tokens: self.n_predict.0.map(TokenCount),
            cache_prompt: self.cache_prompt,
            embeddings,
        })
    }
}

/// An empty template would pass for none, and the model's own would be used in silence.
fn read_template(path: &Path) -> Result<String, Error> {
    const FLAG: &str = "--chat-template-file";
    let empty = || Error::File { flag: FLAG, path: path.into(), cause: io::Error::other("it is empty") };
    Some(read_text(FLAG, path)?).filter(|text| !text.trim().is_empty()).ok_or_else(empty)
}

fn object(text: &str) -> Result<Map<String, Value>, serde_json::Error> {
    serde_json::from_str(text)
}
