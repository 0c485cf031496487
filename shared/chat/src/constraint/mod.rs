//! What binds a reply: a JSON schema, the schemas of tools, or a GBNF grammar.

mod exponent;
mod gbnf;
mod lark;
mod matcher;
mod parser;
mod pattern;
mod schema;
mod shape;

use sublet_domain::{Constraint, Error, Tool};
use sublet_llama::Vocabulary;

use self::matcher::Audit;
pub use self::matcher::Matcher;
pub use self::parser::Compiler;
use self::schema::{Rigour, Schemas};
pub use self::shape::{Kind, Object, Shape, Shapes};
use crate::format::CallSyntax;

/// The tools that a reply may call.
pub struct Callable {
    pub shapes: Shapes,
    /// Each name, with the shape of the arguments. That holds at least one kind of object.
    pub tools: Vec<(String, Shape)>,
}

impl Callable {
    /// The tools, and the grammar of a call or of `several`. An agent cannot change its tools, so one whose schema
    /// has no grammar takes any arguments.
    pub fn new(
        compiler: &Compiler,
        tools: &[&Tool],
        syntax: &CallSyntax,
        several: bool,
    ) -> Result<(Self, Matcher), Error> {
        let unbound = |name: &str, fault: &str| {
            tracing::warn!("the arguments of the tool {name:?} are not held to its schema: {fault:?}");
            Shape::ANY
        };
        let mut schemas = Schemas::default();
        let read = |tool: &&Tool| match schemas.read(&tool.parameters, Rigour::Loose) {
            Ok(shape) if schemas.shapes.objects(shape).next().is_some() => (tool.name.clone(), shape),
            Ok(_) => (tool.name.clone(), unbound(&tool.name, "no object matches it")),
            Err(fault) => (tool.name.clone(), unbound(&tool.name, &format!("parameters{fault}"))),
        };
        let mut tools: Vec<_> = tools.iter().map(read).collect();
        let shapes = schemas.shapes;
        let compile = |tools: &[(String, Shape)]| {
            let (grammar, forks) = lark::of_calls(&shapes, tools, syntax, several);
            compiler.compile(grammar, forks).map(|parser| Matcher::Lark(Box::new(parser), None))
        };
        let matcher = compile(&tools).or_else(|_| {
            for tool in &mut tools {
                if let Err(fault) = compile(std::slice::from_ref(tool)) {
                    tool.1 = unbound(&tool.0, &fault);
                }
            }
            compile(&tools)
        });
        let matcher = matcher.map_err(|fault| Error::Invalid(format!("tools: they have no grammar: {fault}")))?;
        Ok((Self { shapes, tools }, matcher))
    }
}

/// The grammar of a content that obeys `constraint`.
pub fn content<'a>(
    constraint: &Constraint,
    vocabulary: &Vocabulary,
    compiler: impl FnOnce() -> Result<&'a Compiler, Error>,
) -> Result<Matcher, Error> {
    match constraint {
        Constraint::JsonSchema(schema) => {
            let invalid = |fault: String| Error::Invalid(format!("response_format: schema{fault}"));
            // The empty schema stands for OpenAI's `json_object`.
            let any_object = serde_json::json!({"type": "object"});
            let schema = if schema.as_object().is_some_and(|schema| schema.is_empty()) { &any_object } else { schema };
            let mut schemas = Schemas::default();
            let shape = schemas.read(schema, Rigour::Strict).map_err(invalid)?;
            if schemas.shapes[shape].is_empty() {
                let example = "as when a `minItems` or `minimum` is above its maximum";
                return Err(invalid(format!(" is matched by no value, {example}")));
            }
            let parser = compiler()?.compile(lark::of_json(&schemas.shapes, shape), None);
            let parser = parser.map_err(|fault| invalid(format!(" has no grammar: {fault}")))?;
            Ok(Matcher::Lark(Box::new(parser), Audit::new(schemas.shapes, shape)))
        }
        Constraint::Grammar(text) => {
            let token = |name: &str| match vocabulary.tokenize(name, true).ok()?[..] {
                [token] => Some(token),
                _ => None,
            };
            let grammar = gbnf::Grammar::new(text, &token)
                .map_err(|fault| Error::Invalid(format!("grammar: the grammar cannot be used: {fault}")))?;
            let start = grammar.start();
            Ok(Matcher::Gbnf(Box::new(grammar), start))
        }
    }
}
