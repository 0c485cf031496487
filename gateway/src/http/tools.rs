//! A request's tools. A model knows only functions with flat names, so every other form is turned into one, and back.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Map, Value, json};
use sublet_domain::{Chat, Error, Tool, ToolChoice};

use super::field::Field;

/// The one argument of a custom tool.
const INPUT: &str = "input";

/// How the client knows a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Callee {
    pub namespace: Option<String>,
    pub name: String,
}

/// How the client wants a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    /// With JSON arguments.
    #[default]
    Function,
    /// With one free text.
    Custom,
    /// As a search for more tools.
    Search,
}

/// The client's tools, by the names that the model has for them.
#[derive(Default)]
pub struct Callees(HashMap<String, (Callee, Style)>);

/// The tools read so far.
#[derive(Default)]
pub struct Toolbox {
    tools: Vec<Tool>,
    places: HashMap<Callee, usize>,
    callees: Callees,
    /// The tools whose definition stands in a message.
    defined: HashSet<usize>,
    /// The places of the only tools that may be called, unless there are none.
    allowed: BTreeSet<usize>,
    left_out: Vec<String>,
    /// Whether the vendor's servers were to find the deferred tools.
    lacks_search: bool,
}

impl Callee {
    pub fn plain(name: &str) -> Self {
        Self { namespace: None, name: name.to_owned() }
    }

    /// The tool that a call or a choice names.
    pub fn of(field: &Field) -> Result<Self, Error> {
        let namespace = field.get::<Option<String>>("namespace")?.filter(|namespace| !namespace.is_empty());
        Ok(Self { namespace, name: field.get("name")? })
    }

    fn flat_name(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{}__{}", namespace.trim_end_matches('_'), self.name),
            None => self.name.clone(),
        }
    }
}

impl Callees {
    pub fn get(&self, name: &str) -> (Callee, Style) {
        self.0.get(name).cloned().unwrap_or_else(|| (Callee::plain(name), Style::Function))
    }
}

impl Toolbox {
    /// Offers `tool` under a name of its own, and returns its place. One that is already in the prompt stays as it is.
    pub fn add(&mut self, namespace: Option<&str>, style: Style, mut tool: Tool) -> usize {
        let callee = Callee { namespace: namespace.map(str::to_owned), name: tool.name };
        if let Some(&place) = self.places.get(&callee) {
            let known = &mut self.tools[place];
            if known.deferred {
                (known.description, known.parameters) = (tool.description, tool.parameters);
            }
            return place;
        }
        let place = self.tools.len();
        tool.name = callee.flat_name();
        while self.callees.0.contains_key(&tool.name) {
            tool.name = format!("{}_{place}", tool.name);
        }
        self.callees.0.insert(tool.name.clone(), (callee.clone(), style));
        self.places.insert(callee, place);
        self.tools.push(tool);
        place
    }

    /// Notes a tool that only the vendor's servers can run.
    pub fn leave_out(&mut self, kind: &str) {
        self.lacks_search |= kind.starts_with("tool_search");
        self.left_out.push(kind.chars().take(60).collect());
    }

    /// The model's name for `callee`, which a history may call though it is no longer on offer.
    pub fn name(&self, callee: &Callee) -> String {
        self.places.get(callee).map_or_else(|| callee.flat_name(), |&place| self.tools[place].name.clone())
    }

    /// What a message says where it brings in the tool `name`.
    pub fn reference(&mut self, name: &str) -> String {
        match self.places.get(&Callee::plain(name)) {
            Some(&place) => self.definition(place),
            None => format!("The tool {name} is no longer available.\n"),
        }
    }

    /// What a message says where it brings in the tool at `place`.
    pub fn definition(&mut self, place: usize) -> String {
        let Tool { name, description, parameters, deferred } = &self.tools[place];
        // Once is enough, and a body of many references to one large tool must not multiply its size.
        if !deferred || self.lacks_search || !self.defined.insert(place) {
            return format!("The tool {name} is defined above.\n");
        }
        let definition = json!({ "name": name, "description": description, "parameters": parameters });
        format!("This tool can now be called like the others:\n{definition}\n")
    }

    /// OpenAI's `tool_choice`, as chat completions and responses spell it.
    pub fn choice(&mut self, choice: &Field) -> Result<ToolChoice, Error> {
        match (choice.value, choice.value.as_str()) {
            (Value::Null, _) | (_, Some("auto")) => Ok(ToolChoice::Auto),
            (_, Some("none")) => Ok(ToolChoice::None),
            (_, Some("required")) => Ok(ToolChoice::Required),
            (Value::Object(_), _) if choice.value["type"] == "allowed_tools" => {
                self.allow(&within(choice, "allowed_tools")?)
            }
            (Value::Object(_), _) => match choice.get("type")? {
                None | Some("function" | "custom") => Ok(ToolChoice::Named(self.name(&named(choice)?))),
                Some(_) => Err(choice.at("type")?.expected("function, custom or allowed_tools")),
            },
            _ => Err(choice.expected("auto, none, required or an object that names a function")),
        }
    }

    /// Lets the model call only the tools that `allowed` lists, each by its name, its namespace or its type.
    fn allow(&mut self, allowed: &Field) -> Result<ToolChoice, Error> {
        let mut names = HashSet::new();
        for tool in allowed.get::<Vec<Field>>("tools")? {
            names.insert(match tool.get("type")? {
                None | Some("function" | "custom" | "namespace") => named(&tool)?,
                Some(kind) => Callee::plain(kind),
            });
        }
        let is_listed = |callee: &Callee| {
            names.contains(callee) || callee.namespace.as_deref().is_some_and(|it| names.contains(&Callee::plain(it)))
        };
        self.allowed = self.places.iter().filter(|(callee, _)| is_listed(callee)).map(|(_, &place)| place).collect();
        let mode = allowed.at("mode")?;
        match (mode.read()?, self.allowed.is_empty()) {
            (None | Some("auto"), true) => Ok(ToolChoice::None),
            (None | Some("auto"), false) => Ok(ToolChoice::Auto),
            (Some("required"), true) => Err(allowed.refusal("requires a call, but allows none of the tools")),
            (Some("required"), false) => Ok(ToolChoice::Required),
            (Some(_), _) => Err(mode.expected("auto or required")),
        }
    }

    /// Gives `chat` its tools, and returns the way back to the client's.
    pub fn close(mut self, chat: &mut Chat) -> Callees {
        if !self.left_out.is_empty() {
            let kinds = &self.left_out[..self.left_out.len().min(10)];
            tracing::info!("left out tools that only the vendor's servers can run: {kinds:?}");
        }
        // A template explains how to call tools only if it lists some.
        let lists_all = self.lacks_search || self.tools.iter().all(|tool| tool.deferred);
        let is_unseen = |&place: &usize| self.tools[place].deferred && !self.defined.contains(&place);
        let demands_unseen = chat.tool_choice == ToolChoice::Required && self.allowed.iter().all(is_unseen);
        for (place, tool) in self.tools.iter_mut().enumerate() {
            let is_demanded = matches!(&chat.tool_choice, ToolChoice::Named(name) if *name == tool.name)
                || demands_unseen && self.allowed.contains(&place);
            tool.deferred &= !lists_all && (!is_demanded || self.defined.contains(&place));
        }
        chat.allowed_tools = self.allowed.iter().map(|&place| self.tools[place].name.clone()).collect();
        chat.tools = self.tools;
        self.callees
    }
}

/// The function that `field` describes, with its schema under `schema_key`.
pub fn function(field: &Field, schema_key: &str) -> Result<Tool, Error> {
    Ok(Tool {
        name: field.get("name")?,
        description: field.or_default("description")?,
        parameters: field.or_default::<Map<_, _>>(schema_key)?.into(),
        deferred: field.or_default("defer_loading")?,
    })
}

/// OpenAI's custom tool, as a function of one text. The model is shown the grammar of that text.
pub fn custom(field: &Field) -> Result<Tool, Error> {
    let (mut tool, format) = (function(field, "parameters")?, field.at("format")?);
    if format.value["type"] == "grammar" {
        let grammar = within(&format, "grammar")?;
        let (syntax, definition): (&str, &str) = (grammar.get("syntax")?, grammar.get("definition")?);
        tool.description += &format!("\n\nThe argument `{INPUT}` must match this {syntax} grammar:\n{definition}");
    }
    let input = json!({ "type": "string", "description": "The tool's whole input, as plain text." });
    tool.parameters =
        json!({ "type": "object", "properties": { INPUT: input }, "required": [INPUT], "additionalProperties": false });
    Ok(tool)
}

/// The arguments of a past call to a custom tool.
pub fn custom_arguments(call: &Field) -> Result<String, Error> {
    Ok(json!({ INPUT: call.or_default::<&str>("input")? }).to_string())
}

/// The text of a call to a custom tool. One that was cut off has none: a client would run whatever it was given.
pub fn custom_input(arguments: &str) -> String {
    let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
    arguments[INPUT].as_str().unwrap_or_default().to_owned()
}

/// The refusal of a tool that the client would run, and whose definition is built into the vendor's models.
pub fn built_in(kind: &Field) -> Error {
    kind.refusal(format_args!("is {}, which only the vendor's models know: describe it as a function", kind.value))
}

/// Chat completions put an object's members under its type's name, and responses do not.
fn within<'a>(field: &Field<'a>, key: &str) -> Result<Field<'a>, Error> {
    field.at(key).map(|inner| if inner.is_missing() { field.clone() } else { inner })
}

fn named(field: &Field) -> Result<Callee, Error> {
    Callee::of(&within(field, field.get::<Option<_>>("type")?.unwrap_or("function"))?)
}
