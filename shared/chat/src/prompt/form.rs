//! The form of a reply: how it thinks, the grammars that bind it, and what reads its tool calls.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use sublet_domain::{Chat, Constraint, Error, ReasoningFormat, Token, Tool, ToolChoice};
use sublet_llama::Vocabulary;

use super::ChatConfig;
use super::template::Start;
use crate::constraint::{self, Callable, Compiler, Matcher};
use crate::format::{CallSyntax, Format, ThinkingTags};
use crate::reply::{CallReader, Layout};
use crate::sampling::{Calls, Form, Guide, Phase, Spelling, Thinking};

/// Some models put any JSON in a code block. They may, and the caller gets what is in it.
const CODE_FENCE: &str = "```json\n";

/// What the two sides of a reply must know: the sampler, and the reader of its tokens.
pub struct Sides {
    pub guide: Guide,
    pub spelling: Spelling,
    pub layout: Layout,
    pub calls: Option<CallReader>,
}

/// Gives replies their form, for one model and template.
pub struct Forms {
    format: Format,
    spelling: Spelling,
    /// It takes time and memory in proportion to the vocabulary, so the first request with a schema makes it.
    compiler: OnceLock<Result<Compiler, String>>,
}

impl Forms {
    pub fn new(vocabulary: &Vocabulary, format: Format) -> Self {
        let special = vocabulary.special_tokens().iter();
        let used = special.filter(|one| format.uses(&one.text) && !vocabulary.is_end_of_generation(one.token));
        let spelling = Spelling { vocabulary: vocabulary.clone(), visible: used.map(|one| one.token).collect() };
        Self { format, spelling, compiler: OnceLock::new() }
    }

    /// The reply to a raw prompt: all of it is content.
    pub fn raw(&self, constraint: Option<&Constraint>) -> Result<Sides, Error> {
        let spelling = Spelling { vocabulary: self.spelling.vocabulary.clone(), visible: Arc::new([]) };
        let form = Form { content: self.content(constraint)?, ..Form::default() };
        let guide = Guide::new(spelling.clone(), form, Phase::Content);
        Ok(Sides { guide, spelling, layout: Layout::Separate { continues: false }, calls: None })
    }

    /// The reply to `chat`, whose prompt ends at `start`.
    pub fn chat(
        &self,
        chat: &Chat,
        start: &Start,
        constraint: Option<&Constraint>,
        stream: bool,
        config: &ChatConfig,
    ) -> Result<Sides, Error> {
        let tools = callable_tools(chat)?;
        let must_call = matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        if !tools.is_empty() && matches!(constraint, Some(Constraint::Grammar(_))) {
            return Err(Error::Invalid("grammar cannot be used together with tools".into()));
        }
        let (calls, reader) = match self.format.calls.as_ref().filter(|_| !tools.is_empty()) {
            Some(syntax) => Some(self.calls(chat, &tools, syntax, must_call)?).unzip(),
            None if must_call => {
                let cause = "tool_choice demands a call, but the chat template knows no tool calls";
                return Err(Error::Invalid(cause.into()));
            }
            None => (None, None),
        };
        let constraint = constraint.filter(|_| !must_call);
        let is_json = matches!(constraint, Some(Constraint::JsonSchema(_)));
        let mut form = Form {
            thinking: self.format.thinking.as_ref().map(|tags| self.thinking(tags, chat, config)).transpose()?,
            prefixes: self.format.prefixes.iter().cloned().chain(is_json.then(|| CODE_FENCE.into())).collect(),
            content: self.content(constraint)?,
            calls,
        };
        let has_marks = form.thinking.is_some() || form.calls.is_some() || !self.format.prefixes.is_empty();
        let phase = match start {
            Start::Fresh if has_marks => Phase::Opening { has_thought: false },
            Start::Thinking { .. } => Phase::Thinking,
            Start::Thought => Phase::Opening { has_thought: true },
            Start::Fresh | Start::Content(_) => Phase::Content,
        };
        if let (Start::Content(given), Some(content), true) = (start, &mut form.content, is_json)
            && !content.push(None, given.as_bytes())
        {
            return Err(Error::Invalid("the start of the reply does not fit the form that is asked for".into()));
        }
        let is_inline = match chat.reasoning.format.or(config.reasoning.format).unwrap_or_default() {
            ReasoningFormat::Separate => false,
            ReasoningFormat::Inline => true,
            ReasoningFormat::Legacy => stream,
        };
        // The thinking could not stay in a content that has a grammar.
        let layout = match self.format.thinking.as_ref().filter(|_| is_inline && constraint.is_none()) {
            Some(tags) if *start == (Start::Thinking { continues: false }) => Layout::Inline(tags.opening()),
            Some(_) => Layout::Inline(String::new()),
            None => Layout::Separate { continues: *start == Start::Thinking { continues: true } },
        };
        let spelling = self.spelling.clone();
        Ok(Sides { guide: Guide::new(spelling.clone(), form, phase), spelling, layout, calls: reader })
    }

    fn content(&self, constraint: Option<&Constraint>) -> Result<Option<Matcher>, Error> {
        let compile = |constraint| constraint::content(constraint, &self.spelling.vocabulary, || self.compiler());
        constraint.map(compile).transpose()
    }

    fn calls(
        &self,
        chat: &Chat,
        tools: &[&Tool],
        syntax: &CallSyntax,
        must_call: bool,
    ) -> Result<(Calls, CallReader), Error> {
        // A named tool is called once, unless the request says otherwise.
        let several = chat.parallel_tool_calls.unwrap_or(!matches!(chat.tool_choice, ToolChoice::Named(_)));
        let (callable, mut matcher) = Callable::new(self.compiler()?, tools, syntax, several)?;
        let tag = syntax.tag(|tag| self.format.marks().any(|mark| mark.contains(tag)));
        let triggers = match tag {
            Some(tag) => vec![tag.to_owned()],
            None => tools.iter().flat_map(|tool| syntax.beginnings(&tool.name)).collect(),
        };
        let demanded = must_call.then(|| self.tokens(tag.unwrap_or(syntax.heads[0].lead()))).transpose()?;
        // Where the tokenizer adds a space, the grammar alone leads the model.
        let spelled =
            |tokens: &[Token]| tokens.iter().map(|&token| self.spelling.of(token)).collect::<Vec<_>>().concat();
        let demanded = demanded.map(|tokens| if matcher.allows(None, &spelled(&tokens)) { tokens } else { Vec::new() });
        Ok((
            Calls { matcher, triggers, demanded, in_thinking: !self.format.drafts_calls },
            CallReader::new(Arc::new(syntax.clone()), callable),
        ))
    }

    fn thinking(&self, tags: &ThinkingTags, chat: &Chat, config: &ChatConfig) -> Result<Thinking, Error> {
        // As in llama-server, -1 in a request leaves the choice to the server.
        let budget = chat.reasoning.budget.filter(|&budget| budget != -1).or(config.reasoning.budget);
        Ok(Thinking {
            start: tags.start.clone(),
            end: tags.end.clone(),
            end_is_token: self.tokens(&tags.end)?.len() == 1,
            reopens: tags.reopens,
            budget: budget.and_then(|budget| budget.try_into().ok()),
            closing: self.tokens(&tags.closing())?,
            farewell: self.tokens(&config.reasoning_budget_message)?,
        })
    }

    fn compiler(&self) -> Result<&Compiler, Error> {
        let Spelling { vocabulary, .. } = &self.spelling;
        let text = |token| if vocabulary.is_end_of_generation(token) { &[][..] } else { self.spelling.of(token) };
        let compiler = self.compiler.get_or_init(|| Compiler::new((0..vocabulary.size() as i32).map(Token).map(text)));
        compiler.as_ref().map_err(|cause| Error::Internal(format!("the vocabulary cannot be indexed: {cause}")))
    }

    fn tokens(&self, text: &str) -> Result<Vec<Token>, Error> {
        let vocabulary = &self.spelling.vocabulary;
        let mut tokens = vocabulary.tokenize(text, true).map_err(|error| Error::Internal(error.to_string()))?;
        // Some tokenizers put a space before any text.
        if !text.starts_with(' ') && tokens.first().is_some_and(|&first| vocabulary.piece(first) == b" ") {
            tokens.remove(0);
        }
        Ok(tokens)
    }
}

/// The tools that the reply may call.
fn callable_tools(chat: &Chat) -> Result<Vec<&Tool>, Error> {
    match &chat.tool_choice {
        ToolChoice::None => Ok(Vec::new()),
        ToolChoice::Required if chat.tools.is_empty() => {
            Err(Error::Invalid("tool_choice demands a call, but there are no tools".into()))
        }
        ToolChoice::Auto | ToolChoice::Required => {
            let allowed: HashSet<_> = chat.allowed_tools.iter().collect();
            Ok(chat.tools.iter().filter(|tool| allowed.is_empty() || allowed.contains(&tool.name)).collect())
        }
        ToolChoice::Named(name) => match chat.tools.iter().find(|tool| tool.name == *name) {
            Some(tool) => Ok(vec![tool]),
            None => Err(Error::Invalid(format!("tool_choice names `{name}`, which is not among the tools"))),
        },
    }
}
