//! The model's chat template, and the prompt that it makes of a request.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Map, Value};
use sublet_domain::{Chat, Error, Message, Part, Role, Tool, ToolChoice};
use sublet_llama::{Vocabulary, apply_built_in_template};

use super::efforts::{Efforts, OFF};
use super::history::{self, Repair};
use super::jinja::{Fault, Jinja};
use super::shield::{Piece, Shield};
use super::traits::{Traits, Trial};
use super::{ChatConfig, clock, conversation, python};
use crate::format::Format;

/// Some templates, such as Gemma 4's, look back over all messages for each one. That takes a fifth of `FUEL`
/// instructions for `MANY_MESSAGES`. A longer history gets a share for each message, which those templates soon use up.
const FUEL: u64 = 500_000_000;
const MANY_MESSAGES: usize = 4096;
const FUEL_FOR_A_MESSAGE: u64 = 2000;
const TOO_MUCH_WORK: &str = "the model's chat template takes too long for so many messages";
const LOST_PICTURE: &str = "[A picture is left out here: the model cannot be shown one in this place.]";
/// For a model that brings none.
const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

pub struct Template {
    pub source: String,
    pub traits: Traits,
    pub format: Format,
    pub shield: Shield,
    efforts: Efforts,
    engine: Engine,
    /// The spellings of the tokens that begin and end a sequence, and whether the tokenizer adds each by itself.
    bos: (String, bool),
    eos: (String, bool),
}

enum Engine {
    /// Some models have a second template for requests with tools.
    Jinja { plain: Box<Jinja>, with_tools: Option<Box<Jinja>> },
    /// The one of llama.cpp's that the source names or resembles.
    BuiltIn,
}

/// Where in the reply a prompt ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    Fresh,
    /// Within the thinking, of which the request may have given the start.
    Thinking {
        continues: bool,
    },
    /// Right after it.
    Thought,
    /// After this much of the content.
    Content(String),
}

/// What a template is given beside the messages.
struct Inputs<'a> {
    tools: &'a [Tool],
    variables: &'a Map<String, Value>,
    opens_reply: bool,
    has_left: &'a AtomicBool,
}

impl Template {
    pub fn new(vocabulary: &Vocabulary, config: &ChatConfig) -> Result<Self, Error> {
        let unusable = |cause: &str| {
            Error::Invalid(format!("{cause}; give another with --chat-template-file, or use --chat-template chatml"))
        };
        let own = |key: &str| vocabulary.model().metadata(key).filter(|source| !source.is_empty());
        let with_tools = own("tokenizer.chat_template.tool_use").filter(|_| config.chat_template.is_none());
        let source = config.chat_template.clone().or_else(|| own("tokenizer.chat_template")).or(with_tools.clone());
        let source = source.filter(|source| source != "chatml").unwrap_or_else(|| CHATML.into());
        if source.trim().is_empty() {
            return Err(unusable("the chat template is empty"));
        }
        // Run as Jinja, the name of a built-in template would be every prompt's whole text.
        let engine = if config.jinja && source.contains('{') {
            let compile = |source: &str| Jinja::new(source).map(Box::new).map_err(|cause| unusable(&cause));
            Engine::Jinja { plain: compile(&source)?, with_tools: with_tools.as_deref().map(compile).transpose()? }
        } else if apply_built_in_template(&source, &[("user", "?".into())], true).is_some() {
            Engine::BuiltIn
        } else {
            let advice = "give --chat-template a name such as chatml, or use a Jinja template without --no-jinja";
            return Err(Error::Invalid(format!("llama.cpp has no such chat template built in: {advice}")));
        };
        let spelled = |token| String::from_utf8_lossy(vocabulary.piece(token)).into_owned();
        let (before, after) = vocabulary.frame();
        let sources = format!("{source}{}", with_tools.unwrap_or_default());
        let mut template = Self {
            traits: Traits::default(),
            format: Format::default(),
            shield: Shield::new(vocabulary, &sources)?,
            bos: (vocabulary.bos().map(spelled).unwrap_or_default(), before.is_some()),
            eos: (vocabulary.eos().map(spelled).unwrap_or_default(), after.is_some()),
            efforts: Efforts::default(),
            engine,
            source,
        };
        let ends: Vec<_> = vocabulary.ends_of_generation().iter().map(|&token| spelled(token)).collect();
        (template.traits, template.format) = template.try_out(&sources, &ends);
        template.efforts = Efforts::learn(&sources, &|level| template.at_effort(level));
        // Qwen4, which is known by this level, drafts calls in its thinking. Earlier models forget to close it first.
        template.format.drafts_calls = template.efforts.has_off;
        let Self { traits, format, efforts, .. } = &template;
        tracing::debug!(?traits, ?format, ?efforts, "tried out the chat template");
        Ok(template)
    }

    fn at_effort(&self, level: &str) -> Option<String> {
        let mut variables = Map::new();
        set(&mut variables, "enable_thinking", Some(level != OFF));
        set(&mut variables, "reasoning_effort", Some(level));
        let inputs = Inputs { tools: &[], variables: &variables, opens_reply: true, has_left: &AtomicBool::new(false) };
        let question = Message { content: vec![Part::Text("?".into())], ..Message::default() };
        self.run(&[question], &self.traits, &inputs).ok()
    }

    fn try_out(&self, sources: &str, ends: &[String]) -> (Traits, Format) {
        let (variables, has_left) = (Map::from_iter([("enable_thinking".into(), true.into())]), AtomicBool::new(false));
        let render = |messages: &[Message], tools: &[Tool], traits: &Traits, opens_reply: bool| {
            let inputs = Inputs { tools, variables: &variables, opens_reply, has_left: &has_left };
            self.run(messages, traits, &inputs).unwrap_or_default()
        };
        let trial = Trial::new(&render);
        match self.engine {
            Engine::Jinja { .. } => (trial.traits, Format::learn(sources, &trial, ends)),
            Engine::BuiltIn => (trial.traits, Format::default()),
        }
    }

    /// The prompt of `chat`, with the server's defaults. It is shielded.
    pub fn render(&self, chat: &Chat, config: &ChatConfig, has_left: &AtomicBool) -> Result<(String, Start), Error> {
        let refuse = |message: &str| Err(Error::Invalid(message.into()));
        if matches!(self.engine, Engine::BuiltIn) && !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None {
            return refuse(
                "tools need a Jinja template, and the server runs a built-in one (--no-jinja or --chat-template NAME)",
            );
        }
        let Some((last, earlier)) = chat.messages.split_last() else { return refuse("messages must not be empty") };
        let may_continue = last.role == Role::Assistant && last.tool_calls.is_empty();
        let continues = chat.continue_final_message.unwrap_or(may_continue && chat.add_generation_prompt != Some(true));
        if continues && !may_continue {
            return refuse("continue_final_message needs a last message that is the assistant's and has no tool calls");
        }
        if continues && chat.add_generation_prompt == Some(true) {
            return refuse("add_generation_prompt and continue_final_message cannot both be true");
        }
        let opens_reply = continues || chat.add_generation_prompt.unwrap_or(true);
        let inputs = Inputs { tools: &chat.tools, variables: &self.variables(chat, config)?, opens_reply, has_left };
        let mut prompt = self.run_with_notes(if continues { earlier } else { &chat.messages }, &inputs)?;
        // After a reply with both content and calls, Gemma 4's template closes the model's turn and opens none.
        if opens_reply && prompt.ends_with("<turn|>\n") {
            prompt += "<|turn>model\n";
        }
        let start = match &self.format.thinking {
            Some(tags) if prompt.trim_end().ends_with(&tags.start) => Start::Thinking { continues: false },
            Some(tags) if tags.before_empty_block(&prompt).is_some() => Start::Thought,
            _ => Start::Fresh,
        };
        Ok(if continues { self.continued(prompt, start, last) } else { (prompt, start) })
    }

    /// Lays the request's variables over the server's.
    fn variables(&self, chat: &Chat, config: &ChatConfig) -> Result<Map<String, Value>, Error> {
        let mut variables = config.template_variables.clone();
        variables.entry("preserve_reasoning").or_insert(true.into());
        set(&mut variables, "preserve_reasoning", config.preserve_reasoning);
        set(&mut variables, "enable_thinking", config.reasoning.enabled);
        set(&mut variables, "reasoning_effort", config.reasoning.effort.clone());
        variables.extend(chat.template_variables.iter().map(|(name, value)| (name.clone(), self.shield.json(value))));
        set(&mut variables, "enable_thinking", chat.reasoning.enabled);
        let effort = chat.reasoning.effort.as_deref().map(|effort| self.shield.text(effort));
        set(&mut variables, "reasoning_effort", effort);
        let effort = variables.get("reasoning_effort").and_then(Value::as_str).map(str::to_owned);
        set(&mut variables, "reasoning_effort", effort.as_deref().map(|effort| self.efforts.nearest(effort)));
        if effort.is_some_and(|effort| ["none", OFF].iter().any(|level| level.eq_ignore_ascii_case(&effort))) {
            // Few templates know these levels, but all that think know the switch.
            variables.remove("reasoning_effort");
            let asked =
                chat.reasoning.enabled.or(chat.template_variables.get("enable_thinking").and_then(Value::as_bool));
            variables.insert("enable_thinking".into(), asked.unwrap_or(false).into());
        }
        match variables.entry("enable_thinking").or_insert(Value::Null) {
            unset @ Value::Null => *unset = self.format.thinking.is_some().into(),
            Value::Bool(_) => {}
            _ => return Err(Error::Invalid("chat_template_kwargs.enable_thinking must be true or false".into())),
        }
        if self.efforts.has_off && variables["enable_thinking"] == false {
            set(&mut variables, "reasoning_effort", Some(OFF));
        }
        // Each family has names of its own for these.
        let keeps = variables.get("preserve_reasoning").and_then(Value::as_bool);
        let drops = ["clear_thinking", "truncate_history_thinking", "drop_thinking"].map(|name| (name, false));
        for (name, means_keep) in drops.into_iter().chain([("preserve_thinking", true)]) {
            if let Some(keeps) = keeps {
                variables.entry(name).or_insert((keeps == means_keep).into());
            }
        }
        if let Some(effort) = variables.get("reasoning_effort").cloned() {
            variables.entry("reasoning_strength").or_insert(effort);
        }
        Ok(variables)
    }

    /// Puts a note in place of each picture that the template leaves out, unless the user has just sent it.
    fn run_with_notes(&self, messages: &[Message], inputs: &Inputs<'_>) -> Result<String, Error> {
        let prompt = self.repair_and_run(messages, inputs)?;
        let media = |piece| if let Piece::Media(index) = piece { Some(index) } else { None };
        let placed: BTreeSet<_> = self.shield.pieces(&prompt).filter_map(media).collect();
        let is_lost = |part: &Part| matches!(part, Part::Media(index) if !placed.contains(index));
        let Some(last) = messages.iter().rposition(|message| message.content.iter().any(is_lost)) else {
            return Ok(prompt);
        };
        if last + 1 == messages.len() && messages[last].role == Role::User {
            let cause = format!("messages[{last}] holds a picture that the chat template leaves out");
            return Err(Error::Invalid(cause));
        }
        let mut noted = messages.to_vec();
        let lost = noted.iter_mut().flat_map(|message| &mut message.content).filter(|part| is_lost(part));
        lost.for_each(|part| *part = Part::Text(LOST_PICTURE.into()));
        self.repair_and_run(&noted, inputs)
    }

    fn repair_and_run(&self, messages: &[Message], inputs: &Inputs<'_>) -> Result<String, Error> {
        let mut first_cause = None;
        for repair in [Repair::None, Repair::Turns, Repair::Text] {
            let rewritten = history::rewritten(messages, &self.traits, repair, &|text| self.shield.without_tags(text));
            match self.run(&rewritten, &self.traits, inputs) {
                Ok(prompt) => return Ok(prompt),
                Err(_) if inputs.has_left.load(Ordering::Relaxed) => {
                    return Err(Error::Unavailable("the caller has left".into()));
                }
                Err(Fault::OutOfFuel) => return Err(Error::TooLarge(TOO_MUCH_WORK.into())),
                Err(Fault::Refused(cause)) => drop(first_cause.get_or_insert(cause)),
            }
        }
        let cause = self.shield.reveal(&first_cause.unwrap_or_default());
        Err(Error::Invalid(format!("the model's chat template refuses this request: {cause}")))
    }

    fn run(&self, messages: &[Message], traits: &Traits, inputs: &Inputs<'_>) -> Result<String, Fault> {
        let Engine::Jinja { plain, with_tools } = &self.engine else {
            let turn = |one: &Message| (conversation::role(one.role), conversation::text(one, &self.shield));
            let turns: Vec<_> = messages.iter().map(turn).collect();
            return apply_built_in_template(&self.source, &turns, inputs.opens_reply)
                .ok_or_else(|| Fault::Refused("a text holds U+0000".into()));
        };
        let listed = inputs.tools.iter().filter(|tool| !tool.deferred);
        let tools: Vec<_> = listed.map(|tool| conversation::tool(tool, &self.shield)).collect();
        let jinja = with_tools.as_ref().filter(|_| !tools.is_empty()).unwrap_or(plain);
        let fuel = match messages.len() {
            ..=MANY_MESSAGES => FUEL,
            count => FUEL.min(FUEL_FOR_A_MESSAGE * count as u64),
        };
        let messages = messages.iter().map(|one| python::value(&conversation::message(one, traits, &self.shield)));
        let mut variables: Vec<(&str, minijinja::Value)> = vec![
            ("bos_token", self.bos.0.as_str().into()),
            ("eos_token", self.eos.0.as_str().into()),
            ("date_string", clock::now("%d %b %Y").into()),
            ("datetime", clock::now("%b %d %Y").into()),
        ];
        variables.extend(inputs.variables.iter().map(|(name, value)| (name.as_str(), python::value(value))));
        variables.extend([("messages", messages.collect()), ("add_generation_prompt", inputs.opens_reply.into())]);
        variables.extend((!tools.is_empty()).then(|| ("tools", tools.iter().map(python::value).collect())));
        let prompt = jinja.render(minijinja::Value::from_pairs(variables), fuel, inputs.has_left)?;
        let text = prompt.strip_prefix(&self.bos.0).filter(|_| self.bos.1).unwrap_or(&prompt);
        Ok(text.strip_suffix(&self.eos.0).filter(|_| self.eos.1).unwrap_or(text).to_owned())
    }

    /// `prompt`, which opens a reply at `start`, with `message` as the beginning of that reply.
    fn continued(&self, mut prompt: String, start: Start, message: &Message) -> (String, Start) {
        let (content, reasoning) = (conversation::text(message, &self.shield), self.shield.text(&message.reasoning));
        if content.is_empty() && (reasoning.is_empty() || self.format.thinking.is_none()) {
            return (prompt, start);
        }
        if let Some(tags) = &self.format.thinking {
            let mut is_open = matches!(start, Start::Thinking { .. });
            if !is_open && !reasoning.is_empty() {
                prompt.truncate(tags.before_empty_block(&prompt).unwrap_or(&prompt).len());
                prompt += &tags.opening();
                is_open = true;
            }
            prompt += &reasoning;
            if content.is_empty() {
                return (prompt, Start::Thinking { continues: true });
            }
            if is_open {
                prompt.extend([&tags.closing()[..], &tags.blanks[2][..]]);
            }
        }
        prompt.extend(self.format.prefixes.first().into_iter().chain([&content]).map(String::as_str));
        (prompt, Start::Content(self.shield.reveal(&content)))
    }
}

fn set(variables: &mut Map<String, Value>, name: &str, value: Option<impl Into<Value>>) {
    variables.extend(value.map(|value| (name.to_owned(), value.into())));
}
